"""Qwen3.5 and Qwen3-Next: published layouts and configs. The suite has their logits."""

import json
import shutil

import numpy as np
import peft
import pytest
import transformers
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.recipes import RECURRENT_RECIPES
from conformance_tests.kit.references.replies import reference_logprobs
from fd_backends import ConfigError, LoraAdapter, ModelError
from fd_backends.models.checkpoints.config import check_divisible, read_config
from fd_backends.models.families import fd_backends_get_models
from fd_backends.runner.states import slot_bytes
from tests.engine.lora.test_lora import IDS, scores, trained, unmerged

DENSE = RECURRENT_RECIPES["qwen3.5"].config


def decoder_of(config):
    return read_config(config, fd_backends_get_models()).decoder


def test_a_checkpoint_in_the_published_layout_loads(make_llm, models, tmp_path):
    """It has a wrapper, fused experts, a vision tower, an MTP layer, and some float32 tensors."""
    model = models[RECURRENT_RECIPES["qwen3.5-moe"]]
    state = transformers.AutoModelForCausalLM.from_pretrained(model.folder).state_dict()
    tensors = {
        name.replace("model.", "model.language_model.", 1): one.float().numpy()
        for name, one in state.items()
        if name != "lm_head.weight"
    }
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    wide = ("A_log", "linear_attn.norm.weight")
    tensors = {n: one if n.endswith(wide) else one.astype("bfloat16") for n, one in tensors.items()}
    unused = (
        "model.visual.blocks.0.attn.qkv.weight",
        "mtp.fc.weight",
        "mtp.layers.0.mlp.gate.weight",
    )
    tensors |= {name: np.ones((2, 2), np.float32) for name in unused}
    shutil.copytree(model.folder, tmp_path, dirs_exist_ok=True)
    save_file(tensors, tmp_path / "model.safetensors")
    absent = "architectures", "intermediate_size"
    text = {key: value for key, value in model.config.items() if key not in absent} | {
        "attn_output_gate": True, "full_attention_interval": 4, "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [], "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False,
        "output_gate_type": "swish",
    }  # fmt: skip
    wrapper = {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"], "model_type": "qwen3_5_moe",
        "text_config": text, "vision_config": {"depth": 1}, "tie_word_embeddings": True,
    }  # fmt: skip
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    assert scores(make_llm(tmp_path)) == pytest.approx(reference_logprobs(model, IDS), abs=2e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_an_adapter_on_every_projection_is_merged(make_llm, models, tmp_path, name):
    (adapted := trained(model := models[RECURRENT_RECIPES[name]])).save_pretrained(tmp_path)
    assert any("in_proj_b" in key for key in load_file(tmp_path / "adapter_model.safetensors"))
    llm = make_llm(model.folder, lora_adapter=tmp_path)
    assert scores(llm) == unmerged(adapted)
    other = trained(model, seed=1)
    tensors = peft.get_peft_model_state_dict(other)
    llm.update_weights(LoraAdapter(tensors, other.peft_config["default"]))
    assert scores(llm) == unmerged(other)


def test_a_slot_of_the_27b_model_takes_its_matrices_and_three_inputs():
    config = DENSE | {
        "num_hidden_layers": 64, "layer_types": None, "linear_num_key_heads": 16,
        "linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    }  # fmt: skip
    whole = (144 << 20) + 48 * 3 * 10_240 * 4
    assert [slot_bytes(decoder_of(config).state_specs(n)) for n in (1, 2)] == [whole, whole // 2]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"attn_output_gate": False}, "attn_output_gate=false"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type='sigmoid'"),
        ({"linear_num_value_heads": 3}, "linear_num_value_heads=3 is no multiple"),
        ({"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim=1, which must be 2 or more"),
        ({"linear_key_head_dim": 0}, "linear_key_head_dim=0"),
        ({"layer_types": ["sliding_attention"] * 3}, "layer_types holds 'sliding_attention'"),
        ({"layer_types": ["linear_attention"] * 3}, "one layer must declare a cache"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
    ],
    ids=str,
)
def test_a_config_that_would_not_be_honoured_is_refused(changes, words):
    with pytest.raises(ModelError, match=words):
        decoder_of(DENSE | changes)


def test_ranks_must_divide_the_key_heads():
    with pytest.raises(ConfigError, match="does not divide linear_num_key_heads=2"):
        check_divisible(decoder_of(DENSE), 4)
