"""Experts on Paddle: in a graph, in how many operators, and with the stock grouped product."""

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES
from fd_backends import SamplingParams
from fd_backends.contract import RunnerOptions
from fd_backends.kernels import kernels_of
from fd_backends.ops import FlashPaddleOps, PaddleOps
from fd_backends_gpu.paddle_ops import CudaPaddleOps
from tests.ops.paddle import work
from tests.ops.paddle.stand_ins import Chip

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, return_routed_experts=True)


@pytest.mark.parametrize("sequences", [1, 7], ids=["a tile for each pair", "sorted into tiles"])
@pytest.mark.parametrize("name", ["glm4.5", "qwen2-moe"])
def test_decoding_stays_in_its_graph_and_reports_its_routing(
    monkeypatch, llm_on, make_llm, models, name, sequences
):
    """The graph's stand-in refuses any wait for the device, and freezes what Python decided."""
    Chip(monkeypatch)
    model, prompts = models[MOE_RECIPES[name]], work.prompts(sequences)
    llm = llm_on(FlashPaddleOps("cpu", "float32", graphs=True), model)
    actual, expected = (one.generate(prompts, GREEDY) for one in (llm, make_llm(model.folder)))
    assert llm.engine.runner.graph_replays == 3
    for [got], [wanted] in zip(
        *([r.outputs for r in rs] for rs in (actual, expected)), strict=True
    ):
        assert got.token_ids == wanted.token_ids
        np.testing.assert_array_equal(got.routed_experts, wanted.routed_experts)


@pytest.mark.parametrize("sequences", [1, 8])
def test_more_experts_take_no_more_operators(llm_on, models, kernels_of, sequences):
    counts = []
    for experts in (4, 16, 128):
        recipe = MOE_RECIPES["qwen3-moe"].with_one_sparse_layer()
        model = models[recipe.but(f"of-{experts}", num_experts=experts, moe_intermediate_size=4)]
        engine = llm_on(PaddleOps("cpu", "float32"), model).engine
        for number in range(sequences):
            engine.add(engine.prepare([number], GREEDY))
        engine.step()
        counts.append(len(kernels_of(engine.step)))
    assert counts == sorted(counts, reverse=True) and counts[-1] > 30


def test_a_large_step_on_nvidia_uses_the_grouped_product_and_a_decode_step_does_not(llm_on, models):
    model = models[MOE_RECIPES["mixtral"].with_one_sparse_layer()]
    ops = CudaPaddleOps("cpu", RunnerOptions(dtype="float32"), emulated=True)
    llm = llm_on(ops, model, max_num_batched_tokens=1024)
    [before] = [one for one in kernels_of(ops).usage() if one.name == "batched_gemm"]
    assert work.error_of(llm, model, lengths=(200, 200, 200), tokens=3) < 2e-4
    [after] = [one for one in kernels_of(ops).usage() if one.name == "batched_gemm"]
    assert (after.calls - before.calls, after.fallbacks - before.fallbacks) == (1, 2)
