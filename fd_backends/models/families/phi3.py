"""Phi-3, and Phi-4, which has the same architecture."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily, Rotary


class Phi3(ModelFamily):
    """Mistral with fused projections, and rotary pairs that may fill only a part of each head."""

    config_class = "Phi3Config"
    unused_options = ("full_attn_mod", "interpolate_factor")

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention.from_config(
            config,
            rotary=Rotary.from_config(config, partial=True),
            fused_qkv=True,
            sliding_window=config.sliding_window,
        )
        mlp = GatedMLP.from_config(config, fused_gate_up=True)
        return DecoderLayer.from_config(config, attention, mlp)
