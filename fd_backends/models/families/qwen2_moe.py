"""The Qwen1.5 and Qwen2 models with experts."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import RouterOptions
from fd_backends.models import (
    Attention,
    DecoderLayer,
    GatedMLP,
    Layer,
    MixtureOfExperts,
    ModelFamily,
    Router,
)


def qwen_mlp(config: Any, index: int, **shared: Any) -> Layer:
    """Build a layer's experts, or its plain MLP if the config makes it a dense layer."""
    is_sparse = config.num_experts > 0 and (index + 1) % config.decoder_sparse_step == 0
    if not is_sparse or index in config.mlp_only_layers:
        return GatedMLP.from_config(config)
    return qwen_experts(config, renormalize=bool(config.norm_topk_prob), **shared)


def qwen_experts(config: Any, *, renormalize: bool, **shared: Any) -> MixtureOfExperts:
    """Build a layer's router and experts."""
    router = Router(
        hidden_size=config.hidden_size,
        num_experts=config.num_experts,
        options=RouterOptions(top_k=config.num_experts_per_tok, renormalize=renormalize),
    )
    return MixtureOfExperts.from_config(config, router, **shared)


def gated_shared_expert(config: Any) -> dict[str, Any]:
    """Build the shared expert and its gate, as fields of `MixtureOfExperts`."""
    shared = GatedMLP.from_config(
        config,
        module="mlp.shared_expert",
        intermediate_size=config.shared_expert_intermediate_size,
        size_option="shared_expert_intermediate_size",
    )
    gate = Router(
        name="shared_gate",
        hidden_size=config.hidden_size,
        num_experts=1,
        options=RouterOptions(scoring="sigmoid", top_k=1),
        modules=("mlp.shared_expert_gate",),
    )
    return {"shared_expert": shared, "shared_gate": gate}


class Qwen2Moe(ModelFamily):
    """Qwen2 with experts, and a shared expert that has a gate of its own."""

    config_class = "Qwen2MoeConfig"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        window = Attention.window_by_layer_type(config, index)
        attention = Attention.from_config(
            config, qkv_bias=bool(config.qkv_bias), sliding_window=window
        )
        mlp = qwen_mlp(config, index, **gated_shared_expert(config))
        return DecoderLayer.from_config(config, attention, mlp)
