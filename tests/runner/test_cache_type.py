"""The option `kv_cache_dtype`: what `auto` chooses, who refuses it, and overflow."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import ALL_RECIPES
from fd_backends import ConfigError, FDBackendsError, SamplingParams, UnsupportedError
from fd_backends.contract import CacheShape, ModelSpec, RunnerOptions
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner
from fd_backends_cpu.ops import CpuOps


def load(ops, model, **options):
    runner = OpsRunner(ops, RunnerOptions(dtype="float32"))
    return runner.load_model(ModelSpec(folder=model.folder, config=model.config, **options))


@pytest.mark.parametrize(
    ("family", "quantization", "expected"),
    [
        ("llama", None, "float32"),
        ("llama", "wint4", "float32"),
        ("llama", "w8a8", "float16"),
        ("llama", "w4a8", "int8"),
        ("qwen2", "w4a8", "float16"),
        ("qwen3", "w4a8", "float16"),
        ("deepseek-v2", "w4a8", "float16"),
        ("gemma3", "w4a8", "bfloat16"),
    ],
)
def test_auto_narrows_only_with_rounded_activations(
    make_llm, models, family, quantization, expected
):
    llm = make_llm(models[ALL_RECIPES[family]].folder, backend="cpu", quantization=quantization)
    assert llm.engine.options.kv_cache_dtype == expected


def test_float32_keeps_the_exact_cache_with_rounded_activations(make_llm):
    llm = make_llm(backend="cpu", quantization="w4a8", kv_cache_dtype="float32")
    assert llm.engine.options.kv_cache_dtype == "float32"


def test_auto_never_passes_over_a_backends_own_attention(models):
    class Released(NumpyOps):
        def attention(self, *args):
            return super().attention(*args)

    ops = Released()
    info = load(ops, models[ALL_RECIPES["llama"]], quantization="w4a8", kv_cache_dtype="auto")
    assert info.kv_cache_dtype is None and not ops.replaced


def test_other_ops_refuse_it_by_name(make_llm):
    with pytest.raises(FDBackendsError, match="kv_cache_dtype='int8': TorchOps does not honour"):
        make_llm(backend="torch-cpu", kv_cache_dtype="int8")
    with pytest.raises(UnsupportedError, match="kv_cache_dtype='float32' is wider"):
        make_llm(backend="torch-cpu", dtype="bfloat16", kv_cache_dtype="float32")


def test_a_plain_runner_refuses_it_by_name(make_llm, monkeypatch):
    monkeypatch.setattr(OpsRunner, "narrows_cache", False)
    with pytest.raises(UnsupportedError, match=r"kv_cache_dtype='int8': .* a runner of its own"):
        make_llm(kv_cache_dtype="int8")


def test_float16_is_refused_for_a_family_that_overflows_it(make_llm, models):
    with pytest.raises(ConfigError, match="overflow kv_cache_dtype='float16'"):
        make_llm(models[ALL_RECIPES["gemma3"]].folder, kv_cache_dtype="float16")


def test_a_key_beyond_float16_fails_the_request(make_llm, models, tmp_path):
    folder = shutil.copytree(models[ALL_RECIPES["llama"]].folder, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    name = "model.layers.0.self_attn.k_proj.weight"
    weights[name] = weights[name].astype(np.float32) * 1e7
    save_file(weights, folder / "model.safetensors")

    def reply(dtype):
        llm = make_llm(folder, backend="cpu", kv_cache_dtype=dtype)
        return llm.generate([[5, 6, 7]], SamplingParams(max_tokens=1))[0].outputs[0]

    assert reply("bfloat16").error is None
    assert "kv_cache_dtype" in str(reply("float16").error)


@pytest.mark.parametrize(
    "make_ops", [NumpyOps, lambda: CpuOps("baseline", 1)], ids=["numpy", "cpu"]
)
def test_gemma4s_published_heads_can_share_an_int8_cache(make_ops):
    ops = make_ops()
    windowed, full = (
        CacheShape(block_size=16, num_kv_heads=heads, head_dim=dim, kv_cache_dtype="int8")
        for heads, dim in ((16, 256), (4, 512))
    )
    assert ops.cache_block_bytes(windowed) == 2 * ops.cache_block_bytes(full)
