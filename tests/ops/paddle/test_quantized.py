"""Quantized weights on Paddle: `weight_only_linear`'s layout, its use, and the packed path."""

import dataclasses

import numpy as np
import paddle
import pytest
from paddle.nn.quant import weight_quantize

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.quantized import rounded_model
from conformance_tests.kit.models.recipes import RECIPES
from fd_backends.contract import QuantizedFormat, QuantizedRows, QuantizedSource, RunnerOptions
from fd_backends.kernels import kernels_of
from fd_backends.ops import FlashPaddleOps, PaddleOps
from fd_backends.ops.paddle.portable.quantized import PackedProducts
from fd_backends_gpu.paddle_ops import CudaPaddleOps
from tests.models.checkpoints.quantized.test_checkpoints import CHECKPOINTS, NAMES, error_of
from tests.ops.paddle import work
from tests.ops.paddle.pretended_chips import make_ops
from tests.ops.paddle.stand_ins import HALF, Chip


@pytest.mark.parametrize("codes", ["int8", "int4"])
def test_nvidias_layout_is_the_one_that_paddle_makes(codes):
    format = QuantizedFormat(codes=codes, group_size=192)
    signed = np.random.default_rng(0).integers(1 - format.zero, format.zero, (128, 192))
    signed[:, 0] = format.zero - 1  # Paddle then finds the scale 1, and keeps every code.
    given = paddle.to_tensor(np.ascontiguousarray(signed.T, np.float16))
    expected, scales = weight_quantize(given, f"weight_only_{codes}", arch=80)
    assert (scales.numpy() == 1).all()
    rows = QuantizedRows((signed + format.zero).astype(np.uint8), np.ones((128, 1), "bfloat16"))
    source = QuantizedSource(
        name="",
        role="linear",
        shape=(128, 192),
        format=format,
        num_groups=1,
        chunks=[rows].__iter__,
    )
    actual = CudaPaddleOps.weight_only.load(source, 0, PackedProducts(paddle.CPUPlace(), "float32"))
    np.testing.assert_array_equal(actual.codes.numpy(), expected.numpy())


@pytest.mark.parametrize("name", NAMES)
def test_each_packages_checkpoint_runs_packed(llm_on, name):
    llm = llm_on(PaddleOps("cpu", "float32"), Model(name, CHECKPOINTS / name), max_model_len=32)
    assert error_of(llm, name) < 5e-5


@pytest.mark.parametrize("name", ["gptq-asym-desc-act", "ct-fp8", "ct-int4-moe"])
def test_packed_products_stay_in_the_decode_graph(monkeypatch, llm_on, make_llm, name):
    Chip(monkeypatch)
    model, prompts = Model(name, CHECKPOINTS / name), [[1, 2, 3], [9] * 7]
    llm = llm_on(FlashPaddleOps("cpu", "float32", graphs=True), model, max_model_len=32)
    actual, expected = (
        [
            result.outputs[0].token_ids
            for result in one.generate(prompts, work.params(temperature=0))
        ]
        for one in (llm, make_llm(model.folder))
    )
    assert actual == expected and llm.engine.runner.graph_replays == 3


@pytest.mark.parametrize(
    ("backend", "mode", "kernels"),
    [
        ("gpu-paddle", "wint4", {"int4", "int8"}),
        ("metax", "wint4", {"int4", "int8"}),
        ("xpu", "wint8", {"int8"}),
    ],
)
def test_the_chips_kernel_takes_every_product_that_it_can(
    monkeypatch, llm_on, models, caplog, backend, mode, kernels
):
    Chip(monkeypatch, ignores_scale=backend == "metax")
    kind = type(make_ops(backend, RunnerOptions(dtype=HALF)))
    monkeypatch.setattr(kind, "weight_only", dataclasses.replace(kind.weight_only, dtypes=(HALF,)))
    ops = make_ops(backend, RunnerOptions(dtype=HALF))
    sizes = {"intermediate_size": 128, "vocab_size": 384, "tie_word_embeddings": True}
    plain = models[RECIPES["llama"].but("in-tiles-of-64", attention_bias=True, **sizes)]
    model = rounded_model(plain, mode, ops.quantization_group_sizes)
    llm = llm_on(ops, model, quantization=mode)
    assert work.error_of(llm, model) < 2e-4
    usage = [one for one in kernels_of(ops).usage() if one.op == "quantized_linear"]
    assert {one.name[-4:] for one in usage if one.calls} == kernels
    assert not any(one.fallbacks for one in usage) and "stay packed" not in caplog.text


def test_a_weight_that_the_kernel_cannot_take_stays_packed_with_one_warning(llm_on, caplog):
    ops = CudaPaddleOps("cpu", RunnerOptions(dtype="float32"), emulated=True)
    assert error_of(llm_on(ops, Model("awq", CHECKPOINTS / "awq"), max_model_len=32), "awq") < 5e-5
    assert caplog.text.count("weight_only_linear cannot take weights such as layers.0.qkv") == 1
