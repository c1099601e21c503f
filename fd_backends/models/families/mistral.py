"""Mistral."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import ModelError
from fd_backends.models import Attention, DecoderLayer, GatedMLP, ModelFamily


class Mistral(ModelFamily):
    """Llama without biases, and with one sliding window for all layers."""

    config_class = "MistralConfig"

    def layer(self, config: Any, index: int) -> DecoderLayer:
        if len(set(getattr(config, "layer_types", None) or ())) > 1:
            raise ModelError(
                "config.json mixes layer_types, and Mistral has one window for all layers"
            )
        attention = Attention.from_config(config, sliding_window=config.sliding_window)
        return DecoderLayer.from_config(config, attention, GatedMLP.from_config(config))
