"""GLM-4.5, and the later GLM models with its architecture."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import RouterOptions
from fd_backends.models import (
    Attention,
    DecoderLayer,
    GatedMLP,
    Location,
    MixtureOfExperts,
    ModelFamily,
    Rotary,
    Router,
)


class Glm4Moe(ModelFamily):
    """Dense first layers, and then experts that are chosen by sigmoid scores within groups."""

    config_class = "Glm4MoeConfig"
    unused_options = ("num_nextn_predict_layers",)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention.from_config(
            config,
            rotary=Rotary.from_config(config, partial=True),  # Unlike GLM-4's, not interleaved.
            qkv_bias=bool(config.attention_bias),
            head_norm_eps=config.rms_norm_eps if config.use_qk_norm else None,
        )
        is_dense = index < config.first_k_dense_replace
        mlp = (
            GatedMLP.from_config(config)
            if is_dense
            else with_shared_experts(config, sigmoid_router(config))
        )
        return DecoderLayer.from_config(config, attention, mlp)

    def skipped_prefixes(self, config: Any) -> tuple[str, ...]:
        first, count = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 1)
        return tuple(f"model.layers.{first + extra}." for extra in range(count or 0))


def sigmoid_router(config: Any) -> Router:
    """The router of a config in DeepSeek-V3's terms, as GLM-4.5's is."""
    count = config.n_routed_experts
    return Router(
        hidden_size=config.hidden_size,
        num_experts=count,
        options=RouterOptions(
            scoring="sigmoid",
            num_groups=config.n_group,
            top_groups=config.topk_group,
            top_k=config.num_experts_per_tok,
            renormalize=bool(config.norm_topk_prob),
            scale=float(config.routed_scaling_factor),
        ),
        correction_bias=(Location("mlp.gate.e_score_correction_bias", (count,)),),
    )


def with_shared_experts(config: Any, router: Router) -> MixtureOfExperts:
    """The experts of such a config. All its shared experts are one wider MLP."""
    shared = GatedMLP.from_config(
        config,
        module="mlp.shared_experts",
        intermediate_size=config.moe_intermediate_size * config.n_shared_experts,
        size_option="moe_intermediate_size x n_shared_experts",
    )
    return MixtureOfExperts.from_config(
        config, router, shared_expert=shared if config.n_shared_experts else None
    )
