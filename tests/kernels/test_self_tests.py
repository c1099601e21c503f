"""When a kernel is self-tested, what a failure says, and limits on weights and precision."""

import numpy as np
import pytest

from conformance_tests.kit.judge import Judge, Violation
from conformance_tests.kit.models.recipes import MOE_RECIPES
from conformance_tests.kit.references.shadow import Shadow
from fd_backends.contract import QuantizedFormat
from fd_backends.kernels import Limits, LowerPrecision, kernel, kernels_of
from fd_backends.kernels.case_inputs import CaseInputs, noise
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.ops import NumpyOps
from fd_backends.plugins import Plugins
from tests.kernels.paged_vendor import Vendor


def declaring(op, method=None, *args, base=NumpyOps, **keywords):
    """A class with one kernel, named as its op. By default it computes as the definition does."""

    def run(self, *arguments):
        return (method or getattr(NumpyOps, op))(self, *arguments)

    run.__name__ = op
    return type("Mine", (base,), {op: kernel(op, *args, **keywords)(run)})


def cause_of(kind):
    [usage] = kernels_of(kind()).usage()
    return usage.given_up


def test_a_failure_names_the_shapes_the_options_and_the_first_wrong_row():
    def wrong_with_a_bias(self, x, weight):
        out = NumpyOps.linear(self, x, weight)
        out[1:, 5] += 100 * (weight.bias is not None)
        return out

    def ignores_windows(self, qkv, cache, plan, options):
        if options.sliding_window:
            raise RuntimeError("no window")
        return NumpyOps.attention(self, qkv, cache, plan, options)

    cause = cause_of(declaring("linear", wrong_with_a_bias))
    assert "in linear([3, 256], linear weight [256, 256] with a bias)" in cause
    assert "2 of 3 rows are wrong, and the first is row 1" in cause and "in column 5" in cause
    assert cause_of(declaring("attention", ignores_windows)) == (
        "it raised RuntimeError: no window, in attention([19, 1280], blocks of 16, [16, 3] new "
        "rows of sequences of [16, 3], num_heads=6 num_kv_heads=2 head_dim=128 scale=0.124 "
        "sliding_window=4)"
    )


@pytest.mark.parametrize(
    ("options", "sparse", "tested"),
    [
        ({}, False, set()),
        ({"quantization": "wint8"}, False, {"quantized_logits", "round_weights"}),
        (
            {"quantization": "wint4"},
            False,
            {"quantized_linear", "quantized_logits", "round_weights"},
        ),
        ({}, True, {"apply_experts"}),
    ],
)
def test_only_the_kernels_that_a_model_needs_are_tested(
    make_llm, model, models, options, sparse, tested
):
    kind = declaring("quantized_linear", None, Limits(codes=("int4",)))
    kind = declaring("quantized_logits", None, Limits(codes=("int8",)), base=kind)
    for op in ("round_weights", "apply_experts", "apply_quantized_experts"):
        kind = declaring(op, base=kind)
    llm = make_llm(
        (models[MOE_RECIPES["qwen3-moe"]] if sparse else model).folder,
        backend="mine",
        plugins=Plugins(backends={"mine": Vendor("mine", kind, block_sizes=())}),
        **options,
    )
    kernels = kernels_of(llm.engine.runner.ops).usage_so_far()
    assert {one.name for one in kernels if one.settled} == tested
    assert {one.name for one in kernels if one.in_use} == tested


def test_a_quantized_kernel_serves_though_its_fallback_is_broken():
    class Broken(NumpyOps):
        def quantized_linear(self, x, weight):
            raise RuntimeError("no integer division")

    def doubles(self, x, weight):
        return 2 * NumpyOps.quantized_linear(self, x, weight)

    assert cause_of(declaring("quantized_linear", base=Broken)) == ""
    assert cause_of(declaring("quantized_linear", doubles, base=Broken)).startswith("it is off")


@pytest.mark.parametrize(
    ("limits", "format", "more"),
    [
        ({"codes": ("int8",)}, {"codes": "int4"}, {}),
        ({"weight_group_sizes": (0, 64)}, {"group_size": 32}, {}),
        ({"zero_points": False}, {"has_zeros": True}, {}),
        ({"int8_activations": False}, {"int8_activations": True}, {}),
        ({"act_order": False}, {}, {"scattered": True}),
        ({"bias": False}, {}, {"biased": True}),
        ({"output_multiple": 96}, {}, {"shape": (64, 128)}),
    ],
)
def test_a_weight_outside_the_limits_goes_to_the_fallback(limits, format, more):
    ops = declaring("quantized_linear", None, Limits(**limits))()
    for changes, others in (({}, {}), (format, more)):
        own = QuantizedFormat(**{"codes": "int8", "group_size": 128} | changes)
        source = random_quantized("linear", **{"shape": (96, 128), "format": own} | others)
        ops.quantized_linear(noise(2, 128), ops.load_quantized(source))
        [usage] = kernels_of(ops).usage()
        assert (usage.given_up, usage.calls, usage.fallbacks) == ("", 1, bool(changes or others))


@pytest.mark.parametrize(
    "limits",
    [{"max_experts": 3}, {"max_top_k": 1}, {"intermediate_multiple": 96}, {"min_rows": 10}],
)
@pytest.mark.parametrize("op", ["apply_experts", "apply_quantized_experts"])
def test_an_expert_kernel_is_tested_inside_its_limits_and_passed_over_outside(op, limits):
    ops = declaring(op, None, Limits(**limits))()
    make, format = CaseInputs.within(ops, Limits()), QuantizedFormat(codes="int8", group_size=32)
    weights = [
        make.weight("experts", *shape)
        if op == "apply_experts"
        else ops.load_quantized(random_quantized("experts", shape, format))
        for shape in ((4, 128, 32), (4, 32, 64))
    ]
    getattr(ops, op)(noise(1, 32), np.array([[0, 3]], np.int32), noise(1, 2), *weights)
    [usage] = kernels_of(ops).usage()
    assert (usage.in_use, usage.calls, usage.fallbacks) == (True, 0, 1)


def test_a_handle_without_facts_is_named():
    class OwnHandles(NumpyOps):
        def load_weight(self, source):
            return super().load_weight(source)._asdict()

        def embed(self, ids, weight):
            return weight["values"][ids]

        def linear(self, x, weight):
            return x @ weight["values"].T

    kind = declaring("linear", OwnHandles.linear, Limits(bias=False), base=OwnHandles)
    assert "a dict needs the attribute `facts`" in cause_of(kind)


@pytest.mark.parametrize(("factor", "in_use"), [(2, True), (1, False)])
def test_a_collective_is_tested_once_the_ranks_have_joined(factor, in_use):
    class TwoEqualRanks(NumpyOps):
        def all_reduce(self, x):
            return x + x

    ops = declaring("all_reduce", lambda self, x: factor * x, base=TwoEqualRanks)()
    assert not kernels_of(ops).uses("all_reduce")
    kernels_of(ops).self_test(ranks=2)
    assert kernels_of(ops).uses("all_reduce") == in_use


def test_a_stated_precision_widens_the_limits_of_that_kernel_alone():
    class Rounds(NumpyOps):
        def gated_silu(self, gate_up):
            return super().gated_silu(gate_up) * np.float32(1 + 5e-5 * (len(gate_up) > 3))

    def drifts(self, gate_up):
        return NumpyOps.gated_silu(self, gate_up) * np.float32(1 + 5e-5)

    stated = LowerPrecision("it approximates the exponential", factor=3)
    assert cause_of(declaring("gated_silu", drifts)).startswith("it is off by 5e-05")
    ops = declaring("gated_silu", drifts, Limits(max_rows=3), precision=stated, base=Rounds)()
    shadow = Shadow(ops, "float32", Judge())
    shadow.gated_silu(noise(3, 64))
    assert kernels_of(ops).usage()[0].calls == 1
    with pytest.raises(Violation):
        shadow.gated_silu(noise(4, 64))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: LowerPrecision("why", factor=5), "from 1 to 4"),
        (lambda: LowerPrecision("why"), "needs a `factor`"),
        (lambda: LowerPrecision("", factor=2), "needs a reason"),
        (lambda: declaring("draw", precision=LowerPrecision("why", 2)), "cannot state"),
        (lambda: Limits(codes=("int3",)), "must be among"),
        (lambda: Limits(weight_group_sizes=(48,)), "multiples of 32"),
        (lambda: Limits(min_rows=9, max_rows=8), "exceeds"),
    ],
)
def test_a_mistaken_statement_names_its_cause(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
