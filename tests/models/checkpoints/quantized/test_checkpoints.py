"""Checkpoints that each format's own package wrote: see write_checkpoints.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from fd_backends import ConfigError, ModelError, SamplingParams
from fd_backends.plugins import discover
from tests.levels import CI
from tests.surface.test_surface import OPS_PLUGIN

CHECKPOINTS = Path(__file__).with_name("checkpoints")
NAMES = sorted(path.name for path in CHECKPOINTS.iterdir())
DOWN = "model.layers.0.mlp.down_proj"


def error_of(llm, name):
    """How far the logprobs of all tokens lie from transformers' on the dequantized weights."""
    expected = np.load(CHECKPOINTS / name / "expected.npz")
    params = SamplingParams(max_tokens=0, prompt_logprobs=-1)
    [result] = llm.generate([expected["tokens"].tolist()], params)
    actual = [[entry[id_].logprob for id_ in range(64)] for entry in result.prompt_logprobs[1:]]
    return np.abs(actual - expected["logprobs"][:-1]).max()


@pytest.fixture
def changed(tmp_path):
    """A copy of a checkpoint, with changes to its quantization_config and to its tensors."""

    def change(name, edit=lambda tensors: None, **options):
        folder = Path(shutil.copytree(CHECKPOINTS / name, tmp_path / name))
        config = json.loads((folder / "config.json").read_text())
        block = config["quantization_config"]
        for key, value in options.items():
            if key == "weights":
                block["config_groups"]["group_0"]["weights"] |= value
            else:
                block[key] = value
        (folder / "config.json").write_text(json.dumps(config))
        edit(tensors := load_file(folder / "model.safetensors"))
        save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
        return folder

    return change


@pytest.mark.parametrize("backend", ["cpu", "numpy", "torch-cpu"])
@pytest.mark.parametrize("name", NAMES)
def test_it_matches_transformers_on_the_weights_that_its_package_dequantized(
    make_llm, name, backend
):
    floats = "wint8" if name == "ct-w8a8" else None  # `cpu` would round its activations.
    assert error_of(make_llm(CHECKPOINTS / name, backend=backend, quantization=floats), name) < 5e-5


@CI
def test_ranks_cut_every_format_without_changing_a_weight(make_llm):
    """A rank has 32 of `o_proj`'s inputs, or 16 of an expert's, which is less than most groups."""
    engines = [
        make_llm(CHECKPOINTS / n, backend="torch-cpu", tensor_parallel_size=2) for n in NAMES
    ]
    errors = {name: error_of(llm, name) for name, llm in zip(NAMES, engines, strict=True)}
    assert max(errors.values()) < 5e-5, errors


@pytest.mark.parametrize(
    ("name", "bits"), [("gptq-sym", 4.5), ("awq", 4.75), ("ct-int4", 4.5), ("ct-fp8-block", 8.5)]
)
def test_weights_stay_at_their_width(make_llm, name, bits):
    runner = make_llm(CHECKPOINTS / name, backend="numpy").engine.runner
    weight = runner._weights.handles["layers.0.down"]
    held = sum(part.nbytes for part in weight if isinstance(part, np.ndarray))
    assert 8 * held / (64 * 128) == bits


def test_a_released_plugin_runs_them_dequantized_and_warns_once(install, make_llm, caplog):
    install("v1_ops", OPS_PLUGIN.read_text())
    for name in ("gptq-asym-desc-act", "fp8-block"):
        caplog.clear()
        assert (
            error_of(make_llm(CHECKPOINTS / name, backend="v1-ops", plugins=discover()), name)
            < 5e-5
        )
        assert caplog.text.count("StrictOps has no ops for quantized weights") == 1


@pytest.mark.parametrize(("name", "count"), [("ct-w8a8", 1), ("fp8-block", 1), ("ct-int4", 0)])
def test_activations_that_stay_in_float_are_logged_once(make_llm, caplog, name, count):
    llm = make_llm(CHECKPOINTS / name, backend="numpy")
    llm.update_weights(CHECKPOINTS / name)
    assert caplog.text.count("also asks for rounded activations") == count


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method='bitsandbytes'; supported: 'gptq'"),
        ("awq", {"quant_method": ["awq"]}, "quant_method=.'awq'.; supported"),
        ("awq", {"version": "gemv"}, "version='gemv'"),
        ("awq", {"group_size": 64}, r"qzeros has the shape \[\d+, \d+\], but quantization_config"),
        ("gptq-sym", {"bits": 5}, "bits=5"),
        ("gptq-sym", {"group_size": 0}, "group_size=0"),
        ("gptq-sym", {"format": "marlin", "checkpoint_format": None}, "checkpoint_format='marlin'"),
        ("gptq-sym", {"format": "gptq_v2"}, "checkpoint_format and format different values"),
        ("gptq-sym", {"format": None, "checkpoint_format": "gptq_v2"}, "'gptq_v2' may be wrong"),
        ("gptq-sym", {"rotation": "hadamard"}, "rotation='hadamard', which is not supported"),
        ("gptq-sym", {"dynamic": {"+:.*": {"adapter": {"rank": 8}}}}, "dynamic="),
        ("ct-int4", {"format": "nvfp4-pack-quantized"}, "format='nvfp4-pack-quantized'"),
        ("ct-int4", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme="),
        ("ct-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config="),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config="),
        ("ct-int4", {"weights": {"num_bits": 6}}, "group_0.weights has num_bits=6"),
        ("ct-int4", {"weights": {"strategy": "tensor_group"}}, "strategy='tensor_group'"),
        ("ct-int4", {"weights": {"symmetric": False}}, "lacks .*weight_zero_point"),
        ("ct-int4-asym-actorder", {"weights": {"symmetric": True}}, "its scheme is symmetric"),
        ("fp8-block", {"weight_block_size": None}, "weight_block_size=None"),
        ("fp8-block", {"fmt": "e5m2"}, "fmt='e5m2'"),
        ("ct-fp8-block", {"quant_method": "fp8", "weight_block_size": [32, 32]}, "config_groups="),
    ],
)
def test_any_other_format_or_option_is_refused_by_name(make_llm, changed, name, options, words):
    with pytest.raises(ModelError, match=words):
        make_llm(changed(name, **options))


@pytest.mark.parametrize(
    ("name", "edit", "words"),
    [
        ("gptq-sym", lambda t: t.pop(f"{DOWN}.scales"), f"lacks {DOWN}.scales"),
        ("gptq-sym", lambda t: t[f"{DOWN}.g_idx"].fill_(4), "names a group outside 0 to 3"),
        ("gptq-sym", lambda t: t[f"{DOWN}.scales"].fill_(np.inf), "layers.0.down holds NaN or inf"),
        (
            "gptq-sym",
            lambda t: t.update({f"{DOWN}.bias": torch.ones(64)}),
            f"no place .* {DOWN}.bias",
        ),
        ("gptq-asym-desc-act", lambda t: t.pop(f"{DOWN}.g_idx"), f"lacks {DOWN}.g_idx"),
        ("ct-fp8", lambda t: t[f"{DOWN}.weight"].view(torch.uint8).fill_(255), "weight holds NaN"),
        ("awq", lambda t: t.update({f"{DOWN}.weight": torch.ones(64, 128)}), "and a plain one"),
    ],
)
def test_a_damaged_checkpoint_is_refused(make_llm, changed, name, edit, words):
    with pytest.raises(ModelError, match=words):
        make_llm(changed(name, edit))


def test_autogptqs_zero_biases_and_separate_config_file_are_read(make_llm, changed):
    folder = changed("gptq-sym", lambda t: t.update({f"{DOWN}.bias": torch.zeros(64)}))
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    apart = '\r\n{"bits": 4,\r\n"group_size": 32, "sym": true, "model_file_base_name": "model"}\r\n'
    (folder / "quantize_config.json").write_text(apart, encoding="utf-8-sig")
    assert error_of(make_llm(folder), "gptq-sym") < 5e-5


def test_gptq_without_the_option_sym_reads_its_zero_points(make_llm, changed):
    assert error_of(make_llm(changed("gptq-v2-asym", sym=None)), "gptq-v2-asym") < 5e-5


def test_an_order_that_was_never_set_is_the_usual_one(make_llm, changed):
    unset = {f"{DOWN}.weight_g_idx": torch.full([128], -1, dtype=torch.int32)}
    assert error_of(make_llm(changed("ct-int4", lambda t: t.update(unset))), "ct-int4") < 5e-5


def test_modules_with_sizes_of_their_own_are_read_by_their_tensors(make_llm, changed):
    folder = changed(
        "gptq-8bit", bits=4, group_size=32, dynamic={"+:.*": {"bits": 8, "group_size": -1}}
    )
    assert error_of(make_llm(folder), "gptq-8bit") < 5e-5


def test_fused_modules_that_differ_are_dequantized_with_a_warning(make_llm, changed, caplog):
    def renumber(tensors):
        """The same weight, with its two groups' numbers swapped."""
        module = "model.layers.0.self_attn.k_proj"
        tensors[f"{module}.g_idx"] = 1 - tensors[f"{module}.g_idx"]
        for part in ("scales", "qzeros"):
            tensors[f"{module}.{part}"] = tensors[f"{module}.{part}"].flip(0)

    assert error_of(make_llm(changed("gptq-v2-asym", renumber)), "gptq-v2-asym") < 5e-5
    assert "1 weights, such as layers.0.qkv, are dequantized" in caplog.text


def test_an_update_must_be_in_the_same_format(make_llm):
    llm = make_llm(CHECKPOINTS / "gptq-sym")
    llm.update_weights(CHECKPOINTS / "gptq-v2-asym")
    with pytest.raises(ModelError, match="quant_method='awq', and the loaded model 'gptq'"):
        llm.update_weights(CHECKPOINTS / "awq")
    with pytest.raises(ModelError, match="none of these weights is stored in that format"):
        llm.update_weights({f"{DOWN}.weight": np.ones((64, 128), np.float32)})
    assert error_of(llm, "gptq-v2-asym") < 5e-5


def test_a_quantized_checkpoint_is_not_rounded_again(make_llm):
    with pytest.raises(ConfigError, match=r"quantized already \(awq, .*\); leave the option out"):
        make_llm(CHECKPOINTS / "awq", quantization="wint8")


@pytest.mark.parametrize("name", ["gptq-8bit", "awq", "ct-int4-moe", "fp8-block"])
def test_dummy_weights_take_the_memory_of_real_ones(make_llm, name):
    real, dummy = (
        make_llm(CHECKPOINTS / name, load_format=how) for how in ("safetensors", "dummy")
    )
    assert dummy.engine.runner.weight_bytes == pytest.approx(
        real.engine.runner.weight_bytes, rel=0.01
    )
    assert 0.1 < error_of(dummy, name) < 20
