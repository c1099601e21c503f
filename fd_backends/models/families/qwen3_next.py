"""Qwen3-Next and Qwen3-Coder-Next."""

from __future__ import annotations

from typing import Any

from fd_backends.contract import ModelError
from fd_backends.models import (
    Attention,
    Decoder,
    DecoderLayer,
    GatedDeltaNet,
    GroupedRMSNorm,
    Layer,
    ModelFamily,
    RMSNorm,
    Rotary,
)
from fd_backends.models.families.qwen2_moe import gated_shared_expert, qwen_mlp


class Qwen3Next(ModelFamily):
    """Gated delta nets with gated attention in every fourth layer, and Qwen2's experts.

    Its norms multiply by 1 + w.
    """

    config_class = "Qwen3NextConfig"
    # The config class folds the first into `layer_types`. States are always float32.
    unused_options: tuple[str, ...] = (
        "full_attention_interval", "attn_output_gate", "mtp_num_hidden_layers", "mamba_ssm_dtype",
    )  # fmt: skip
    grouped_by_key_head = True

    def mlp(self, config: Any, index: int) -> Layer:
        """Build a layer's experts, or its plain MLP."""
        return qwen_mlp(config, index, **gated_shared_expert(config))

    def rotary(self, config: Any) -> Rotary:
        """Build the rotation of the layers with full attention."""
        return Rotary.from_config(config, partial=True)

    def attention(self, config: Any, index: int) -> Layer:
        """Build a layer's delta net or its full attention."""
        if (kind := config.layer_types[index]) == "linear_attention":
            return GatedDeltaNet.from_config(config, grouped_by_key_head=self.grouped_by_key_head)
        if kind != "full_attention":
            raise ModelError(
                f"layer_types holds {kind!r}; it may hold full_attention and linear_attention"
            )
        dim, eps = config.head_dim, config.rms_norm_eps
        return Attention.from_config(
            config,
            rotary=self.rotary(config),
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            query_norm=GroupedRMSNorm("query_norm", "self_attn.q_norm", dim, eps, offset=1.0),
            key_norm=GroupedRMSNorm("key_norm", "self_attn.k_norm", dim, eps, offset=1.0),
            output_gate=True,
        )

    def layer(self, config: Any, index: int) -> DecoderLayer:
        def norm(name: str, module: str) -> RMSNorm:
            return RMSNorm(name, module, config.hidden_size, config.rms_norm_eps, offset=1.0)

        return DecoderLayer(
            attention_norm=norm("attention_norm", "input_layernorm"),
            attention=self.attention(config, index),
            mlp_norm=norm("mlp_norm", "post_attention_layernorm"),
            mlp=self.mlp(config, index),
        )

    def decoder(self, config: Any) -> Decoder:
        if getattr(config, "attn_output_gate", None) is False:
            raise ModelError("config.json sets attn_output_gate=false, which is not supported")
        if (gate := getattr(config, "output_gate_type", None)) not in (None, "swish", "silu"):
            raise ModelError(f"config.json sets output_gate_type={gate!r}; only swish is supported")
        layers = (self.layer(config, index) for index in range(config.num_hidden_layers))
        return Decoder.from_config(config, layers, norm_offset=1.0)

    def skipped_prefixes(self, config: Any) -> tuple[str, ...]:
        return ("mtp.",)
