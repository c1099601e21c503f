"""Applying `hf_overrides` to a model's `config.json`, so that only what they name changes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Final

from fd_backends.contract import ConfigError
from fd_backends.support.multimodal import TEXT_CONFIG

_ROPE_BLOCKS: Final[tuple[str, ...]] = ("rope_parameters", "rope_scaling")
_MODELS_OWN: Final = ("rope_theta", "partial_rotary_factor")
"""The RoPE options that belong to the model, whichever scaling it runs with."""
_ORIGINAL: Final = "original_max_position_embeddings"
_FULL: Final = "full_attention"
_OLDER_NAMES: Final = {"dtype": "torch_dtype", "quantization_config": "compression_config"}


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config. An object is merged key by key, and None removes a key at any depth."""
    if isinstance(config.get(TEXT_CONFIG), Mapping):
        return _with_text_overrides(config, overrides)
    return _with_flat_overrides(config, overrides)


def _with_text_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A multimodal model's text options may be given with or without `text_config` around them."""
    own, given = config[TEXT_CONFIG], dict(overrides)
    if not isinstance(nested := given.pop(TEXT_CONFIG, {}), Mapping):
        raise ConfigError(f"{TEXT_CONFIG} must be a JSON object, not {nested!r:.60}")
    identity = {key: given.pop(key) for key in ("architectures", "model_type") if key in given}
    text = {**given, **nested}
    # A key that is also outside, under either of its names, changes in both places.
    outside = {*config, *(n for pair in _OLDER_NAMES.items() if config.keys() & pair for n in pair)}
    outer = {key: value for key, value in text.items() if key in outside} | identity
    return _with_flat_overrides(config, outer) | {TEXT_CONFIG: _with_flat_overrides(own, text)}


def _with_flat_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    overrides = dict(overrides)
    for names in _OLDER_NAMES.items():
        for given, other in names, names[::-1]:
            if given in overrides and other in config and other not in overrides:
                value = overrides[given]
                overrides[other] = value if given in config else overrides.pop(given)
    if overrides.keys() & {"use_sliding_window", "max_window_layers"}:
        overrides.setdefault("layer_types", None)  # transformers saves what it derived from them.
    count, kinds = overrides.get("num_hidden_layers"), config.get("layer_types")
    if type(count) is int and isinstance(kinds, list):
        overrides.setdefault("layer_types", kinds[:count])  # A model cut short keeps its pattern.
    rope = {key: overrides.pop(key) for key in _ROPE_BLOCKS + _MODELS_OWN if key in overrides}
    merged = _merged(config, overrides)
    return _with_rope(merged, rope) if rope else merged


def _merged(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The overridden keys come last, since of an option's two names the later one counts."""
    merged = {key: value for key, value in values.items() if key not in overrides}
    for key, value in overrides.items():
        if isinstance(value, Mapping) and isinstance(values.get(key), Mapping):
            merged[key] = _merged(values[key], value)
        elif value is not None:
            merged[key] = value
    return merged


def _with_rope(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Take the spelling of transformers 4 or 5, and write the one that the file has."""
    if isinstance(by_type := config.get("rope_parameters"), Mapping) and _FULL in by_type:
        return _with_rope_by_layer_type(config, overrides)
    own, given = _rope_options(config), _rope_options(overrides)
    own = {key: value for key, value in own.items() if value is not None}
    is_removed = any(key in overrides and not overrides[key] for key in _ROPE_BLOCKS)
    if is_removed or given.get("rope_type", own.get("rope_type")) != own.get("rope_type"):
        own = {key: own[key] for key in _MODELS_OWN if key in own}
    rope = _merged(own, given)
    if _ORIGINAL in config and given.get(_ORIGINAL):  # Phi-3 keeps it outside, where it would win.
        config = config | {_ORIGINAL: given[_ORIGINAL]}
    rest = {key: value for key, value in config.items() if key not in _ROPE_BLOCKS + _MODELS_OWN}
    if config.get("rope_parameters"):
        return rest | {"rope_parameters": {"rope_type": "default"} | rope}
    rest |= {key: rope.pop(key) for key in _MODELS_OWN if key in rope}
    return rest | ({"rope_scaling": rope} if rope else {})


def _with_rope_by_layer_type(
    config: dict[str, Any], overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """An option that names no type of layer is for full attention, as in transformers."""
    by_type, overrides = dict(config["rope_parameters"]), dict(overrides)
    given = overrides.get("rope_parameters")
    if isinstance(given, Mapping) and (named := [kind for kind in given if kind in by_type]):
        for kind in named:
            own = {"rope_parameters": by_type[kind] or {"rope_type": "default"}}
            by_type[kind] = _with_rope(own, {"rope_parameters": given[kind]})["rope_parameters"]
        overrides["rope_parameters"] = {key: given[key] for key in given if key not in named}
        if not overrides["rope_parameters"]:
            del overrides["rope_parameters"]
    full = config | {"rope_parameters": by_type[_FULL] or {"rope_type": "default"}}
    full = _with_rope(full, overrides)
    return full | {"rope_parameters": by_type | {_FULL: full["rope_parameters"]}}


def _rope_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """All RoPE options in one flat dict."""
    options: dict[str, Any] = {}
    for name in _ROPE_BLOCKS:
        if not isinstance(block := values.get(name) or {}, Mapping):
            raise ConfigError(f"{name} must be a JSON object, not {block!r:.60}")
        options |= {"rope_type": block["type"]} if "type" in block else {}
        options |= {key: value for key, value in block.items() if key != "type"}
    outside = (key for key in _MODELS_OWN if key in values)
    return options | {k: values[k] for k in outside if values[k] is not None or k not in options}
