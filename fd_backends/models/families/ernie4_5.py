"""The dense ERNIE 4.5 models."""

from __future__ import annotations

from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily


class Ernie45(ModelFamily):
    """Llama with interleaved rotary pairs, and one switch for all its biases."""

    config_class = "Ernie4_5Config"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias = bool(config.use_bias)
        attention = Attention.from_config(
            config, interleaved_rope=True, qkv_bias=bias, output_bias=bias
        )
        mlp = GatedMLP.from_config(config, mlp_bias=bias)
        return DecoderLayer.from_config(config, attention, mlp)
