"""The table of ops describes all of `Ops`, and one entry is all that a new op needs."""

import inspect

import numpy as np
import pytest

from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.references import rounded_ops, shadow
from conformance_tests.ops.test_table_ops import check_of
from fd_backends.contract import BatchLayout, CacheShape, MissingOpsError, Ops
from fd_backends.kernels import kernel, kernels_of
from fd_backends.kernels.op_costs import Work
from fd_backends.kernels.op_table import OPS, OpEntry
from fd_backends.ops import NumpyOps
from fd_backends.workbench.recording import RecordingOps

METHODS = {
    name: method
    for name, method in inspect.getmembers(Ops, inspect.isfunction)
    if not name.startswith("_")
}


def test_each_method_of_ops_has_an_entry():
    assert OPS.keys() == METHODS.keys(), "add the entry to fd_backends/kernels/op_table.py"


def test_an_op_is_optional_just_if_its_default_says_that_it_is_lacking():
    def is_lacking(method):
        return "_lacks" in method.__code__.co_names

    bare = type("Bare", (NumpyOps,), {"scale_activations": Ops.scale_activations})()
    with pytest.raises(MissingOpsError, match="Bare lacks the op scale_activations"):
        bare.scale_activations(None, 2)
    assert {op for op in OPS if OPS[op].optional} == {
        op for op, method in METHODS.items() if is_lacking(method)
    }


def test_no_op_is_left_without_a_check_or_a_kernel_without_a_self_test():
    for op, entry in OPS.items():
        assert entry.shadow != "compare" or entry.cases or entry.own_checks, op
        assert not entry.limits or entry.cases or op == "make_graphs", op


@pytest.fixture
def cube(monkeypatch):
    """Adds an op as the guide says: a method, its definition and an entry."""

    def method(self, x):
        """Cube each value."""

    monkeypatch.setattr(Ops, "cube", method, raising=False)
    monkeypatch.setattr(NumpyOps, "cube", lambda self, x: x * x * x, raising=False)
    entry = OpEntry(cases=lambda ops, make: [ops.cube(make.activations())])
    monkeypatch.setitem(OPS, "cube", entry)


class WrongInItsLastColumns(NumpyOps):
    def cube(self, x):
        return np.where(np.arange(x.shape[1]) < 32, x * x * x, 0)


def test_a_new_op_gets_a_check_with_a_diagnosis(cube):
    check_of("cube")(shadow.Shadow(NumpyOps(), "float32", Judge()))
    with pytest.raises(Violation) as caught:
        check_of("cube")(shadow.Shadow(WrongInItsLastColumns(), "float32", Judge()))
    assert caught.value.op == "cube"
    assert "Every column before column 32 is right" in caught.value.hint


def test_a_new_op_is_held_to_correct_rounding_in_16_bits(cube):
    class Rounds(rounded_ops.RoundedOps):
        def cube(self, x):
            return self._round(x * x * x)

    class Drifts(Rounds):
        """Its error is within the limit on single values, and too large on average."""

        def cube(self, x):
            return self._round(x * x * x * np.float32(1.015))

    check_of("cube")(shadow.Shadow(Rounds("bfloat16"), "bfloat16", Judge()))
    with pytest.raises(Violation, match="correct"):
        check_of("cube")(shadow.Shadow(Drifts("bfloat16"), "bfloat16", Judge()))


def test_a_new_op_gets_a_self_test(cube):
    class Declares(NumpyOps):
        @kernel("wrong_cube")
        def cube(self, x):
            return x * x

    [usage] = kernels_of(Declares()).usage()
    assert not usage.in_use and usage.given_up.startswith("it is off by")


def test_a_new_op_gets_a_cost(cube):
    recorder, one = RecordingOps(NumpyOps(), "float32"), np.zeros(1, np.int32)
    layout = BatchLayout(
        positions=one,
        slot_mapping=one,
        query_starts=np.arange(2, dtype=np.int32),
        seq_lens=one + 1,
        block_tables=one[None],
    )

    def step():
        recorder.upload_step([one], layout, CacheShape(block_size=1, num_kv_heads=1, head_dim=2))
        recorder.cube(np.ones((3, 10), np.float32))

    _, call = recorder.record(step)
    assert (call.op, call.shape, call.work) == ("cube", "3 x 10", Work(2 * 4 * 30, 30))
