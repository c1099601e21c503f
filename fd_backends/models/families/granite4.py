"""The Granite 4.0 models that have no Mamba layers."""

from __future__ import annotations

import dataclasses
from typing import Any

from fd_backends.contract import ModelError
from fd_backends.models import Attention, DecoderLayer, GatedMLP, Layer, MixtureOfExperts
from fd_backends.models.families.granite import Granite
from fd_backends.models.families.granite_moe import GraniteMoe


class Granite4(Granite):
    """Granite with other names for its MLP, which is the shared expert if the model has experts."""

    config_class = "GraniteMoeHybridConfig"
    unused_options = ("normalization_function",)  # It is always "rmsnorm".

    def attention(self, config: Any) -> Attention:
        attention, kind = super().attention(config), config.position_embedding_type
        if kind not in ("rope", "nope", None):
            raise ModelError(f"position_embedding_type={kind!r} is not supported")
        if kind == "rope":
            return attention
        return dataclasses.replace(attention, rotary=attention.rotary.switched_off())

    def mlp(self, config: Any) -> Layer:
        shared = GatedMLP.from_config(
            config,
            intermediate_size=config.shared_intermediate_size,
            size_option="shared_intermediate_size",
            module="shared_mlp",
            fused_gate_up=True,
            gate_up_module="input_linear",
            down_module="output_linear",
        )
        if not config.num_local_experts:
            return shared
        experts = GraniteMoe().mlp(config)
        assert isinstance(experts, MixtureOfExperts)
        return dataclasses.replace(experts, shared_expert=shared)

    def layer(self, config: Any, index: int) -> DecoderLayer:
        if config.layer_types[index] not in ("attention", "full_attention"):
            raise ModelError(
                f"layer_types makes layer {index} a Mamba layer, which is not supported; "
                "use a Granite 4.0 model without -h in its name"
            )
        return super().layer(config, index)
