"""The kernels that a backend declares, at the edges of their limits."""

import itertools

import pytest

from conformance_tests.kit.cases.ops import attend, run_table_cases
from conformance_tests.kit.judge import Violation
from conformance_tests.kit.scripts.script import Seq
from fd_backends.contract import RopeOptions
from fd_backends.kernels import kernels_of
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.limits import WEIGHT_LIMITS, nearest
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
    fewest = [limits.min_rows, max(1, limits.min_rows - 1)] if limits.min_rows else []
    for rows in dict.fromkeys([*fewest, most, most + 1]):
        for width in (2 * multiple, 2 * multiple + 2):
            run_table_cases(shadow, kernel.op, rows, width, limits)
    if limits.stated().keys() & {*WEIGHT_LIMITS, "max_top_k"}:  # The usual weights lie outside.
        run_table_cases(shadow, kernel.op, limits.nearest_rows(2), 2 * multiple)


def run_at_edges(subject, shadow, judge, kernel):
    if "attention" in kernel.op:
        attention_edges(subject, shadow, judge, kernel)
        return
    inside = CaseInputs.within(shadow.ops, kernel.limits)
    run_table_cases(shadow, kernel.op, inside.rows, inside.width, kernel.limits)
    if "width_multiple" in OPS[kernel.op].limits:
        matrix_edges(shadow, kernel)


def explain(subject, kernel):
    """Run a kernel that failed its self-test beside the definition, and return what was wrong."""
    if not kernel.failed_self_test or kernel.op == "make_graphs":
        return None
    if kernel.given_up.startswith("it raised"):  # That names its cause, and would raise again.
        return None
    shadow = subject.shadow().afresh()
    kernels_of(shadow.ops).use_anyway(kernel.name)
    try:
        run_at_edges(subject, shadow, shadow.judge, kernel)
    except Violation as violation:
        return violation
    return None


def judge_given_up(subject, judge, kernel, about):
    """A required kernel fails the check, and an optional one gets a note. Both get the cause."""
    found = explain(subject, kernel)
    cause = f"Run anyway, in {found.scenario}: {found}. {found.hint}".strip() if found else ""
    if not kernel.optional:
        expected = "it to pass its self-test"
        raise Violation(about, expected, kernel.given_up, judge.scenario, op=kernel.op, hint=cause)
    if cause:
        judge.notes.append(f"The optional kernel {kernel.name} was given up. {cause}")


def test_declared_kernels(subject, shadow, judge):
    """Each declared kernel passes its self-test, runs, and is right on both sides of its limits.

    One that is given up, or that no case can reach, fails unless it is optional. One that failed
    its self-test is run anyway, to find the cause.
    """
    if not subject.kernels:
        pytest.skip("the backend declares no kernel")
    dtypes = subject.backend.capabilities.dtypes
    for kernel in subject.kernels:
        about = f"the kernel {kernel.name} ({str(kernel.limits) or 'no limits'})"
        judge.scenario = f"a backend with {', '.join(dtypes)} and blocks of {subject.block_size}"
        reachable = kernel.in_use or {*dtypes} & {*(kernel.limits.dtypes or dtypes)}
        if kernel.given_up:
            judge_given_up(subject, judge, kernel, about)
        if not kernel.optional:
            judge.require(reachable, about, "it to run", "the backend has none of its dtypes")
        if not kernel.in_use or kernel.op == "make_graphs":
            continue
        run_at_edges(subject, shadow, judge, kernel)
        [now] = [one for one in kernels_of(shadow.ops).usage(kernel.op) if one.name == kernel.name]
        judge.scenario = (
            f"a backend with blocks of {subject.backend.block_sizes or subject.block_size}"
        )
        judge.require(now.calls or kernel.optional, about, "it to run", "it never ran")
