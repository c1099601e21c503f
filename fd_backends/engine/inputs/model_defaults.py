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

_APPLIED: Final = {*MODEL_DEFAULTS, "do_sample", "max_new_tokens", "eos_token_id"}
_WITHOUT_EFFECT_ON_TOKENS: Final = {
    "transformers_version", "_from_model_config", "_commit_hash", "bos_token_id", "pad_token_id",
    "use_cache", "cache_implementation", "compile_config", "disable_compile",
    "return_dict_in_generate", "output_attentions", "output_hidden_states", "output_scores",
    "output_logits",
}  # fmt: skip
# Options of transformers' `generate` that this engine lacks, and the value at which each is off.
_NOT_APPLIED: Final = {
    "num_beams": 1, "num_beam_groups": 1, "num_return_sequences": 1, "length_penalty": 1,
    "diversity_penalty": 0, "early_stopping": False, "typical_p": 1, "epsilon_cutoff": 0,
    "eta_cutoff": 0, "penalty_alpha": 0, "top_h": None, "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "min_length": 0,
    "min_new_tokens": 0, "max_length": None, "max_time": None, "bad_words_ids": None,
    "sequence_bias": None, "suppress_tokens": None, "begin_suppress_tokens": None,
    "forced_bos_token_id": None, "forced_eos_token_id": None, "stop_strings": None,
    "exponential_decay_length_penalty": None, "guidance_scale": 1, "presence_penalty": 0,
    "frequency_penalty": 0, "renormalize_logits": False, "remove_invalid_values": False,
    "token_healing": False,
}  # fmt: skip


@dataclass(frozen=True, kw_only=True, slots=True)
class Defaults:
    """The values that a request gets from the model if it gives none of its own."""

    sampling: Mapping[str, Any]
    """A value for each of `MODEL_DEFAULTS`."""
    max_new_tokens: int | None
    eos_ids: frozenset[int]

    def of_the_model(self) -> dict[str, Any]:
        """Those that differ from the neutral ones, by their names in `SamplingParams`."""
        own = {key: value for key, value in self.sampling.items() if value != MODEL_DEFAULTS[key]}
        return own | ({"max_tokens": self.max_new_tokens} if self.max_new_tokens else {})


def read_defaults(
    generation: Mapping[str, Any] | None, config: Mapping[str, Any], *, only_stop_ids: bool = False
) -> Defaults:
    """Read them from `generation_config.json` or, as transformers does, else from `config.json`.

    Warns of each key that would change what transformers generates, and is not applied here.
    """
    name = "config.json" if generation is None else "generation_config.json"
    if generation is None:
        generation = {key: config[key] for key in config.keys() & {*_APPLIED, *_NOT_APPLIED}}
    eos = generation.get("eos_token_id")
    eos = config.get("eos_token_id") if eos is None else eos
    source = {} if only_stop_ids else generation
    given = {key: source[key] for key in MODEL_DEFAULTS if source.get(key) is not None}
    try:
        if (samples := source.get("do_sample")) is not None and not checks.boolean(
            "do_sample", samples
        ):
            given["temperature"] = 0.0
        checked = SamplingParams(**given, max_tokens=source.get("max_new_tokens"))
        eos_ids = [
            checks.integer("eos_token_id", id_, 0)
            for id_ in checks.items("eos_token_id", [eos] if isinstance(eos, int) else eos, 1024)
        ]
    except InvalidRequestError as error:
        raise ModelError(f"{name} is not valid: {error}") from None
    others = sorted(source.keys() - _APPLIED - _WITHOUT_EFFECT_ON_TOKENS)
    if unapplied := [key for key in others if source[key] not in (None, _NOT_APPLIED.get(key), [])]:
        logger.warning(
            "%s sets %s, which this engine does not take from it", name, ", ".join(unapplied)
        )
    return Defaults(
        sampling=MODEL_DEFAULTS | {key: getattr(checked, key) for key in given},
        max_new_tokens=checked.max_tokens,
        eos_ids=frozenset(eos_ids),
    )
