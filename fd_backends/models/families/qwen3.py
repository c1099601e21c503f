"""The dense Qwen3 models."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily


class Qwen3(ModelFamily):
    """Llama with a norm on each query and key head, and a window in some layers."""

    config_class = "Qwen3Config"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        attention = Attention.from_config(
            config,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            head_norm_eps=config.rms_norm_eps,
            sliding_window=Attention.window_by_layer_type(config, index),
        )
        return DecoderLayer.from_config(config, attention, GatedMLP.from_config(config))
