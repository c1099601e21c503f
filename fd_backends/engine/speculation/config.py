"""Reading the option `speculative_config`, in FastDeploy's and vLLM's spellings."""

from __future__ import annotations

import os
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

from fd_backends.contract import InvalidRequestError, QuantizationMode
from fd_backends.support import checks

_OPTION: Final = "speculative_config"
_MAX_DRAFTS: Final = 64
_LONGEST_NGRAM: Final = 16
_NGRAM_ALIASES: Final = ("ngram", "ngram_match", "[ngram]")
_KEY_ALIASES: Final = {"prompt_lookup_min": "min_ngram_size", "prompt_lookup_max": "max_ngram_size"}
_COMMON_KEYS: Final = ("method", "num_speculative_tokens", "disable_by_batch_size", "adaptive")
_KEYS_BY_METHOD: Final = {
    "ngram": ("min_ngram_size", "max_ngram_size"),
    "draft_model": ("model", "revision", "quantization", "draft_tensor_parallel_size"),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class SpeculativeConfig:
    """How drafts are made. docs/usage.md describes each field."""

    method: Literal["ngram", "draft_model"]
    num_speculative_tokens: int = 7
    disable_by_batch_size: int | None = None
    adaptive: bool = True
    min_ngram_size: int = 2
    max_ngram_size: int = 5
    model: str = ""
    revision: str | None = None
    quantization: QuantizationMode | None = None


def read_speculative_config(given: Mapping[str, Any]) -> SpeculativeConfig:
    """Check the option's value. Raises `InvalidRequestError`, which names the key at fault."""
    given = {key: value for key, value in given.items() if value is not None}
    method = _method(given)
    if method == "ngram" and given.get("model") in _NGRAM_ALIASES:
        del given["model"]  # vLLM lets `model` name this method.
    known, values = (*_COMMON_KEYS, *_KEYS_BY_METHOD[method]), dict[str, Any]()
    for key, value in (given | {"method": method}).items():
        if (name := _KEY_ALIASES.get(key, key)) not in known:
            raise InvalidRequestError(
                _OPTION, f"the method {method!r} has no key {key!r}; it takes {', '.join(known)}"
            )
        value = _checked(name, f"{_OPTION}.{key}", value)
        if values.setdefault(name, value) != value:
            raise InvalidRequestError(_OPTION, f"gives {name} two values, under its two names")
    values.pop("draft_tensor_parallel_size", None)
    if method == "draft_model" and not values.get("model"):
        raise InvalidRequestError(_OPTION, "the method 'draft_model' needs the key 'model'")
    return SpeculativeConfig(**values | _ngram_sizes(values))


def _method(given: Mapping[str, Any]) -> str:
    model = given.get("model")
    implied = None if model is None else "ngram" if model in _NGRAM_ALIASES else "draft_model"
    if (method := given.get("method", implied)) is None:
        raise InvalidRequestError(_OPTION, "needs the key 'method': 'ngram' or 'draft_model'")
    if method not in (*_NGRAM_ALIASES, "draft_model"):
        raise InvalidRequestError(
            _OPTION, f"the method {method!r:.60} is not supported; use 'ngram' or 'draft_model'"
        )
    return "ngram" if method in _NGRAM_ALIASES else "draft_model"


def _checked(name: str, field: str, value: Any) -> Any:
    match name:
        case "num_speculative_tokens":
            return checks.integer(field, value, 1, _MAX_DRAFTS)
        case "min_ngram_size" | "max_ngram_size":
            return checks.integer(field, value, 1, _LONGEST_NGRAM)
        case "disable_by_batch_size":
            return checks.integer(field, value, 1)
        case "adaptive":
            return checks.boolean(field, value)
        case "quantization":
            return checks.one_of(field, value, typing.get_args(QuantizationMode))
        case "draft_tensor_parallel_size":
            if checks.integer(field, value, 1) != 1:
                raise checks.refuse(field, "1, since the draft model is not sharded", value)
            return 1
    return checks.text(field, os.fspath(value) if isinstance(value, os.PathLike) else value)


def _ngram_sizes(values: Mapping[str, Any]) -> dict[str, Any]:
    """A bound that is left out gives way to the one that is given."""
    usual = SpeculativeConfig(method="ngram")
    low = values.get("min_ngram_size")
    high = values.get("max_ngram_size") or max(usual.max_ngram_size, low or 1)
    if (low := low or min(usual.min_ngram_size, high)) > high:
        raise InvalidRequestError(_OPTION, f"min_ngram_size={low} exceeds max_ngram_size={high}")
    return {"min_ngram_size": low, "max_ngram_size": high}
