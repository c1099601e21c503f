"""Quantized models, against transformers on their dequantized weights."""

import numpy as np
import pytest

from conformance_tests.kit.models import crafted
from conformance_tests.kit.models.quantized import quantized_checkpoint
from conformance_tests.kit.scripts.play_and_shrink import play
from conformance_tests.kit.scripts.recorded_run import check_same_rows
from conformance_tests.kit.scripts.script import Seq, describe, prefill_then_decode

MODES = ["wint8", "wint4", "w8a8", "w4a8"]


def script():
    return prefill_then_decode(Seq("A", 30), Seq("B", 15))


@pytest.mark.parametrize("mode", MODES)
def test_rounded_weights(subject, mode):
    """With `ModelSpec.quantization`, results are those of the rounded weights."""
    tied = mode in ("wint8", "w4a8")
    recipe = subject.recipe.but(f"tied-{tied}", tie_word_embeddings=tied)
    play(subject, script(), subject.rounded(recipe, mode))


@pytest.mark.parametrize("bits", [8, 4])
def test_activations_are_rounded(subject, judge, bits):
    """With `int8_activations`, some product of a prefill or a decode step really rounds its input.

    The tolerance of those modes would let a backend pass that ignores them.
    """
    recipe, a = subject.recipe.aligned(), Seq("A", 70)
    rounded, plain = (
        play(subject, [[a[:69]], [a[69]]], subject.rounded(recipe, mode)).rows(a)
        for mode in (f"w{bits}a8", f"wint{bits}")
    )
    judge.scenario = f"a prefill and a decode step in w{bits}a8, and the same in wint{bits}"
    differ = any(not np.array_equal(rounded[key], plain[key]) for key in plain)
    judge.require(differ, "the results", "other bits with rounded activations", "the same bits")


@pytest.mark.parametrize("mode", ["wint8", "wint4"])
def test_rounded_weights_with_outliers(subject, mode):
    """Quantized products stay finite and right where activations are thousands."""
    recipe = crafted.large_inputs_model(subject.recipe, subject.outlier_peak)
    play(subject, script(), subject.rounded(recipe, mode))


def test_rounded_experts(subject):
    """Experts are rounded too, and routers are not."""
    play(subject, script(), subject.rounded(subject.sparse_family("qwen3-moe"), "wint4"))


@pytest.mark.parametrize(("format", "sparse"), [("gptq", False), ("gptq", True), ("int8", False)])
def test_quantized_checkpoint(subject, format, sparse):
    """A quantized checkpoint gives its dequantized weights' results, on any number of ranks."""
    subject.require_quantization("wint8")
    recipe = subject.sparse_family("qwen3-moe") if sparse else subject.recipe
    play(subject, script(), quantized_checkpoint(subject.model_of(recipe), format))


@pytest.mark.parametrize("mode", MODES)
def test_batch_invariance_when_quantized(subject, judge, mode):
    """With `batch_invariant` or `deterministic`, one arithmetic serves every number of rows."""
    subject.require_invariance()
    model, a, b = subject.rounded(subject.recipe, mode), Seq("A", 40), Seq("B", 90)
    whole = play(subject, [[a[:]]], model).rows(a)
    steps = [[a[0]], [a[1:3]], [a[3:7]], [b[:], a[7:30]], [a[30:39]], [a[39]]]
    in_parts = play(subject, steps, model).rows(a)
    judge.scenario = f"{mode}; {describe([[a[:]]])}, against {describe(steps)}"
    check_same_rows(judge, in_parts, whole)
