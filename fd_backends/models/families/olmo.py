"""OLMo 2 and OLMo 3."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fd_backends.models import (
    Attention,
    Device,
    GatedMLP,
    Layer,
    ModelFamily,
    RMSNorm,
    Rotary,
    Section,
    ShardedRMSNorm,
)


@dataclass(frozen=True)
class PostNormLayer(Layer):
    """A decoder layer that normalizes what attention and the MLP give, and not what they read."""

    attention: Attention
    attention_norm: RMSNorm
    mlp: GatedMLP
    mlp_norm: RMSNorm

    def needed_ops(self) -> Iterable[str]:
        return *super().needed_ops(), "add_weighted"

    def bind(self, device: Device) -> Callable[..., tuple[Any, Any]]:
        attention, attention_norm, mlp, mlp_norm = (one.bind(device) for one in self.sublayers())

        def forward(x: Any, residual: Any, cache: Any, step: Any) -> tuple[Any, Any]:
            residual = device.add(x, residual)
            x, _ = attention_norm(attention(residual, cache, step), None)
            residual = device.add(x, residual)
            x, _ = mlp_norm(mlp(residual), None)
            return x, residual

        return forward


class Olmo2(ModelFamily):
    """Llama with its norms after each branch, and one norm over all queries and over all keys."""

    config_class = "Olmo2Config"

    def attention_options(self, config: Any, index: int) -> dict[str, Any]:
        """Return the further fields of a layer's `Attention`."""
        return {}

    def layer(self, config: Any, index: int) -> Layer:
        hidden, dim, eps = config.hidden_size, config.head_dim, config.rms_norm_eps
        queries = Section(config.num_attention_heads, "num_attention_heads", dim)
        keys = Section(config.num_key_value_heads, "num_key_value_heads", dim)
        attention = Attention.from_config(
            config,
            qkv_bias=bool(config.attention_bias),
            output_bias=bool(config.attention_bias),
            query_norm=ShardedRMSNorm("query_norm", "self_attn.q_norm", queries, eps),
            key_norm=ShardedRMSNorm("key_norm", "self_attn.k_norm", keys, eps),
            **self.attention_options(config, index),
        )
        return PostNormLayer(
            attention,
            RMSNorm("attention_norm", "post_attention_layernorm", hidden, eps),
            GatedMLP.from_config(config),
            RMSNorm("mlp_norm", "post_feedforward_layernorm", hidden, eps),
        )


class Olmo3(Olmo2):
    """OLMo 2 with a window in most layers. Only the others get a RoPE scaling, such as YaRN."""

    config_class = "Olmo3Config"

    def attention_options(self, config: Any, index: int) -> dict[str, Any]:
        return {
            "sliding_window": Attention.window_by_layer_type(config, index),
            "rotary": Rotary.from_config(config, layer_type=config.layer_types[index]),
        }
