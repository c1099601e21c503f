"""`config.json`, reduced to what the decoder needs. transformers knows spellings and defaults."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from fd_backends.contract import ConfigError, ModelError
from fd_backends.models.families import FAMILIES, Family
from fd_backends.models.rope import Rotary, one_rope_spelling, read_rotary
from fd_backends.models.unread_options import refuse_unread_options


@dataclass(frozen=True, kw_only=True, slots=True)
class DecoderConfig:
    family: Family
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]
    """Each layer's sliding window."""
    rms_norm_eps: float
    rotary: Rotary
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_head: bool
    stored_dtype: str


def read_config(raw: Mapping[str, Any]) -> DecoderConfig:
    """Check a parsed `config.json`, whose architecture must be one of `FAMILIES`."""
    family = FAMILIES[raw["architectures"][0]]
    for key in ("quantization_config", "quantization", "compression_config"):
        if raw.get(key):
            raise ModelError(
                f"the checkpoint is quantized ({key}={raw[key]!r:.80}); use a bfloat16, "
                "float16 or float32 one"
            )
    config_class = getattr(transformers, family.config_class)
    if raw.get("model_type", config_class.model_type) != config_class.model_type:
        raise ModelError(
            f"model_type {raw['model_type']!r} contradicts the architecture "
            f"{raw['architectures'][0]}"
        )
    refuse_unread_options(raw, config_class)
    try:
        return _reduce(config_class.from_dict(copy.deepcopy(one_rope_spelling(raw))), family)
    except ModelError:
        raise
    except Exception as error:  # transformers checks values with many exception types.
        raise ModelError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def _reduce(config: Any, family: Family) -> DecoderConfig:
    def switch(option: bool | str) -> bool:
        return bool(getattr(config, option)) if isinstance(option, str) else option

    if getattr(config, "head_dim", None) is None:
        config.head_dim = config.hidden_size // config.num_attention_heads
    _check_sizes(config)
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"hidden_act={config.hidden_act!r} is not supported; only silu is")
    rotary = read_rotary(config, partial=family.partial_rope)
    if 2 * len(rotary.frequencies) > config.head_dim:
        raise ModelError(f"head_dim={config.head_dim} is too small or odd for its rotary pairs")
    return DecoderConfig(
        family=family,
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        windows=_windows(config, family),
        rms_norm_eps=config.rms_norm_eps,
        rotary=rotary,
        qkv_bias=switch(family.qkv_bias),
        output_bias=switch(family.output_bias),
        mlp_bias=switch(family.mlp_bias),
        tied_head=config.tie_word_embeddings,
        stored_dtype=str(config.dtype or "bfloat16").removeprefix("torch."),
    )


def _check_sizes(config: Any) -> None:
    for key in (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "num_key_value_heads", "head_dim",
    ):  # fmt: skip
        if getattr(config, key) < 1:
            raise ModelError(
                f"config.json sets {key}={getattr(config, key)}, which must be positive"
            )
    if not config.rms_norm_eps >= 0:
        raise ModelError(f"config.json sets rms_norm_eps={config.rms_norm_eps}, below 0")
    if config.num_attention_heads % config.num_key_value_heads:
        raise ModelError(
            f"num_attention_heads={config.num_attention_heads} is no multiple of "
            f"num_key_value_heads={config.num_key_value_heads}"
        )


def _windows(config: Any, family: Family) -> tuple[int | None, ...]:
    window = None if family.window == "never" else config.sliding_window
    if window is not None and window < 1:
        raise ModelError(
            f"config.json sets sliding_window={window}, which must be positive or null"
        )
    if family.window != "by_layer_type":
        return (window,) * int(config.num_hidden_layers)
    for kind in config.layer_types:
        if kind != "full_attention" and (kind != "sliding_attention" or window is None):
            raise ModelError(
                f"layer_types holds {kind!r}; it may hold full_attention and, "
                "with use_sliding_window, sliding_attention"
            )
    return tuple(window if kind == "sliding_attention" else None for kind in config.layer_types)


def check_divisible(config: DecoderConfig, ranks: int) -> None:
    sizes = {
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": ranks if ranks % config.num_kv_heads == 0 else config.num_kv_heads,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
    }
    for key, size in sizes.items():
        if size % ranks:
            raise ConfigError(f"tensor_parallel_size={ranks} does not divide {key}={size}")


def check_same_model(loaded: DecoderConfig, raw: Mapping[str, Any]) -> None:
    """Only the stored type may differ."""
    named = raw.get("architectures")
    if not (isinstance(named, list) and named and FAMILIES.get(str(named[0])) == loaded.family):
        raise ModelError(f"the update is of another family: architectures={named!r:.80}")

    def facts(config: DecoderConfig) -> dict[str, Any]:
        rope = config.rotary.frequencies.tolist(), config.rotary.scale
        found = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
        return found | {"rotary": rope, "stored_dtype": None}

    old, new = facts(loaded), facts(read_config(raw))
    if changed := [name for name in old if old[name] != new[name]]:
        raise ModelError(f"the update's config.json describes another {', '.join(changed)}")
