"""Llama, and the many models that use its architecture, such as SmolLM2."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily


class Llama(ModelFamily):
    """The plain decoder that the other families vary. Its biases are optional."""

    config_class = "LlamaConfig"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias = bool(config.attention_bias)
        attention = Attention.from_config(config, qkv_bias=bias, output_bias=bias)
        mlp = GatedMLP.from_config(config, mlp_bias=bool(config.mlp_bias))
        return DecoderLayer.from_config(config, attention, mlp)
