"""Each collective by itself, called on every rank at the sizes of real steps."""

import pytest

from conformance_tests.kit.cases.collectives import cases, declared_kernels, run_case
from conformance_tests.kit.judge import Violation


def check_collective(subject, op, largest_bytes):
    judge, runner = subject.judge, subject.runner()
    if (kernels := runner.on_each_rank(declared_kernels, op)[0]) is None:
        pytest.skip("the backend is not built on Ops")
    judge.scenario = f"starting {subject.ranks} ranks"
    for kernel in (one for one in kernels if one.given_up):
        about = f"the kernel {kernel.name}"
        judge.require(kernel.optional, about, "it to pass its self-test", kernel.given_up)
        judge.notes.append(f"The optional kernel {kernel.name} was given up: {kernel.given_up}")
    for case in cases(op, subject.dtype, largest_bytes):
        judge.scenario = f"{subject.ranks} ranks; {case}"
        outcomes = runner.on_each_rank(run_case, case, subject.outlier_peak)
        for outcome in outcomes:
            if outcome.violation:
                raise Violation(*outcome.violation, judge.scenario, op=op, hint=outcome.hint)
        if op == "all_reduce":
            checksums = [outcome.checksum for outcome in outcomes]
            judge.same_bits("each rank's checksum", checksums, checksums[:1] * subject.ranks)


def test_all_reduce(sharded):
    """`all_reduce` gives every rank the same sum, from one value to tens of MiB."""
    check_collective(sharded, "all_reduce", sharded.sizes.collective_bytes)


def test_all_gather(sharded):
    """`all_gather` joins the ranks' columns in their order, and leaves its input as it is."""
    check_collective(sharded, "all_gather", sharded.sizes.collective_bytes)


def test_own_columns(sharded):
    """`own_columns` gives each rank its own share of the columns."""
    check_collective(sharded, "own_columns", sharded.sizes.collective_bytes // 4)
