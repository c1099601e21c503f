"""The kernels that a backend declares, at the edges of their limits."""

import itertools

import pytest

from conformance_tests.kit.cases.ops import attend, run_table_cases
from conformance_tests.kit.scripts.script import Seq
from fd_backends.contract import RopeOptions
from fd_backends.kernels import kernels_of, self_tests
from fd_backends.kernels.limits import nearest
from fd_backends.kernels.op_table import OPS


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


def matrix_edges(shadow, kernel):
    limits = kernel.limits
    multiple, most = limits.width_multiple or 64, min(limits.max_rows or 2, 4096)
    for rows, width in itertools.product((most, most + 1), (2 * multiple, 2 * multiple + 2)):
        run_table_cases(shadow, kernel.op, rows, width, limits)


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
        else:
            self_tests.run(shadow.ops, kernel.op, kernel.limits, [], 1)  # Surely inside the limits.
            if "width_multiple" in OPS[kernel.op].limits:
                matrix_edges(shadow, kernel)
        [now] = [one for one in kernels_of(shadow.ops).usage() if one.name == kernel.name]
        judge.scenario = (
            f"a backend with blocks of {subject.backend.block_sizes or subject.block_size}"
        )
        judge.require(now.calls or kernel.optional, about, "it to run", "it never ran")
