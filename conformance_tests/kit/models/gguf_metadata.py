"""The metadata that llama.cpp's converter writes for each family's config."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

ARCHITECTURES: Final = {
    "llama": "llama", "mistral": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3",
    "qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe", "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe", "ernie4_5": "ernie4_5",
    "ernie4_5_moe": "ernie4_5-moe", "glm": "chatglm", "glm4": "glm4", "glm4_moe": "glm4moe",
    "granite": "granite", "granitemoe": "granitemoe", "phi3": "phi3", "olmo2": "olmo2",
    "olmo3": "olmo2", "gemma3_text": "gemma3", "gemma4_text": "gemma4", "gpt_oss": "gpt-oss",
    "deepseek_v2": "deepseek2", "deepseek_v3": "deepseek2",
}  # fmt: skip
"""By `model_type`."""
_OPTIONS: Final = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.value_length": "v_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_local_experts num_experts n_routed_experts moe_num_experts",
    "expert_used_count": "num_experts_per_tok moe_k top_k_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}


def metadata_of(config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
    """Return the keys, without the architecture's prefix, and any tensor of RoPE's factors."""
    keys = {
        key: value
        for key, options in _OPTIONS.items()
        for option in options.split()
        if (value := config.get(option))
    }
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    if "linear_value_head_dim" in config:
        keys["ssm.inner_size"] = config["linear_value_head_dim"] * config["linear_num_value_heads"]
    if "n_routed_experts" in config:
        keys["expert_weights_norm"] = config["model_type"] != "deepseek_v2"
    if "kv_lora_rank" in config:
        dim = config["qk_rope_head_dim"]
        keys["attention.key_length_mla"] = config["qk_nope_head_dim"] + dim
    if "sliding_attention" in (config.get("layer_types") or ()):
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        keys["attention.sliding_window_pattern"] = slides
    if "global_head_dim" in config:
        keys["attention.key_length_swa"] = dim
        keys["attention.key_length"] = dim = config["global_head_dim"]
        own, full = config["num_key_value_heads"], config.get("num_global_key_value_heads")
        keys["attention.head_count_kv"] = [own if one else full or own for one in slides]
        wide = config.get("num_kv_shared_layers", 0) * config.get("use_double_wide_mlp", 0)
        size = config["intermediate_size"]
        keys["feed_forward_length"] = [size] * (len(slides) - wide) + [2 * size] * wide
    rope_keys, factors = _rope(config, dim)
    tensors = {} if factors is None else {"rope_freqs.weight": factors.astype(np.float32)}
    return keys | rope_keys, tensors


def _rope(config: dict[str, Any], dim: int) -> tuple[dict[str, Any], NDArray[Any] | None]:
    rope, keys = config.get("rope_parameters") or config.get("rope_scaling") or {}, {}
    if "full_attention" in rope:
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        rope = rope["full_attention"]
    rope, kind = config | rope, rope.get("rope_type") or rope.get("type")
    turned = int(dim * rope.get("partial_rotary_factor", 1))
    keys |= {"rope.freq_base": rope["rope_theta"], "rope.dimension_count": turned}
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}
    if original := rope.get("original_max_position_embeddings") if kind == "yarn" else None:
        keys["rope.scaling.original_context_length"] = original
    if "mscale_all_dim" in rope:
        keys["rope.scaling.yarn_log_multiplier"] = 0.1 * rope["mscale_all_dim"]
    if kind == "proportional":
        return keys | {"rope.dimension_count": dim}, np.where(
            np.arange(0, dim, 2) < turned, 1, 1e30
        )
    if kind != "llama3":
        return keys, None
    turns = rope["original_max_position_embeddings"] / (2 * np.pi)
    turns /= rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return keys, 1 / ((1 - kept) / rope["factor"] + kept)
