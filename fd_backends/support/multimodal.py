"""Finding the text model within a multimodal checkpoint: its options, and its tensors' names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, Final, TypeVar

from fd_backends.errors import ModelError

T = TypeVar("T")

TEXT_CONFIG: Final = "text_config"
_OUTER_KEYS: Final = (
    "architectures", "quantization_config", "compression_config", "quantization",
    "tie_word_embeddings", "torch_dtype", "dtype", "eos_token_id",
)  # fmt: skip
"""The keys beside `text_config` that hold for the text model too. They win over its own."""

PLAIN_PREFIX: Final = "model."
# What each prefix of the decoder's tensors is paired with, in front of `lm_head`.
_HEAD_PREFIXES: Final = {"model.language_model.": "", "language_model.model.": "language_model."}
_HEAD: Final = "lm_head"


def text_options(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json` as that of its text model alone. Any other model's is returned as it is."""
    if (text := config.get(TEXT_CONFIG)) is None:
        return dict(config)
    if not isinstance(text, Mapping):
        raise ModelError(f"{TEXT_CONFIG} must be a JSON object, not {text!r:.60}")
    outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    if outer.keys() & {"dtype", "torch_dtype"}:
        text = {key: text[key] for key in text if key not in ("dtype", "torch_dtype")}
    return {**text, **outer}


def text_name(name: str) -> str:
    """The name that a tensor or module would have in a checkpoint of the text model alone."""
    for prefix, before_head in _HEAD_PREFIXES.items():
        if name.startswith(prefix):
            return PLAIN_PREFIX + name.removeprefix(prefix)
        if name.startswith(before_head + _HEAD):
            name = name.removeprefix(before_head)
    return name


def text_prefix(names: Iterable[str]) -> str:
    """How the names of the decoder's tensors begin, among these."""
    found = (prefix for name in names for prefix in _HEAD_PREFIXES if name.startswith(prefix))
    return next(found, PLAIN_PREFIX)


def with_prefix(name: str, prefix: str) -> str:
    """The reverse of `text_name`, for a model that has this `text_prefix`."""
    if name.startswith(PLAIN_PREFIX):
        return prefix + name.removeprefix(PLAIN_PREFIX)
    return _HEAD_PREFIXES.get(prefix, "") + name if name.startswith(_HEAD) else name


def without_towers(tensors: Mapping[str, T]) -> dict[str, T]:
    """The text model's tensors. A plain model's are all of them."""
    if (prefix := text_prefix(tensors)) == PLAIN_PREFIX:
        return dict(tensors)
    own = prefix, with_prefix(_HEAD, prefix), _HEAD
    return {name: one for name, one in tensors.items() if name.startswith(own)}


def text_tensors(tensors: Mapping[str, T]) -> dict[str, T]:
    """The text model's tensors, by their `text_name`."""
    return {text_name(name): one for name, one in without_towers(tensors).items()}
