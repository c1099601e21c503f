"""The kernels that a backend declares, at the edges of their limits."""

import itertools

import pytest

from conformance_tests.kit.cases.ops import attend, noise
from conformance_tests.kit.scripts.script import Seq
from fd_backends.contract import RopeOptions
from fd_backends.kernels import kernels_of, self_tests
from fd_backends.kernels.limits import nearest


def some(allowed, usual):
    """Every allowed value if they are few; otherwise both ends, and those near the usual ones."""
    if allowed is None or len(allowed) <= 4:
        return sorted(allowed or usual)
    return sorted({min(allowed), max(allowed), *(nearest(value, allowed) for value in usual)})


def attention_edges(subject, shadow, judge, kernel):
    limits, declared = kernel.limits, (subject.block_size, *subject.backend.block_sizes)
    columns = (
        [size for size in dict.fromkeys(declared) if size in (limits.block_sizes or [size])],
        some(limits.head_dims, [64, 128]),
        some(limits.group_sizes, [4]),
    )
    cases = zip(*map(itertools.cycle, columns), strict=False)
    for size, dim, group in itertools.islice(cases, max(map(len, columns))):
        rotation = None
        if kernel.op == "rope_attention":
            rope = RopeOptions(num_heads=2 * group, num_kv_heads=2, head_dim=dim, interleaved=False)
            rotation = rope, dim // 2
        edge = min(size, limits.max_context or size)
        a, b = Seq("A", edge + 8), Seq("B", 9)
        cut = max(1, edge - 2)
        script = [[a[:cut], b[:3]], [b[3:6]], *([a[cut + i], b[6 + i]] for i in range(3))]
        for window in (None, 3):
            judge.scenario = f"{2 * group} query and 2 key heads of {dim}, window {window}"
            attend(shadow, judge, script, 2 * group, 2, dim, window, size, rotation=rotation)


def matrix_edges(shadow, judge, kernel):
    limits = kernel.limits
    multiple, most = limits.width_multiple or 64, min(limits.max_rows or 2, 4096)
    for rows, width in itertools.product((most, most + 1), (2 * multiple, 2 * multiple + 2)):
        judge.scenario = f"[{rows}, {width}], beside the limits of {kernel.name}: {limits}"
        x = shadow.activations(noise(rows, width))
        if kernel.op == "gated_silu":
            shadow.gated_silu(x)
        elif kernel.op == "add_rms_norm":
            shadow.add_rms_norm(x, x, shadow.weight("norm", 1 + noise(width) / 4), 1e-5)
        else:
            getattr(shadow, kernel.op)(x, shadow.weight("linear", noise(256, width)))


def test_declared_kernels(subject, shadow, judge):
    """Each declared kernel passes its self-test, runs, and is right on both sides of its limits.

    One that is given up at start-up, or that no case can reach, fails unless it is optional.
    """
    if not subject.kernels:
        pytest.skip("the backend declares no kernel")
    dtypes = subject.backend.capabilities.dtypes
    for kernel in subject.kernels:
        about = f"the kernel {kernel.name} ({str(kernel.limits) or 'no limits'})"
        judge.scenario = f"a backend with {', '.join(dtypes)} and blocks of {subject.block_size}"
        reachable = kernel.in_use or {*dtypes} & {*(kernel.limits.dtypes or dtypes)}
        if not kernel.optional:
            judge.require(not kernel.given_up, about, "it to pass its self-test", kernel.given_up)
            judge.require(reachable, about, "it to run", "the backend has none of its dtypes")
        if not kernel.in_use or kernel.op == "make_graphs":
            continue
        if "attention" in kernel.op:
            attention_edges(subject, shadow, judge, kernel)
        elif kernel.op in ("linear", "logits", "add_rms_norm", "gated_silu"):
            matrix_edges(shadow, judge, kernel)
        else:  # The op's own check has its edges. This case is only sure to lie inside the limits.
            self_tests.run(shadow.ops, kernel.op, kernel.limits, [], 1)
        [now] = [one for one in kernels_of(shadow.ops).usage() if one.name == kernel.name]
        judge.scenario = (
            f"a backend with blocks of {subject.backend.block_sizes or subject.block_size}"
        )
        judge.require(now.calls or kernel.optional, about, "it to run", "it never ran")
