"""The fields that chat and completions share, read into `SamplingParams`' arguments."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.sampling import Edits, Processor, SequenceView
from fd_backends.server.fields import Fields
from fd_backends.server.options import MOST_SAMPLES, ServerOptions
from fd_backends.support import checks

_SAME_NAME: Final = (
    "max_tokens", "min_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty",
    "presence_penalty", "frequency_penalty", "bad_words", "stop", "stop_token_ids", "ignore_eos",
    "include_stop_str_in_output", "skip_special_tokens", "prompt_logprobs", "entropy",
)  # fmt: skip
WITHOUT_EFFECT: Final = (
    "model", "user", "store", "metadata", "service_tier", "parallel_tool_calls",
    "include_obfuscation", "safety_identifier", "prompt_cache_key", "prompt_cache_retention",
    "request_id", "trace_context", "max_streaming_response_tokens", "guided_decoding_backend",
    "spaces_between_special_tokens",  # A reply's text is its tokens' bytes, with none added.
)  # fmt: skip
NEUTRAL: Final[dict[str, object]] = {
    "use_beam_search": False, "length_penalty": 1, "priority": 0, "modalities": ["text"],
    "include_reasoning": True, "collect_metrics": False,
    "top_p_normalized_logprobs": False, "include_draft_logprobs": False,
    "truncate_prompt_tokens": -1,  # No prompt that fits is cut, and any other is refused.
}  # fmt: skip


class _Limit(Processor):
    def __init__(self, edits: Edits) -> None:
        self._edits = edits

    def edits(self, sequence: SequenceView) -> Edits:
        return self._edits


def token_ids(field: str, value: Any, vocab_size: int) -> list[int]:
    return [*checks.token_ids(field, checks.items(field, value, 1 << 22), vocab_size)]


def _logit_bias(body: Fields) -> dict[int, Any] | None:
    nested = body.object("logits_processors_args")
    given = [fields.take("logit_bias") for fields in (body, nested) if "logit_bias" in fields]
    nested.finish()
    if len(given) > 1:
        raise InvalidRequestError("logit_bias", "stands in logits_processors_args too")
    if not given:
        return None
    try:
        return {int(token): bias for token, bias in given[0].items()}
    except (AttributeError, ValueError):
        raise checks.refuse("logit_bias", "an object from token id to bias", given[0]) from None


def _processors(body: Fields, vocab_size: int) -> Collection[Any]:
    hooks: list[Any] = [
        _Limit(Edits(**{edit: token_ids(field, body.take(field), vocab_size)}))  # type: ignore[arg-type]
        for field, edit in (("allowed_token_ids", "allow"), ("bad_words_token_ids", "ban"))
        if field in body
    ]
    if "reasoning_max_tokens" in body:
        budget = checks.integer("reasoning_max_tokens", body.take("reasoning_max_tokens"), 0)
        hooks.append(("thinking_budget", {"max_tokens": budget}))
    return hooks


def read_sampling(body: Fields, options: ServerOptions, vocab_size: int) -> dict[str, Any]:
    asked = {name: body.take(name) for name in _SAME_NAME if name in body}
    asked["n"] = checks.integer("n", body.take("n", 1), 1, MOST_SAMPLES)
    if body.take("best_of", 1) not in (1, asked["n"]):
        raise InvalidRequestError("best_of", "must be 1 or equal n on this server")
    if (seed := checks.integer("seed", body.take("seed", -1), -(2**63), 2**64 - 1)) != -1:
        asked["seed"] = seed % 2**64  # OpenAI's seeds are signed, and vLLM's -1 means none.
    scaled = "temperature_logprobs" if body.flag("temp_scaled_logprobs") else None
    asked["logprobs_mode"] = body.take("logprobs_mode", scaled or options.logprobs_mode)
    if scaled and asked["logprobs_mode"] != scaled:
        raise InvalidRequestError("temp_scaled_logprobs", "contradicts logprobs_mode")
    asked["logit_bias"] = _logit_bias(body)
    asked["logits_processors"] = _processors(body, vocab_size)
    return asked
