"""What `generation_config.json` says about sampling and stopping."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import InvalidRequestError, ModelError
from fd_backends.sampling.params import MODEL_DEFAULTS, SamplingParams
from fd_backends.support import checks

logger = logging.getLogger(__name__)

# Options of transformers' `generate` that this engine lacks, and the value at which each is off.
_NOT_APPLIED: Final = {
    "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0,
    "top_h": None,
    "no_repeat_ngram_size": 0, "min_length": 0, "min_new_tokens": 0, "bad_words_ids": None,
    "sequence_bias": None,
    "suppress_tokens": None, "begin_suppress_tokens": None, "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "stop_strings": None, "guidance_scale": 1, "presence_penalty": 0, "frequency_penalty": 0,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True, slots=True)
class Defaults:
    """The values that a request gets from the model if it gives none of its own."""

    sampling: Mapping[str, Any]
    """A value for each of `MODEL_DEFAULTS`."""
    max_new_tokens: int | None
    eos_ids: frozenset[int]


def read_defaults(generation: Mapping[str, Any] | None, config: Mapping[str, Any]) -> Defaults:
    """Read them from `generation_config.json` or, as transformers does, else from `config.json`."""
    source, name = (
        (config, "config.json") if generation is None else (generation, "generation_config.json")
    )
    given = {key: source[key] for key in MODEL_DEFAULTS if source.get(key) is not None}
    if source.get("do_sample") is False:
        given["temperature"] = 0.0
    eos = (
        config.get("eos_token_id") if source.get("eos_token_id") is None else source["eos_token_id"]
    )
    try:
        checked = SamplingParams(**given, max_tokens=source.get("max_new_tokens"))
        eos_ids = [
            checks.integer("eos_token_id", id_, 0)
            for id_ in checks.items("eos_token_id", [eos] if isinstance(eos, int) else eos, 1024)
        ]
    except InvalidRequestError as error:
        raise ModelError(f"{name} is not valid: {error}") from None
    if unapplied := [
        key for key, off in _NOT_APPLIED.items() if source.get(key) not in (None, off, [])
    ]:
        logger.warning(
            "%s sets %s, which this engine does not take from it", name, ", ".join(unapplied)
        )
    return Defaults(
        sampling=MODEL_DEFAULTS | {key: getattr(checked, key) for key in given},
        max_new_tokens=checked.max_tokens,
        eos_ids=frozenset(eos_ids),
    )
