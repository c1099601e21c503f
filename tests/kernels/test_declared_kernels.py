"""A new vendor's paged kernel with limits: its dispatch, its self-test and its conformance."""

import logging

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.reports.markdown import to_markdown
from conformance_tests.settings import Settings
from conformance_tests.supervisor import run_suite
from fd_backends import BackendUnavailableError, SamplingParams, UnsupportedError
from fd_backends.contract import (
    BatchLayout,
    CacheShape,
    DeltaRuleOptions,
    Ops,
    RunnerOptions,
    StateSlots,
)
from fd_backends.kernels import Limits, StepFacts, kernel, kernels_of
from fd_backends.kernels.case_inputs import CaseInputs, ints
from fd_backends.kernels.op_table import OPS
from fd_backends.ops import NumpyOps
from fd_backends.plugins import Plugins
from fd_backends.runner import OpsRunner
from tests.cli.test_vendor_kit import fd_backends
from tests.conformance.test_conformance_runs import assert_passed
from tests.kernels import paged_vendor
from tests.levels import CI, FULL_FAULTS, FULL_SUITES
from tests.ops.paddle.work import error_of

BACKENDS = {backend.name: backend for backend in paged_vendor.fd_backends_get_backends()}


@pytest.fixture
def start(make_llm, models):
    def make(backend="paged", recipe="llama", dim=64, **options):
        model = models[RECIPES[recipe].with_heads(4, 2, dim)]
        return make_llm(
            model.folder, backend=backend, plugins=Plugins(backends=BACKENDS), **options
        ), model

    return make


def counts(llm):
    return [(one.calls, one.fallbacks) for one in kernels_of(llm.engine.runner.ops).usage()]


@pytest.mark.parametrize(
    ("recipe", "dim", "expected"),
    [("llama", 64, (6, 2)), ("qwen2", 64, (3, 5)), ("llama", 32, (0, 8))],
    ids=["all but the prefill", "a window in one of two layers", "another head size"],
)
def test_the_kernel_runs_within_its_limits_and_the_portable_op_outside(
    start, recipe, dim, expected
):
    llm, model = start(recipe=recipe, dim=dim)
    assert llm.engine.options.block_size == 64
    assert error_of(llm, model) < 2e-4
    assert counts(llm) == [expected]


def test_a_window_that_hides_no_key_is_no_obstacle(start):
    llm, _ = start(recipe="mistral")  # Its window is 11.
    llm.generate([[1] * 8], SamplingParams(max_tokens=6, ignore_eos=True))
    assert counts(llm) == [(2 * 3, 2 * 3)]


def test_a_kernel_that_disagrees_is_given_up_with_a_warning(start, caplog):
    with caplog.at_level(logging.WARNING):
        llm, model = start("ignores-windows", "mistral")
    assert caplog.messages[0].startswith("the portable attention replaces careless: it is off by")
    assert error_of(llm, model) < 2e-4 and counts(llm) == [(0, 0)]


def test_num_blocks_counts_the_backends_own_blocks(start):
    engine = start(num_blocks=41)[0].engine
    assert (engine.options.block_size, engine.stats().num_blocks) == (64, 41)


def test_an_undeclared_block_size_is_refused_or_works_with_a_warning(start, caplog, monkeypatch):
    with pytest.raises(UnsupportedError, match=r"block_size=16: .* made for blocks of 64"):
        start(block_size=16)
    monkeypatch.setattr(BACKENDS["paged"], "takes_other_block_sizes", True)
    llm, model = start(block_size=16, num_blocks=41)
    assert (llm.engine.options.block_size, llm.engine.stats().num_blocks) == (16, 41)
    assert "block_size=16 works, but more slowly" in caplog.text and error_of(llm, model) < 2e-4


@CI
def test_the_command_line_leaves_the_block_size_to_the_backend(install, model):
    install("vendor", module="tests.kernels.paged_vendor")
    command = "generate", "a", "--model", model.folder, "--backend=paged"
    assert fd_backends(*command).returncode == 0
    assert "made for blocks of 64" in fd_backends(*command, "--block-size=16").stderr


@pytest.mark.parametrize(
    "op",
    [
        op
        for op, entry in OPS.items()
        if entry.limits and not entry.collective and op != "round_weights"
    ],
)
@pytest.mark.parametrize("wrong", [False, True])
def test_each_op_has_a_self_test_that_tells_a_wrong_kernel(op, wrong):
    def spoil(result):
        if isinstance(result, tuple | list):
            return [spoil(part) for part in result]
        return np.roll(result, 1, -1) if wrong else result

    def method(self, *args):
        return spoil(getattr(NumpyOps, op)(self, *args))

    method.__name__ = op
    [usage] = kernels_of(type("Mine", (NumpyOps,), {op: kernel("mine")(method)})()).usage()
    assert (usage.in_use, bool(usage.given_up)) == (not wrong, wrong)


def test_limits_on_a_matrix_and_a_kernel_that_declines():
    class Mine(NumpyOps):
        @kernel("mine", Limits(max_rows=2, width_multiple=8))
        def gated_silu(self, gate_up):
            return NotImplemented if gate_up[0, 0] == 7 else super().gated_silu(gate_up)

    ops = Mine()
    for shape, value in (((2, 16), 1), ((3, 16), 1), ((2, 12), 1), ((1, 8), 7)):
        x = np.full(shape, value, np.float32)
        assert np.array_equal(ops.gated_silu(gate_up=x), NumpyOps().gated_silu(x))
    [usage] = kernels_of(ops).usage()
    assert (usage.calls, usage.fallbacks) == (1, 3)


@pytest.mark.parametrize(("key_dim", "value_dim", "calls"), [(16, 16, 1), (8, 16, 0), (16, 8, 0)])
def test_a_delta_rule_kernel_gets_only_the_heads_that_it_states(key_dim, value_dim, calls):
    class Mine(NumpyOps):
        @kernel("mine", Limits(head_dims=(16,)))
        def gated_delta_rule(self, *args):
            return super().gated_delta_rule(*args)

    make = CaseInputs.within(ops := Mine(), Limits())
    sizes = {"num_key_heads": 1, "num_value_heads": 1, "key_dim": key_dim, "value_dim": value_dim}
    options = DeltaRuleOptions(**sizes, a_log=make.parameter([0]), dt_bias=make.parameter([0]))
    plan = ops.plan_states(ints([0, make.rows]), StateSlots(read=ints([-1]), write=ints([-1] * 3)))
    qkv, gates = make.activations(width=2 * key_dim + value_dim), make.activations(width=2)
    ops.gated_delta_rule(qkv, gates, ops.allocate_states(options.state_shape, 1), plan, options)
    [usage] = kernels_of(ops).usage()
    assert (usage.calls, usage.fallbacks) == (calls, 1 - calls)


def test_a_prefill_beside_empty_sequences_is_no_decode_step():
    """Buckets pad a step so, and it then has as many sequences as rows."""
    layout = BatchLayout(
        positions=ints([0, 1]),
        slot_mapping=ints([0, 1]),
        query_starts=ints([0, 2, 2]),
        seq_lens=ints([2, 0]),
        block_tables=ints([[0], [0]]),
    )
    facts = StepFacts.of(layout, CacheShape(block_size=16, num_kv_heads=1, head_dim=8))
    assert not Limits(decode_only=True).take_step(facts)


def test_a_part_of_an_op_falls_back_on_the_method_that_it_names():
    class Mine(NumpyOps):
        def gated_silu(self, gate_up):
            return self.part(gate_up)

        @kernel("mine", Limits(max_rows=2), op="gated_silu", falls_back_on=NumpyOps.gated_silu)
        def part(self, gate_up):
            return NumpyOps.gated_silu(self, gate_up)

    ops = Mine()
    for rows in (2, 3, 4):
        x = np.ones((rows, 16), np.float32)
        assert np.array_equal(ops.gated_silu(x), NumpyOps().gated_silu(x))
    [usage] = kernels_of(ops).usage()
    assert (usage.given_up, usage.calls, usage.fallbacks) == ("", 1, 2)


def test_a_fallback_that_cannot_read_the_cache_is_an_error():
    class OwnLayout(paged_vendor.Paged):
        def allocate_cache(self, shape, num_blocks):
            return {"keys": None}

    with pytest.raises(BackendUnavailableError, match="must read the same weights and cache"):
        OpsRunner(OwnLayout(), RunnerOptions(dtype="float32"))


@pytest.mark.parametrize(
    ("base", "op", "limits", "cause"),
    [
        (NumpyOps, "upload", {}, "the ops that can have one are"),
        (NumpyOps, "linear", {"head_dims": (64,)}, "head_dims cannot limit linear"),
        (NumpyOps, "linear", {"dtypes": "float16"}, "must be a tuple"),
        (Ops, "linear", {}, "needs an inherited `linear`"),
    ],
)
def test_a_mistaken_declaration_names_its_cause(base, op, limits, cause):
    with pytest.raises((ValueError, TypeError, RuntimeError)) as raised:
        type("Mine", (base,), {op: kernel("mine", Limits(**limits), op=op)(lambda self: None)})
    assert cause in str(raised.value.__cause__ or raised.value)


@pytest.fixture
def conform(install):
    install("vendor", module="tests.kernels.paged_vendor")
    return lambda backend, *checks, **more: run_suite(backend, Settings(checks=checks, **more))


@CI
@pytest.mark.parametrize(
    ("backend", "cause"),
    [("ignores-windows", "it is off by"), ("forgot-block-sizes", "it never ran")],
)
def test_a_kernel_that_is_given_up_or_never_runs_fails_the_suite(conform, backend, cause):
    [check] = conform(backend, "ops.declared_kernels").checks
    assert check.outcome == "failed" and cause in check.failure.actual


@CI
def test_the_suite_runs_a_kernel_that_was_given_up_and_explains_it(conform):
    report = conform("ignores-windows", "ops.declared_kernels", "ops.attention_window")
    failed = {check.name: check.failure for check in report.checks if check.outcome == "failed"}
    assert "sliding_window=4" in failed["ops.declared_kernels"].actual
    assert "Run anyway" in (hint := failed.pop("ops.declared_kernels").hint) and "window" in hint
    assert failed and all("window" in failure.hint for failure in failed.values())


@CI
def test_the_suite_honours_a_stated_precision_and_reports_it(conform):
    report = conform("halves", "ops.declared_kernels", "ops.linear", "runner.pause")
    assert_passed(report)
    assert "precision: the error of float16, as it stores float16" in report.kernels[0].use_text()
    [note] = [check.note for check in report.checks if check.name == "ops.declared_kernels"]
    assert note.startswith("The optional kernel swapped was given up. Run anyway, in the cases")


@FULL_SUITES
def test_the_suite_takes_a_block_size(conform):
    report = conform("forgot-block-sizes", "ops.declared_kernels", "runner.pause", block_size=64)
    assert_passed(report)
    assert report.block_size == 64 and report.kernels[0].calls
    assert "made for blocks of 64" in conform("paged", block_size=32).problem


@FULL_FAULTS
def test_graphs_that_were_never_replayed_do_not_pass(conform):
    report = conform("no-graphs", "engine.declared_option[graphs]")
    assert [check.outcome for check in report.checks] == ["failed"]
    assert "FAILED" in to_markdown([report])
