"""Rounding while loading: its error, its bytes, and the native kernels' bits."""

import _fd_backends_cpu as native
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from conformance_tests.kit.models.quantized import quantized_checkpoint, rounded_model
from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.ops.test_quantized import FORMATS
from fd_backends import ConfigError, ModelError, UnsupportedError
from fd_backends.contract import QuantizedFormat, QuantizedRows, QuantizedSource
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.models.checkpoints.quantized.columns import plan_columns
from fd_backends.ops import NumpyOps
from fd_backends_cpu.ops import CpuOps
from tests.levels import FULL_SUITES
from tests.models.checkpoints.test_checkpoints import scores
from tests.ops.paddle.work import error_of


@pytest.mark.parametrize("mode", ["wint4", "wint8"])
def test_rounding_is_as_close_as_plain_rounding_with_exact_scales(mode):
    values, format = np.random.default_rng(0).standard_t(6, (200, 640)), FORMATS[mode]
    groups = values.reshape(-1, 32)
    peaks = np.take_along_axis(groups, abs(groups).argmax(1)[:, None], 1)
    steps = -peaks / format.zero
    plain = np.clip(np.rint(groups / steps), -format.zero, format.zero - 1) * steps
    rows = NumpyOps().round_weights(values.astype(np.float32), format)
    errors = rows.dequantize(format).reshape(groups.shape) - groups
    assert np.square(errors).mean() < 1.01 * np.square(plain - groups).mean()
    assert (abs(errors) < 1.3 * abs(steps)).all()


def test_short_scales_keep_their_promise_beside_an_outlier():
    values = np.geomspace(1e-9, 3, 40 * 32, dtype=np.float32)[None] * [[1], [0]]
    bits = NumpyOps().round_weights(values, FORMATS["wint4"]).scales.view(np.uint16)
    assert not (bits & 7).any()
    assert np.ptp(bits >> 7 & 255, axis=1).tolist() == [7, 0]


@given(st.lists(st.lists(st.integers(0, 3), min_size=70, max_size=70), min_size=1, max_size=3))
def test_arranging_columns_changes_no_weight(matrices):
    random, format = np.random.default_rng(0), QuantizedFormat(codes="int8", group_size=32)
    codes, scales = random.integers(256, size=(2, 70), dtype=np.uint8), random.random((2, 4), "f")
    plans = plan_columns([np.array(groups, np.int32) for groups in matrices])
    assert len({(plan.group_size, len(plan.groups)) for plan in plans}) == 1
    for groups, plan in zip(matrices, plans, strict=True):
        arranged = plan.arrange(QuantizedRows(codes, scales)).dequantize(format)
        assert (arranged[:, plan.places] == (codes - np.float32(128)) * scales[:, groups]).all()


def product(ops, x, weight):
    return ops.download([ops.quantized_linear(*ops.upload([x]), weight)])()[0]


@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize("name", FORMATS)
def test_a_row_has_the_same_bits_in_every_tile_and_thread_count(variant, name):
    source = random_quantized("linear", (301, 1100), FORMATS[name], biased=True)
    x, results = np.random.default_rng(0).standard_normal((170, 1100), np.float32), []
    for threads in (1, 2, 7):
        ops = CpuOps(variant, threads)
        weight = ops.load_quantized(source)
        results += [product(ops, x[-rows:], weight)[-1] for rows in (*range(1, 27), 170)]
    assert len({result.tobytes() for result in results}) == 1
    expected = NumpyOps().quantized_linear(x[-1:], NumpyOps().load_quantized(source))[0]
    np.testing.assert_allclose(results[0], expected, atol=2e-5)


@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize("name", ["w4a8", "w8a8", "wint8"])
def test_extreme_codes_and_scales_overflow_no_sum(variant, name):
    format, ops = FORMATS[name], CpuOps(variant, 1)
    codes = np.repeat(np.array([[0], [2 * format.zero - 1]], np.uint8), 96, axis=1)
    scales = np.array([[1, 1, 1] if format.short_scales else [2**20, 0, 2**-20]] * 2, "bfloat16")
    rows = QuantizedRows(codes, scales)
    source = QuantizedSource(
        name="", role="linear", shape=(2, 96), format=format, num_groups=3, chunks=[rows].__iter__
    )
    x = np.repeat(np.array([[127], [-127]], np.float32), 96, axis=1)
    actual = product(ops, x, ops.load_quantized(source))
    np.testing.assert_allclose(actual, x @ rows.dequantize(format).T, rtol=1e-6)


def test_no_mode_takes_more_bytes_than_its_counterpart_in_llama_cpp(make_llm, edited):
    """The proportions are SmolLM2-1.7B's, and Q4_0 and Q4_K_M keep the head in 6.5625 bits, and
    Q4_K_M also half of the layers' values and `down`."""
    sizes = {"hidden_size": 64, "intermediate_size": 256, "vocab_size": 1536}
    config = sizes | {
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
    }
    folder, layers, head = edited(config=config), 24 * 64 * (4 * 64 + 3 * 256), 1536 * 64
    four, mixed, eight = (
        make_llm(folder, quantization=mode, load_format="dummy").engine.runner.weight_bytes
        - 4 * 49 * 64  # The norms.
        for mode in ("wint4", "w4a8", "w8a8")
    )
    assert four < mixed < (4.5 * layers + 6.5625 * head + 2.0625 * 12 * 64 * (64 + 256)) / 8
    assert 4.25 * (layers + head) < 8 * four < 4.5 * layers + 6.5625 * head
    assert 8 * eight == 8.5 * (layers + head)


VALUES = {f"layers.{index}.qkv+1" for index in range(12)}
ENDS = {"layers.0.output", "layers.0.down", "layers.11.gate_up", "layers.11.down"}
EARLY = {"layers.0.qkv", "layers.1.qkv"}


@pytest.mark.parametrize(
    ("recipe", "mode", "joins", "spared"),
    [
        ("llama", "wint4", True, EARLY),
        ("llama", "w4a8", True, VALUES | ENDS),
        ("llama", "w4a8", False, EARLY),
        ("phi3", "w4a8", True, EARLY | ENDS),
    ],
)
def test_sensitive_weights_keep_8_bits(make_llm, models, monkeypatch, recipe, mode, joins, spared):
    model = models[RECIPES[recipe].but("12-layers", num_hidden_layers=12)]
    expected = rounded_model(model, mode, NumpyOps.quantization_group_sizes, joins=joins)
    if not joins:
        monkeypatch.delattr(NumpyOps, "concat_columns")
    # With float activations and keys, the weights alone decide the result.
    monkeypatch.setattr("fd_backends.ops.numpy.quantized.round_activations", lambda x: x)
    llm = make_llm(model.folder, backend="numpy", quantization=mode, kv_cache_dtype="float32")
    handles = llm.engine.runner._weights.handles
    wide = {
        name for name, one in handles.items() if hasattr(one, "format") and one.format.bits == 8
    }
    assert wide == spared | {"head"} and error_of(llm, expected) < 2e-4


def test_a_weight_that_is_not_finite_is_refused(make_llm, models):
    with pytest.raises(ModelError, match="the weight embedding holds NaN or infinity"):
        make_llm(models[RECIPES["llama"].with_poison()].folder, quantization="wint8")


def test_an_unknown_mode_and_one_that_the_backend_lacks_are_refused(make_llm):
    with pytest.raises(ConfigError, match=r"quantization.*wint8.*'int3'"):
        make_llm(quantization="int3")
    with pytest.raises(UnsupportedError, match="does not declare int8_activations; 'wint8' keeps"):
        make_llm(backend="torch-cpu", quantization="w8a8")


@FULL_SUITES
def test_a_sharded_model_has_the_same_rounded_weights_after_an_update_too(make_llm, models):
    other = models[RECIPES["llama"].retrained()]
    sharded = make_llm(backend="torch-cpu", quantization="wint4", tensor_parallel_size=2)
    sharded.update_weights(load_file(other.folder / "model.safetensors"))
    expected = scores(make_llm(other.folder, quantization="wint4"))
    assert scores(sharded) == pytest.approx(expected, abs=5e-5)


def test_the_flag_reaches_the_engine(cli, model):
    outputs = [
        cli("score", "some text to score", "--model", model.folder, "--backend=cpu", *flags)[:2]
        for flags in ([], ["--quantization", "wint4"], ["--quantization=wint4"])
    ]
    assert outputs[0] != outputs[1] == outputs[2] and outputs[1][0] == 0


def test_checkpoint_that_declares_8_bit_activations_gets_them_on_cpu(model, make_llm, caplog):
    folder = quantized_checkpoint(model, "int8").folder
    group = {"input_activations": {"num_bits": 8, "dynamic": True}}
    declaring = {"quantization_config": {"config_groups": {"all": group}}}
    rounded = np.array(scores(make_llm(folder, hf_overrides=declaring)))
    assert "asks for rounded activations" not in caplog.text
    assert 1e-3 < abs(rounded - scores(make_llm(folder))).mean() < 0.1
    asked, floats = (
        scores(make_llm(folder, hf_overrides=declaring, quantization=mode))
        for mode in ("w8a8", "wint8")
    )
    assert asked == scores(make_llm(folder, quantization="w8a8"))
    assert floats == scores(make_llm(folder))


def test_gptq_with_zero_points_takes_w4a8_and_no_other_mode(model, make_llm):
    folder = quantized_checkpoint(model, "gptq").folder
    native, defined = (
        np.array(
            scores(make_llm(folder, backend=name, quantization="w4a8", kv_cache_dtype="float32"))
        )
        for name in ("cpu", "numpy")
    )
    assert abs(native - defined).mean() < 0.02 < abs(native - scores(make_llm(folder))).mean()
    with pytest.raises(ConfigError, match=r"quantized already \(gptq, .* or use w4a8"):
        make_llm(folder, quantization="w8a8")
