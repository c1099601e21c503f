"""Quantized weights on Paddle: `weight_only_linear`'s layout, its use, and the packed path."""

import dataclasses
import re

import numpy as np
import paddle
import pytest
from paddle.nn.quant import weight_quantize

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.quantized import rounded_model
from conformance_tests.kit.models.recipes import MOE_RECIPES, RECIPES
from fd_backends.contract import (
    ConfigError,
    QuantizedFormat,
    QuantizedRows,
    QuantizedSource,
    RunnerOptions,
    UnsupportedError,
)
from fd_backends.kernels import kernels_of
from fd_backends.kernels.case_inputs import noise
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.ops import FlashPaddleOps, PaddleOps
from fd_backends.ops.packed_weights import pack
from fd_backends.ops.paddle.emulation import weight_only as stand_ins
from fd_backends.ops.paddle.fused.weight_only.layout import KernelWeight
from fd_backends.ops.paddle.portable import quantized
from fd_backends.ops.paddle.portable.code_readers import CodeReader
from fd_backends_gpu.paddle_ops import CudaPaddleOps
from fd_backends_metax.ops import MetaxOps
from tests.models.checkpoints.quantized.test_checkpoints import CHECKPOINTS, NAMES, error_of
from tests.ops.paddle import work
from tests.ops.paddle.pretended_chips import emulated, make_ops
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
    actual = emulated("gpu-paddle").load_quantized(source)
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
    assert bool(llm.engine.runner.graph_replays) == (backend != "xpu")


def test_a_weight_that_the_kernel_cannot_take_stays_packed_with_one_warning(llm_on, caplog):
    llm = llm_on(emulated("gpu-paddle"), Model("fp8", CHECKPOINTS / "ct-fp8"), max_model_len=32)
    assert error_of(llm, "ct-fp8") < 5e-5
    assert caplog.text.count("weight_only_linear cannot take weights such as layers.0.qkv") == 1


def product_error(ops, source, rows):
    """How far a product lies from the definition's, as a share of the largest value."""
    x = noise(rows, source.shape[1])
    weight = ops.load_quantized(source)
    [actual] = ops.download([ops.quantized_linear(paddle.to_tensor(x).astype(ops.dtype), weight)])()
    expected = x @ source.dequantized().read().T + (0 if source.bias is None else source.bias)
    return weight, np.abs(actual - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    ("backend", "codes", "size", "inputs"),
    [
        ("gpu-paddle", "int4", 128, 300),
        ("gpu-paddle", "int8", 96, 96),
        ("metax", "int4", 64, 192),
        ("xpu", "int8", 160, 150),
    ],
)
def test_the_kernel_takes_zero_points_scattered_groups_and_any_sides(backend, codes, size, inputs):
    ops = emulated(backend)
    format = QuantizedFormat(codes=codes, group_size=size, has_zeros=True)
    for scattered in {False, inputs > size}:
        source = random_quantized("linear", (75, inputs), format, scattered=scattered, biased=True)
        weight, error = product_error(ops, source, 5)
        assert isinstance(weight, KernelWeight) and error < 1e-5


@pytest.mark.parametrize("rows", [2, 70], ids=["scaling the results", "scaling the weights"])
@pytest.mark.parametrize("codes", ["int4", "int8", "fp8"])
def test_a_packed_product_in_slices(monkeypatch, codes, rows):
    monkeypatch.setattr(quantized, "WIDENED_ON_HOST", 5000)
    format = QuantizedFormat(codes=codes, group_size=32, has_zeros=codes != "fp8")
    source = random_quantized("linear", (76, 200), format, scattered=True, biased=True)
    for ops in (PaddleOps("cpu", "float32"), emulated("xpu")):
        assert product_error(ops, source, rows)[1] < 1e-5


def test_the_portable_class_keeps_the_documented_bytes():
    source = random_quantized("linear", (8, 64), QuantizedFormat(codes="int8", group_size=32))
    codes = PaddleOps("cpu", "float32").load_quantized(source).codes.numpy()
    np.testing.assert_array_equal(codes, pack(source, np.asarray).codes.view(np.int32))


def test_a_device_without_negative_indices_reads_codes_by_bytes(monkeypatch):
    select = paddle.index_select
    monkeypatch.setattr(paddle, "index_select", lambda x, at, axis=0: select(x, at.abs(), axis))
    source = random_quantized("linear", (8, 64), QuantizedFormat(codes="int4", group_size=32))
    weight, error = product_error(emulated("xpu"), source, 3)
    assert weight.codes.dtype == paddle.int8 and error < 1e-5


def test_a_device_that_reads_no_codes_still_runs_float_models(monkeypatch, llm_on, model):
    monkeypatch.setattr(CodeReader, "words", lambda _, packed: np.zeros_like(packed, np.int8))
    assert work.error_of(llm_on(emulated("xpu"), model), model) < 2e-4
    with pytest.raises(UnsupportedError, match=r"cannot read int4 codes: .* other values"):
        llm_on(emulated("xpu"), model, quantization="wint4")


@pytest.mark.parametrize("factor", [127, 1])
@pytest.mark.parametrize("signed", [True, False])
def test_xpus_convention_for_scales_is_found_by_trial(monkeypatch, factor, signed):
    def library(call):
        scales = call.scale.numpy() if signed else abs(call.scale.numpy())
        return paddle.to_tensor(
            call.x.numpy() @ call.weight.numpy().T * (scales / factor), "float32"
        )

    monkeypatch.setattr(stand_ins, "on_xpu", library)
    source = random_quantized("linear", (64, 64), QuantizedFormat(codes="int8", group_size=64))
    weight, error = product_error(ops := emulated("xpu"), source, 2)
    assert error < 1e-5 and (weight.signs is None) == signed
    assert "quantized_linear" not in ops.replaced


def test_metax_gives_its_modes_up_one_by_one(monkeypatch, llm_on, models):
    def only_rows(call, kernel=stand_ins.on_metax):
        return kernel(call) * (1 if call.group_size == -1 else 2)

    monkeypatch.setattr(stand_ins, "on_metax", only_rows)
    ops, plain = emulated("metax"), models[MOE_RECIPES["qwen3-moe"]]
    assert ops.quantization_group_sizes["int8"] == 0
    assert ops.replaced["quantized_linear"].count("for int8 in groups of") == 2
    assert "int4" not in ops.replaced["quantized_linear"]
    model = rounded_model(plain, "wint8", {"int8": 0})
    assert work.error_of(llm_on(ops, model, quantization="wint8"), model) < 2e-4
    [usage] = [one for one in kernels_of(ops).usage_so_far() if one.name.endswith("int8")]
    assert usage.calls > 0 == usage.fallbacks


def test_a_card_that_cutlass_refuses_keeps_its_weights_packed(monkeypatch, llm_on, models):
    def refuse(call):
        raise RuntimeError("Arch unsupported for CUTLASS mixed type GEMM")

    monkeypatch.setattr(stand_ins, "on_nvidia", refuse)
    ops = emulated("gpu-paddle")
    model = rounded_model(models[MOE_RECIPES["qwen3-moe"]], "wint4", ops.quantization_group_sizes)
    assert work.error_of(llm_on(ops, model, quantization="wint4"), model) < 2e-4
    assert ops.replaced["quantized_linear"].count("Arch unsupported") == 6


@pytest.mark.parametrize(("codes", "eager"), [("int8", False), ("int8", True), ("fp8", False)])
def test_the_graphs_own_workspace_for_cutlass_is_budgeted(monkeypatch, codes, eager):
    Chip(monkeypatch)
    kernel = dataclasses.replace(CudaPaddleOps.weight_only, dtypes=(HALF,))
    monkeypatch.setattr(CudaPaddleOps, "weight_only", kernel)
    ops = make_ops("gpu-paddle", RunnerOptions(dtype=HALF, enforce_eager=eager))
    source = random_quantized("linear", (64, 64), QuantizedFormat(codes=codes, group_size=64))
    weight, x = ops.load_quantized(source), paddle.ones([2, 64], ops.dtype)
    ops.quantized_linear(x, weight)  # The self-tests run.
    ops._device.is_host = False
    ops._device.peak_memory = lambda run: len(run())
    workspace = 100 << 20 if codes == "int8" and not eager else 0
    without = ops.peak_memory(lambda: x)
    assert ops.peak_memory(lambda: ops.quantized_linear(x, weight)) == without + workspace


@pytest.mark.parametrize("on_its_stream", [True, False])
def test_metax_keeps_graphs_for_int4_only_if_a_trial_captures_it(
    monkeypatch, llm_on, models, caplog, on_its_stream
):
    chip = Chip(monkeypatch, ignores_scale=True)
    chip.int4_misses_the_stream = not on_its_stream
    kernel = dataclasses.replace(MetaxOps.weight_only, dtypes=(HALF,))
    monkeypatch.setattr(MetaxOps, "weight_only", kernel)
    for mode in ("wint4", "wint8"):
        ops = make_ops("metax", RunnerOptions(dtype=HALF))
        model = rounded_model(models[RECIPES["llama"]], mode, ops.quantization_group_sizes)
        llm = llm_on(ops, model, quantization=mode)
        assert work.error_of(llm, model) < 2e-4
        assert bool(llm.engine.runner.graph_replays) == (on_its_stream or mode == "wint8")
    assert caplog.text.count("cannot be captured") == (not on_its_stream)


@pytest.mark.parametrize(
    ("backend", "name"),
    [("xpu", "gptq-asym-desc-act"), ("xpu", "ct-int4-moe"), ("metax", "ct-fp8")],
)
def test_convert_gives_the_kernel_every_product_and_says_what_that_costs(
    llm_on, caplog, backend, name
):
    ops, model = emulated(backend), Model(name, CHECKPOINTS / name)
    llm = llm_on(ops, model, max_model_len=32, quantization="convert")
    assert 1e-4 < error_of(llm, name) < 0.1  # Rounded again, but only to 8 bits.
    [usage] = [one for one in kernels_of(ops).usage_so_far() if one.name.endswith("int8")]
    assert usage.calls > 0 == usage.fallbacks and "stay packed" not in caplog.text
    [change] = re.findall(r"to int8. They take .* MiB in place of .* by (.*)% ", caplog.text)
    assert 0.1 < float(change) < 1


def test_convert_keeps_what_the_kernel_takes_and_refuses_float_weights(llm_on, model, caplog):
    awq = Model("awq", CHECKPOINTS / "awq")
    llm = llm_on(PaddleOps("cpu", "float32"), awq, max_model_len=32, quantization="convert")
    assert error_of(llm, "awq") < 5e-5 and "changes no weight" in caplog.text
    format = QuantizedFormat(codes="int4", group_size=128, has_zeros=True)
    assert emulated("metax").nearest_format(random_quantized("linear", (64, 256), format)) is None
    with pytest.raises(ConfigError, match="is for a quantized checkpoint"):
        llm_on(emulated("xpu"), model, quantization="convert")
