"""How the supported architectures differ from each other."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Final, Literal


@dataclass(frozen=True, kw_only=True, slots=True)
class Family:
    """A bias is fixed, or is the name of the config option that switches it."""

    config_class: str
    qkv_bias: bool | str = False
    output_bias: bool | str = False
    mlp_bias: bool | str = False
    window: Literal["never", "all_layers", "by_layer_type"] = "never"
    head_norm: bool = False
    interleaved_rope: bool = False
    partial_rope: bool = False
    fused_gate_up: bool = False
    output_norms: bool = False


_ERNIE = Family(
    config_class="Ernie4_5Config",
    qkv_bias="use_bias",
    output_bias="use_bias",
    mlp_bias="use_bias",
    interleaved_rope=True,
)

FAMILIES: Final[Mapping[str, Family]] = MappingProxyType(
    {
        "LlamaForCausalLM": Family(
            config_class="LlamaConfig",
            qkv_bias="attention_bias",
            output_bias="attention_bias",
            mlp_bias="mlp_bias",
        ),
        "MistralForCausalLM": Family(config_class="MistralConfig", window="all_layers"),
        "Qwen2ForCausalLM": Family(
            config_class="Qwen2Config", qkv_bias=True, window="by_layer_type"
        ),
        "Qwen3ForCausalLM": Family(
            config_class="Qwen3Config",
            qkv_bias="attention_bias",
            output_bias="attention_bias",
            window="by_layer_type",
            head_norm=True,
        ),
        "Ernie4_5ForCausalLM": _ERNIE,
        "Ernie4_5_ForCausalLM": _ERNIE,  # The name in the first ERNIE 4.5 checkpoints.
        "GlmForCausalLM": Family(
            config_class="GlmConfig",
            qkv_bias="attention_bias",
            interleaved_rope=True,
            partial_rope=True,
            fused_gate_up=True,
        ),
        "Glm4ForCausalLM": Family(
            config_class="Glm4Config",
            qkv_bias="attention_bias",
            interleaved_rope=True,
            partial_rope=True,
            fused_gate_up=True,
            output_norms=True,
        ),
    }
)
