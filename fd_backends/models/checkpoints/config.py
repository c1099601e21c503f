"""From `config.json` to a model's layers. transformers knows each option's aliases and default."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import transformers

from fd_backends.contract import ConfigError, ModelError
from fd_backends.models.checkpoints.config_cache import cached_config
from fd_backends.models.checkpoints.quantized.base import CheckpointFormat
from fd_backends.models.checkpoints.quantized.formats import CONFIG_KEYS, read_format
from fd_backends.models.checkpoints.unread_options import refuse_unread_options
from fd_backends.models.family import ModelFamily
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.layers.rotary import with_one_rope_format
from fd_backends.support.multimodal import TEXT_CONFIG, text_options


@dataclass(frozen=True, kw_only=True, slots=True)
class ModelConfig:
    """What a checkpoint's `config.json` describes."""

    family: ModelFamily
    decoder: Decoder
    stored_dtype: str
    skipped_prefixes: tuple[str, ...]
    """How the names of the stored tensors begin that the model does not use."""
    quantized: CheckpointFormat | None = None
    """The reader of its weights, if the checkpoint is quantized."""


def read_config(raw: Mapping[str, Any], families: Mapping[str, ModelFamily]) -> ModelConfig:
    """Check a parsed `config.json`, and have the family that it names build the layers."""
    architecture = raw["architectures"][0]
    if not isinstance(family := families[architecture], ModelFamily):
        raise ModelError(f"the plugin for {architecture} gave {family!r}, which is no ModelFamily")
    config = cached_config(raw, family, lambda: _read(raw, family, architecture))
    return dataclasses.replace(config, family=family)


def _read(raw: Mapping[str, Any], family: ModelFamily, architecture: str) -> ModelConfig:
    if raw.get(TEXT_CONFIG) is not None and not family.towers:
        raise ModelError(
            f"config.json has a {TEXT_CONFIG}, and {architecture} has no multimodal checkpoints"
        )
    raw = text_options(raw)
    quantized = read_format(raw)
    raw = {key: value for key, value in raw.items() if key not in CONFIG_KEYS}
    config_class = _config_class(family, architecture)
    model_type = raw.pop("model_type", config_class.model_type)
    if model_type not in (config_class.model_type, *family.other_model_types):
        raise ModelError(f"model_type {model_type!r} contradicts the architecture {architecture}")
    refuse_unread_options(
        {k: v for k, v in raw.items() if k not in family.unused_options}, config_class
    )
    raw = _with_one_name_each(raw, config_class.attribute_map)
    try:
        config = config_class.from_dict(
            copy.deepcopy(with_one_rope_format({**family.option_defaults, **raw}))
        )
        varies = getattr(config, "is_heterogeneous", False)  # Then only its layers have sizes.
        for one in config.per_layer_config if varies else [config]:
            if getattr(one, "head_dim", None) is None:
                config.head_dim = config.hidden_size // config.num_attention_heads
            _check_sizes(one)
    except ModelError:
        raise
    except Exception as error:  # transformers checks values with many exception types.
        raise ModelError(f"config.json is not valid: {' '.join(str(error).split())}") from error
    stored_dtype = str(config.dtype or "bfloat16").removeprefix("torch.")
    return dataclasses.replace(_build(family, config, stored_dtype), quantized=quantized)


def _with_one_name_each(raw: Mapping[str, Any], aliases: Mapping[str, str]) -> dict[str, Any]:
    """Of an option's two names, keep the later one, which is the user's override."""
    last = {aliases.get(key, key): key for key in raw}
    return {key: raw[key] for key in last.values()}


def _config_class(family: ModelFamily, architecture: str) -> Any:
    if not isinstance(name := family.config_class, str):
        return name
    if not hasattr(transformers, name):
        raise ModelError(
            f"{architecture} needs {name}, which transformers {transformers.__version__} lacks"
        )
    return getattr(transformers, name)


def _build(family: ModelFamily, config: Any, stored_dtype: str) -> ModelConfig:
    try:
        return ModelConfig(
            family=family,
            decoder=family.decoder(config),
            stored_dtype=stored_dtype,
            skipped_prefixes=family.skipped_prefixes(config),
        )
    except ModelError:
        raise
    except Exception as error:  # Either a value that nothing has checked, or a fault in the family.
        raise ModelError(
            f"config.json is not valid for the family {type(family).__name__}: "
            f"{type(error).__name__}: {' '.join(str(error).split())}"
        ) from error


def _check_sizes(config: Any) -> None:
    for key in (
        "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "num_key_value_heads", "head_dim",
    ):  # fmt: skip
        if (size := getattr(config, key, 1)) < 1:
            raise ModelError(f"config.json sets {key}={size}, which must be positive")
    if not getattr(config, "rms_norm_eps", 0) >= 0:
        raise ModelError(f"config.json sets rms_norm_eps={config.rms_norm_eps}, below 0")


def check_divisible(decoder: Decoder, ranks: int) -> None:
    """Refuse a number of ranks that cannot share every tensor evenly. Heads are named first."""
    tensors = (tensor for weight in decoder.weights() for tensor in weight.tensors)
    uneven = [section for one in tensors for section in one.sections if not section.fits(ranks)]
    if section := max(uneven, key=lambda one: one.unit > 1, default=None):
        raise ConfigError(
            f"tensor_parallel_size={ranks} does not divide {section.option}={section.count}"
        )


def read_update_config(
    loaded: ModelConfig, raw: Mapping[str, Any], families: Mapping[str, ModelFamily]
) -> ModelConfig:
    """Read an update's `config.json`, which may differ only in storage and in tying the head."""
    named = raw.get("architectures")
    family = families.get(str(named[0])) if isinstance(named, list) and named else None
    if type(family) is not type(loaded.family):
        raise ModelError(f"the update is of another family: architectures={named!r:.80}")
    other = read_config(raw, families)
    if changed := dict.fromkeys(_differences("model", loaded.decoder, other.decoder)):
        raise ModelError(f"the update's config.json describes another {', '.join(changed)}")
    old, new = (one.quantized.method if one.quantized else None for one in (loaded, other))
    if old != new:
        raise ModelError(f"the update has quant_method={new!r}, and the loaded model {old!r}")
    return other


def _differences(name: str, old: Any, new: Any) -> Iterator[str]:
    """The names of the innermost fields in which two layers differ."""
    if dataclasses.is_dataclass(old) and type(old) is type(new):
        for field in filter(lambda field: field.compare, dataclasses.fields(old)):
            yield from _differences(field.name, getattr(old, field.name), getattr(new, field.name))
    elif isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        for pair in zip(old, new, strict=True):
            yield from _differences(name, *pair)
    elif old != new:
        yield f"number of {name}" if isinstance(old, tuple) else name
