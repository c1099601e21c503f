"""The dense ERNIE 4.5 models."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from fd_backends.models import Attention, DecoderLayer, GatedMLP, Layer, ModelFamily, WeightSpec
from fd_backends.models.checkpoints import paddle_names


class Ernie45(ModelFamily):
    """Llama with interleaved rotary pairs, and one switch for all its biases."""

    config_class = "Ernie4_5Config"

    def mlp(self, config: Any, index: int) -> Layer:
        """Build a layer's feed-forward part."""
        return GatedMLP.from_config(config, mlp_bias=bool(config.use_bias))

    def layer(self, config: Any, index: int) -> DecoderLayer:
        bias = bool(config.use_bias)
        attention = Attention.from_config(
            config, interleaved_rope=True, qkv_bias=bias, output_bias=bias
        )
        return DecoderLayer.from_config(config, attention, self.mlp(config, index))

    def relocate(
        self, weights: Iterable[WeightSpec], names: Collection[str]
    ) -> Iterable[WeightSpec]:
        return map(paddle_names.relocate, weights) if paddle_names.are_used(names) else weights
