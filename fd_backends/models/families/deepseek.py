"""DeepSeek-V2 and V3, and Kimi-K2, which has V3's architecture."""

from __future__ import annotations

import math
from typing import Any

from fd_backends.contract import ModelError, RouterOptions
from fd_backends.models import (
    DecoderLayer,
    GatedMLP,
    LatentAttention,
    MixtureOfExperts,
    ModelFamily,
    Rotary,
    Router,
)
from fd_backends.models.families.glm4_moe import Glm4Moe, sigmoid_router, with_shared_experts

# The first three are for training, and the rest are checked here.
_OPTIONS = (
    "aux_loss_alpha", "seq_aux", "ep_size", "moe_layer_freq", "scoring_func", "topk_method",
    "qk_head_dim",
)  # fmt: skip


class DeepseekV2(ModelFamily):
    """Latent attention, dense first layers, and then experts that are chosen by softmax scores."""

    config_class = "DeepseekV2Config"
    unused_options = _OPTIONS

    def layer(self, config: Any, index: int) -> DecoderLayer:
        _require(config, "moe_layer_freq", 1)
        _require(config, "num_key_value_heads", config.num_attention_heads)
        _require(config, "mlp_bias", False)
        is_dense = index < config.first_k_dense_replace
        mlp = GatedMLP.from_config(config) if is_dense else self._experts(config)
        return DecoderLayer.from_config(config, _attention(config), mlp)

    def _experts(self, config: Any) -> MixtureOfExperts:
        _require(config, "scoring_func", "softmax")
        _require(config, "topk_method", "greedy", "group_limited_greedy")
        # transformers and DeepSeek's code disagree on what True means.
        _require(config, "norm_topk_prob", False)
        has_groups = config.topk_method == "group_limited_greedy"
        options = RouterOptions(
            num_groups=config.n_group if has_groups else 1,
            top_groups=config.topk_group if has_groups else 1,
            groups_by_best=has_groups,
            top_k=config.num_experts_per_tok,
            scale=float(config.routed_scaling_factor),
        )
        hidden, count = config.hidden_size, config.n_routed_experts
        router = Router(hidden_size=hidden, num_experts=count, options=options)
        return with_shared_experts(config, router)


class DeepseekV3(DeepseekV2):
    """V2 with the router that GLM-4.5 took over from it."""

    config_class = "DeepseekV3Config"
    other_model_types = ("kimi_k2",)
    towers = ("vision_tower", "mm_projector")  # Kimi-K2.5's.

    def skipped_prefixes(self, config: Any) -> tuple[str, ...]:
        return Glm4Moe().skipped_prefixes(config)

    def _experts(self, config: Any) -> MixtureOfExperts:
        _require(config, "scoring_func", "sigmoid")
        _require(config, "topk_method", "noaux_tc")
        return with_shared_experts(config, sigmoid_router(config))


def _require(config: Any, option: str, *allowed: object) -> None:
    if (value := getattr(config, option, None)) not in (None, *allowed):
        choices = " or ".join(map(repr, allowed))
        raise ModelError(f"config.json sets {option}={value!r}; only {choices} is supported")


def _attention(config: Any) -> LatentAttention:
    rotary, rope = Rotary.from_config(config), config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if rope.get("mscale_all_dim") and rope["factor"] > 1:  # YaRN sharpens the plain part too.
        scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
    return LatentAttention(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_nope_head_dim=config.qk_nope_head_dim,
        qk_rope_head_dim=config.qk_rope_head_dim,
        v_head_dim=config.v_head_dim,
        rotary=rotary,
        scale=scale,
        interleaved_rope=bool(getattr(config, "rope_interleave", True)),
        bias=bool(config.attention_bias),
    )
