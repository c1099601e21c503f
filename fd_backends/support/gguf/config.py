"""The `config.json` that a GGUF file stands for, with one function for each architecture.

Where the metadata is silent, the tensors decide, or else what llama.cpp assumes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

from fd_backends.errors import ModelError
from fd_backends.support.gguf.file import GgufFile
from fd_backends.support.gguf.metadata import Metadata

Config: TypeAlias = dict[str, Any]

_INERT: Final = (
    "vocab_size", "attention.value_length", "attention.value_length_swa", "rope.scaling.finetuned",
    "expert_feed_forward_length", "expert_shared_feed_forward_length", "expert_shared_count",
    "leading_dense_block_count", "feed_forward_length", "pooling_type",
)  # fmt: skip
"""Keys that the tensors' names and shapes repeat, or that change no logit."""
_HEADS: Final = "attention.head_count"
_SIGMOID: Final = 2  # As `expert_gating_func`.


def read_gguf_config(file: GgufFile) -> Config:
    """Translate a file's metadata. A key that nothing reads is kept, for the runner to judge."""
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise ModelError(f"{file.name} has general.type={kind!r:.40}, and is no model by itself")
    name = file.metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ModelError(
            f"{file.name} has the architecture {name!r:.40}, which is not supported; these are: "
            f"{', '.join(ARCHITECTURES)}"
        )
    try:
        metadata = Metadata(file, name)
        config = metadata.sizes() | ARCHITECTURES[name](metadata)
    except ModelError:
        raise
    except (TypeError, ValueError, IndexError, ArithmeticError) as error:
        raise ModelError(f"the metadata of {file.name} is not valid: {error}") from error
    for key in _INERT:
        metadata.take(key, None)
    return config | metadata.unread()


def _usual(m: Metadata, family: str) -> Config:
    return {
        "architectures": [f"{family}ForCausalLM"],
        "intermediate_size": m.same("feed_forward_length", default=0) or 1,
        "num_key_value_heads": m.same("attention.head_count_kv", default=m.same(_HEADS)),
        "head_dim": m.head_dim,
        "rope_parameters": m.rope(),
    }


def _attention_bias(m: Metadata) -> Config:
    return {"attention_bias": m.has("attn_q.bias", "attn_qkv.bias", "attn_output.bias")}


def _experts(m: Metadata, count: str, size: str = "moe_intermediate_size") -> Config:
    """The options for how many experts there are, and how wide they are, have several names."""
    fused = m.outputs("ffn_gate_up_exps.weight")
    return {
        count: m.take("expert_count"),
        "num_experts_per_tok": m.take("expert_used_count"),
        size: fused // 2 or m.outputs("ffn_up_exps.weight"),
    }


def _shared_experts(m: Metadata, config: Config) -> int:
    return int(m.outputs("ffn_up_shexp.weight") // config["moe_intermediate_size"])


def _llama(m: Metadata) -> Config:
    """Mistral's files have this architecture too, and no sliding window."""
    if m.take("expert_count", 0):
        return _usual(m, "Mixtral") | _experts(m, "num_local_experts", "intermediate_size")
    return _usual(m, "Llama") | _attention_bias(m) | {"mlp_bias": m.has("ffn_up.bias")}


def _qwen_experts(m: Metadata) -> Config:
    config = _experts(m, "num_experts")
    if shared := m.outputs("ffn_up_shexp.weight"):
        config["shared_expert_intermediate_size"] = shared
    if dense := m.layers_with("ffn_up.weight"):
        config["mlp_only_layers"] = dense
    return config


def _qwen2_moe(m: Metadata) -> Config:
    options = {"norm_topk_prob": False, "qkv_bias": _attention_bias(m)["attention_bias"]}
    return _usual(m, "Qwen2Moe") | _qwen_experts(m) | options


def _qwen3_moe(m: Metadata) -> Config:
    return _usual(m, "Qwen3Moe") | _qwen_experts(m) | _attention_bias(m) | {"norm_topk_prob": True}


def _qwen35(m: Metadata, family: str = "Qwen3_5") -> Config:
    for key in ("attention.recurrent_layers", "full_attention_interval", "rope.dimension_sections"):
        m.take(key, None)  # The tensors tell the first two, and text has one position on all axes.
    recurrent, value_heads = m.layers_with("ssm_out.weight"), m.take("ssm.time_step_rank")
    config = _with_partial_rope(_usual(m, family)) | _attention_bias(m)
    return config | {
        "layer_types": [f"{'linear' if n in recurrent else 'full'}_attention" for n in m.layers],
        "linear_conv_kernel_dim": m.take("ssm.conv_kernel"),
        "linear_key_head_dim": m.take("ssm.state_size"),
        "linear_num_key_heads": m.take("ssm.group_count"),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": m.take("ssm.inner_size") // value_heads,
    }


def _qwen35_moe(m: Metadata) -> Config:
    """Qwen3-Next becomes this too, since its files store the delta net's projections apart."""
    return _qwen35(m, "Qwen3_5Moe") | _qwen_experts(m)


def _with_partial_rope(config: Config) -> Config:
    """For a family whose config class would otherwise turn only a part of each head."""
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    return config


def _glm(m: Metadata, family: str) -> Config:
    return _with_partial_rope(_usual(m, family)) | _attention_bias(m)


def _deepseek_router(m: Metadata) -> Config:
    config = _experts(m, "n_routed_experts")
    return config | {
        "n_shared_experts": _shared_experts(m, config),
        "first_k_dense_replace": len(m.layers_with("ffn_up.weight")),
        "n_group": m.take("expert_group_count", 0) or 1,
        "topk_group": m.take("expert_group_used_count", 0) or 1,
        "routed_scaling_factor": m.take("expert_weights_scale", 0) or 1.0,
        "norm_topk_prob": m.take("expert_weights_norm", False),
    }


def _glm4_moe(m: Metadata) -> Config:
    if m.take("expert_gating_func", _SIGMOID) != _SIGMOID:
        raise ValueError("the router of glm4moe must have sigmoid scores")
    norms = {"use_qk_norm": m.has("attn_q_norm.weight")}
    return _glm(m, "Glm4Moe") | _deepseek_router(m) | norms


def _deepseek(m: Metadata) -> Config:
    is_v3 = m.take("expert_gating_func", 0) == _SIGMOID or m.has("exp_probs_b.bias")
    turned = m.take("rope.dimension_count")
    rope = m.rope(turned)
    if (multiplier := m.take("rope.scaling.yarn_log_multiplier", 0)) and "factor" in rope:
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * multiplier, 6))
    m.take("attention.head_count_kv", None)  # Newer files count the latent as one head.
    config: Config = _deepseek_router(m) | {
        "architectures": [f"DeepseekV{3 if is_v3 else 2}ForCausalLM"],
        "intermediate_size": m.same("feed_forward_length"),
        "num_key_value_heads": m.same(_HEADS),
        "q_lora_rank": m.take("attention.q_lora_rank", 0) or None,
        "kv_lora_rank": m.take("attention.kv_lora_rank"),
        "qk_rope_head_dim": turned,
        "qk_nope_head_dim": m.take("attention.key_length_mla", m.head_dim) - turned,
        "v_head_dim": m.take("attention.value_length_mla", m.take("attention.value_length")),
        "rope_parameters": rope,
    }
    if not is_v3:
        config["topk_method"] = "group_limited_greedy" if config["n_group"] > 1 else "greedy"
    return config | _attention_bias(m)


def _ernie(m: Metadata, family: str = "Ernie4_5") -> Config:
    return _usual(m, family) | {"use_bias": _attention_bias(m)["attention_bias"]}


def _ernie_moe(m: Metadata) -> Config:
    config, sparse = _experts(m, "moe_num_experts"), m.layers_with("ffn_gate_inp.weight")
    config["moe_k"] = config.pop("num_experts_per_tok")
    return (_ernie(m, "Ernie4_5_Moe") | config) | {
        "moe_num_shared_experts": _shared_experts(m, config),
        "moe_layer_start_index": sparse[0],
        "moe_layer_end_index": sparse[-1],
        "moe_layer_interval": m.take("interleave_moe_layer_step", 1),
        "moe_use_aux_free": m.has("exp_probs_b.bias"),
    }


def _phi3(m: Metadata) -> Config:
    config: Config = _usual(m, "Phi3") | {
        "sliding_window": m.take("attention.sliding_window", 0) or None
    }
    key = "original_max_position_embeddings"  # Its config class prefers this one to the inner one.
    return config | {key: config["rope_parameters"].get(key, m.take("context_length"))}


def _granite(m: Metadata) -> Config:
    """Granite 4.0 without Mamba layers has the architecture of Granite 3."""
    for key in ("conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"):
        m.take(f"ssm.{key}", None)
    has_rope, shared = m.take("rope.scaling.finetuned", True), m.outputs("ffn_up_shexp.weight")
    count, _ = m.take("expert_count", 0), m.take("expert_used_count", 0)
    config = _experts(m, "num_local_experts", "intermediate_size") if count else {}
    if shared or not has_rope:
        config = _usual(m, "GraniteMoeHybrid") | {"num_local_experts": 0} | config
        config["shared_intermediate_size"] = shared or m.outputs("ffn_up.weight")
        config["position_embedding_type"] = "rope" if has_rope else "nope"
        config |= {"layer_types": ["attention"] * len(m.layers), "mamba_n_heads": 1}
    elif count:
        config = _usual(m, "GraniteMoe") | config
    else:
        config = _usual(m, "Granite") | {"mlp_bias": m.has("ffn_up.bias")}
        config["intermediate_size"] = m.outputs("ffn_up.weight")
    return (config | _attention_bias(m)) | {
        "attention_multiplier": m.take("attention.scale", 0) or m.head_dim**-0.5,
        "embedding_multiplier": m.take("embedding_scale", 0) or 1.0,
        "residual_multiplier": m.take("residual_scale", 0) or 1.0,
        "logits_scaling": m.take("logit_scale"),
    }


def _windows(m: Metadata, period: int) -> Config:
    window = m.take("attention.sliding_window", 0)
    return {"layer_types": m.layer_types(period)} | ({"sliding_window": window} if window else {})


def _rope_by_layer_type(m: Metadata, full: Config, usual_theta: float) -> Config:
    sliding = m.plain_rope("rope.freq_base_swa", usual_theta)
    return {"rope_parameters": {"full_attention": full, "sliding_attention": sliding}}


def _olmo(m: Metadata) -> Config:
    if not m.take("attention.sliding_window", 0):
        return _usual(m, "Olmo2") | _attention_bias(m)
    ropes = _rope_by_layer_type(m, rope := m.rope(), rope["rope_theta"])
    return _usual(m, "Olmo3") | _attention_bias(m) | _windows(m, 4) | ropes


def _gemma(m: Metadata, full_rope: Config) -> Config:
    cap = {"final_logit_softcapping": m.take("final_logit_softcapping", 0) or None}
    return _attention_bias(m) | _windows(m, 6) | _rope_by_layer_type(m, full_rope, 1e4) | cap


def _gemma3(m: Metadata) -> Config:
    is_27b = len(m.layers) == 62  # No key holds the scale of its scores, which is its own.
    scalar = m.take("embedding_length") // m.same(_HEADS) if is_27b else m.head_dim
    return _usual(m, "Gemma3") | _gemma(m, m.rope()) | {"query_pre_attn_scalar": scalar}


def _gemma4(m: Metadata) -> Config:
    factors = m.factors("rope_freqs") or [1]  # A huge one stops a pair from turning.
    share = factors.count(1) / len(factors)
    rope = m.plain_rope() | {"rope_type": "proportional", "partial_rotary_factor": share}
    config, widths = _gemma(m, rope), m.per_layer("feed_forward_length")
    full = [n for n in m.layers if config["layer_types"][n] == "full_attention"]
    sliding, kv_heads = [n for n in m.layers if n not in full], "attention.head_count_kv"
    m.take("rope.dimension_count", None), m.take("rope.dimension_count_swa", None)
    config |= {
        "architectures": ["Gemma4ForCausalLM"],
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] != widths[0],
        "head_dim": m.take("attention.key_length_swa"),
        "global_head_dim": m.head_dim,
        "num_key_value_heads": m.same(kv_heads, sliding),
        "num_global_key_value_heads": m.same(kv_heads, full),
        "attention_k_eq_v": full[0]
        in {*m.layers_with("attn_k.weight")} - {*m.layers_with("attn_v.weight")},
        "num_kv_shared_layers": m.take("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": m.take("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": m.outputs("per_layer_token_embd.weight"),
    }
    if m.take("expert_count", 0):
        config |= _experts(m, "num_experts") | {"enable_moe_block": True}
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config


def _gpt_oss(m: Metadata) -> Config:
    config = _usual(m, "GptOss") | _experts(m, "num_local_experts", "intermediate_size")
    if config["rope_parameters"]["rope_type"] == "yarn":
        config["rope_parameters"].setdefault("truncate", False)  # Older files lack the key.
    return config | _attention_bias(m) | _windows(m, 2)


ARCHITECTURES: Final[Mapping[str, Callable[[Metadata], Config]]] = {
    "llama": _llama,
    "qwen2": lambda m: _usual(m, "Qwen2"),
    "qwen2moe": _qwen2_moe,
    "qwen3": lambda m: _usual(m, "Qwen3") | _attention_bias(m),
    "qwen3moe": _qwen3_moe,
    "qwen3next": _qwen35_moe,
    "qwen35": _qwen35,
    "qwen35moe": _qwen35_moe,
    "ernie4_5": _ernie,
    "ernie4_5-moe": _ernie_moe,
    "chatglm": lambda m: _glm(m, "Glm"),
    "glm4": lambda m: _glm(m, "Glm4"),
    "glm4moe": _glm4_moe,
    "granite": _granite,
    "granitemoe": _granite,
    "phi3": _phi3,
    "olmo2": _olmo,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
    "deepseek2": _deepseek,
}
"""By the value of `general.architecture`."""
