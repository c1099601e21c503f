"""Gemma 3's text model."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import Activation, ModelError
from fd_backends.models import (
    Attention,
    Decoder,
    DecoderLayer,
    GatedMLP,
    GroupedRMSNorm,
    ModelFamily,
    RMSNorm,
    Rotary,
)


def require_gelu(config: Any) -> None:
    """Refuse a Gemma config whose MLPs have another activation."""
    if (name := config.hidden_activation) != "gelu_pytorch_tanh":
        raise ModelError(f"hidden_activation={name!r} is not supported; gelu_pytorch_tanh is")


class Gemma3(ModelFamily):
    """Norms that multiply by 1 + w around both branches, GELU, and a window in most layers."""

    config_class = "Gemma3TextConfig"
    towers = ("vision_tower", "multi_modal_projector")
    # The config class folds these into `rope_parameters` and `layer_types`.
    unused_options = ("rope_local_base_freq", "sliding_window_pattern")
    overflows_float16 = True

    def layer(self, config: Any, index: int) -> DecoderLayer:
        dim, eps = config.head_dim, config.rms_norm_eps

        def norm(name: str, module: str) -> RMSNorm:
            return RMSNorm(name, module, config.hidden_size, eps, offset=1.0)

        attention = Attention.from_config(
            config,
            sliding_window=Attention.window_by_layer_type(config, index),
            rotary=Rotary.from_config(config, layer_type=config.layer_types[index]),
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            query_norm=GroupedRMSNorm("query_norm", "self_attn.q_norm", dim, eps, offset=1.0),
            key_norm=GroupedRMSNorm("key_norm", "self_attn.k_norm", dim, eps, offset=1.0),
            scale=config.query_pre_attn_scalar**-0.5,
        )
        return DecoderLayer(
            attention_norm=norm("attention_norm", "input_layernorm"),
            attention=attention,
            attention_output_norm=norm("attention_output_norm", "post_attention_layernorm"),
            mlp_norm=norm("mlp_norm", "pre_feedforward_layernorm"),
            mlp=GatedMLP.from_config(config, activation=Activation(function="gelu_tanh")),
            mlp_output_norm=norm("mlp_output_norm", "post_feedforward_layernorm"),
        )

    def decoder(self, config: Any) -> Decoder:
        require_gelu(config)
        if (scalar := config.query_pre_attn_scalar) <= 0:
            raise ModelError(f"config.json sets query_pre_attn_scalar={scalar}, which must be > 0")
        for option in ("attn_logit_softcapping", "use_bidirectional_attention"):
            if value := getattr(config, option):
                raise ModelError(f"config.json sets {option}={value}, which is not supported")
        return Decoder.from_config(
            config,
            (self.layer(config, index) for index in range(config.num_hidden_layers)),
            norm_offset=1.0,
            embedding_multiplier=config.hidden_size**0.5,
            rounds_multiplier=True,
            final_logit_softcapping=config.final_logit_softcapping,
        )
