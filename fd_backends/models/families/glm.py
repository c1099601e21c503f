"""The first GLM-4 models, which transformers calls GLM."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily, Rotary


class Glm(ModelFamily):
    """Llama with interleaved rotary pairs in a part of each head, and a fused MLP."""

    config_class = "GlmConfig"
    output_norms: tuple[str, str] | None = None

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention.from_config(
            config,
            rotary=Rotary.from_config(config, partial=True),
            interleaved_rope=True,
            qkv_bias=bool(config.attention_bias),
        )
        mlp = GatedMLP.from_config(config, fused_gate_up=True)
        return DecoderLayer.from_config(config, attention, mlp, output_norms=self.output_norms)
