"""Qwen2 and Qwen2.5."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily


class Qwen2(ModelFamily):
    """Llama with biases on the queries, keys and values, and a window in some layers."""

    config_class = "Qwen2Config"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        window = Attention.window_by_layer_type(config, index)
        attention = Attention.from_config(config, qkv_bias=True, sliding_window=window)
        return DecoderLayer.from_config(config, attention, GatedMLP.from_config(config))
