"""Mixtral."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import RouterOptions
from fd_backends.models import Attention, DecoderLayer, MixtureOfExperts, ModelFamily, Router


class Mixtral(ModelFamily):
    """Mistral with experts in every layer. In memory, transformers calls their block `mlp`."""

    config_class = "MixtralConfig"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        router = Router(
            hidden_size=config.hidden_size,
            num_experts=config.num_local_experts,
            options=RouterOptions(top_k=config.num_experts_per_tok, renormalize=True),
            modules=("block_sparse_moe.gate", "mlp.gate"),
        )
        experts = MixtureOfExperts.from_config(
            config,
            router,
            size_option="intermediate_size",
            module="block_sparse_moe.experts",
            projections=("w1", "w3", "w2"),
        )
        attention = Attention.from_config(config, sliding_window=config.sliding_window)
        return DecoderLayer.from_config(config, attention, experts)
