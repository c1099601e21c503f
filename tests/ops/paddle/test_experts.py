"""Experts on Paddle: in a graph, in how many operators, and with the stock grouped product."""

import dataclasses

import numpy as np
import paddle
import pytest

from conformance_tests.kit.models.quantized import rounded_model
from conformance_tests.kit.models.recipes import MOE_RECIPES
from fd_backends import SamplingParams
from fd_backends.contract import QuantizedFormat, RunnerOptions
from fd_backends.kernels import kernels_of
from fd_backends.kernels.case_inputs import noise
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.ops import FlashPaddleOps, NumpyOps, PaddleOps
from fd_backends_gpu.paddle_ops import CudaPaddleOps
from tests.ops.paddle import work
from tests.ops.paddle.pretended_chips import emulated
from tests.ops.paddle.stand_ins import HALF, Chip

GREEDY = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, return_routed_experts=True)


@pytest.mark.parametrize("sequences", [1, 7], ids=["a copy for each pair", "all rows"])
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


@pytest.mark.parametrize("lengths", [(9,), (9, 5, 12, 3, 7)], ids=["copies", "all experts"])
def test_experts_on_the_chips_quantized_kernel_stay_in_the_graph(
    monkeypatch, llm_on, models, lengths
):
    chip, kernel = Chip(monkeypatch), CudaPaddleOps.weight_only
    monkeypatch.setattr(CudaPaddleOps, "weight_only", dataclasses.replace(kernel, dtypes=(HALF,)))
    ops = CudaPaddleOps("cpu", RunnerOptions(dtype=HALF))
    plain = models[MOE_RECIPES["qwen3-moe"].with_one_sparse_layer().but("of-12", num_experts=12)]
    model = rounded_model(plain, "wint4", ops.quantization_group_sizes)
    llm = llm_on(ops, model, quantization="wint4", max_num_seqs=len(lengths))
    assert work.error_of(llm, model, lengths) < 2e-4 and llm.engine.runner.graph_replays == 3
    assert [call.name for call in chip.graphs[-1].calls].count("weight_only_linear") == 4


@pytest.mark.parametrize("sequences", [1, 8])
def test_more_experts_take_no_more_operators(llm_on, models, kernels_of, sequences):
    counts = []
    for experts in (128, 256):
        recipe = MOE_RECIPES["qwen3-moe"].with_one_sparse_layer()
        model = models[recipe.but(f"of-{experts}", num_experts=experts, moe_intermediate_size=4)]
        engine = llm_on(PaddleOps("cpu", "float32"), model).engine
        for number in range(sequences):
            engine.add(engine.prepare([number], GREEDY))
        engine.step()
        counts.append(len(kernels_of(engine.step)))
    assert counts[0] == counts[1] > 30


def test_a_large_step_on_nvidia_uses_the_grouped_product_and_a_decode_step_does_not(llm_on, models):
    model = models[MOE_RECIPES["mixtral"].with_one_sparse_layer()]
    ops = CudaPaddleOps("cpu", RunnerOptions(dtype="float32"), emulated=True)
    llm = llm_on(ops, model, max_num_batched_tokens=1024)
    [before] = [one for one in kernels_of(ops).usage() if one.name == "batched_gemm"]
    assert work.error_of(llm, model, lengths=(200, 200, 200), tokens=3) < 2e-4
    [after] = [one for one in kernels_of(ops).usage() if one.name == "batched_gemm"]
    assert (after.calls - before.calls, after.fallbacks - before.fallbacks) == (1, 2)


FORMATS = {
    "float": None,
    "int8 in rows": QuantizedFormat(codes="int8", group_size=160),
    "int4 with zeros": QuantizedFormat(codes="int4", group_size=64, has_zeros=True),
    "scattered": QuantizedFormat(codes="int8", group_size=64),
    "fp8": QuantizedFormat(codes="fp8", group_size=32, scale_format="float32"),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("backend", ["gpu-paddle", "metax", "xpu"])
def test_every_schedule_gives_the_definitions_result(backend, name):
    """No side is a whole tile. The rows choose a copy for each pair, all rows, and sorting."""
    ops, format, count = emulated(backend), FORMATS[name], 14
    sources = [
        random_quantized("experts", shape, format or FORMATS["fp8"], scattered=name == "scattered")
        for shape in ((count, 2 * 72, 136), (count, 136, 72))
    ]
    sources[1] = dataclasses.replace(sources[1], is_down=True)
    plain, definition = [one.dequantized() for one in sources], NumpyOps()
    stacks = [*map(ops.load_quantized, sources)] if format else [*map(ops.load_experts, plain)]
    apply = ops.apply_quantized_experts if format else ops.apply_experts
    for rows in (1, 2, 9, 513):
        ids = noise(rows, count).argsort()[:, :2].astype(np.int32)
        inputs = noise(rows, 136).copy(), ids, noise(rows, 2)
        inputs[0][1:2] = np.nan  # It must stay in its row.
        expected = definition.apply_experts(*inputs, *map(definition.load_experts, plain))
        actual = apply(*ops.upload(inputs), *stacks).numpy()
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.nanmax(np.abs(expected)))


def test_the_memory_of_decode_steps_is_measured_beside_the_largest_step():
    ops, heights = PaddleOps("cpu", "float32"), []
    source = random_quantized("experts", (24, 64, 32), FORMATS["fp8"]).dequantized()
    gate_up = ops.load_experts(source)
    down = gate_up._replace(values=gate_up.values[:, :32].contiguous())
    inputs = paddle.ones([600, 32]), paddle.zeros([600, 2], "int32"), paddle.ones([600, 2])
    ops._device.is_host, ops.gather_bytes = False, 0
    ops._device.peak_memory = lambda run: heights.append(run().shape[0]) or heights[-1]
    assert ops.peak_memory(lambda: ops.apply_experts(*inputs, gate_up, down)) == 600 + 2 * 512
    assert sorted(heights) == [4, 512, 600]
