"""The dense Granite models."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, Decoder, DecoderLayer, GatedMLP, Layer, ModelFamily


class Granite(ModelFamily):
    """Llama with a multiplier on its embedding, attention scores, residual branches and logits."""

    config_class = "GraniteConfig"

    def mlp(self, config: Any) -> Layer:
        """Build a layer's feed-forward part."""
        return GatedMLP.from_config(config, mlp_bias=bool(config.mlp_bias))

    def attention(self, config: Any) -> Attention:
        """Build a layer's attention."""
        bias = bool(config.attention_bias)
        return Attention.from_config(
            config, qkv_bias=bias, output_bias=bias, scale=float(config.attention_multiplier)
        )

    def layer(self, config: Any, index: int) -> DecoderLayer:
        return DecoderLayer.from_config(
            config,
            self.attention(config),
            self.mlp(config),
            residual_multiplier=float(config.residual_multiplier),
        )

    def decoder(self, config: Any) -> Decoder:
        return Decoder.from_config(
            config,
            (self.layer(config, index) for index in range(config.num_hidden_layers)),
            embedding_multiplier=float(config.embedding_multiplier),
            logits_scaling=float(config.logits_scaling),
        )
