"""The fields that chat and completions share, read into `SamplingParams`' arguments."""

from __future__ import annotations

from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.engine.entrypoints.translation import processors_for
from fd_backends.server.protocol.generation import GenerationRequest
from fd_backends.support import checks

_SAME_NAME: Final = (
    "min_tokens", "presence_penalty", "frequency_penalty", "bad_words", "stop", "stop_token_ids",
    "ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "prompt_logprobs", "entropy",
    "n", "return_routed_experts",
)  # fmt: skip
_MODEL_DECIDES: Final = (
    "max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty",
)  # fmt: skip
"""For these, None is passed on, and asks for the model's default."""


def token_ids(field: str, value: list[int] | None, vocab_size: int) -> list[int]:
    """Check that a field's token ids are in the vocabulary. An unset field gives none."""
    return [*checks.token_ids(field, checks.items(field, value, 1 << 22), vocab_size)]


def _logit_bias(body: GenerationRequest) -> dict[int, Any] | None:
    nested = body.logits_processors_args
    if nested is None or nested.logit_bias is None:
        return body.logit_bias
    if body.logit_bias is not None:
        raise InvalidRequestError("logit_bias", "stands in logits_processors_args too")
    return nested.logit_bias


def read_sampling(body: GenerationRequest, vocab_size: int) -> dict[str, Any]:
    """Translate the request's sampling fields into keyword arguments for `SamplingParams`."""
    sampling = {name: value for name in _SAME_NAME if (value := getattr(body, name)) is not None}
    sampling |= {name: getattr(body, name) for name in _MODEL_DECIDES}
    if body.best_of not in (1, body.n):
        raise InvalidRequestError("best_of", "must be 1 or equal n on this server")
    if body.seed is not None and body.seed != -1:
        sampling["seed"] = body.seed % 2**64  # OpenAI's seeds are signed, and vLLM's -1 means none.
    scaled = "temperature_logprobs" if body.temp_scaled_logprobs else None
    sampling["logprobs_mode"] = body.logprobs_mode or scaled
    if scaled and sampling["logprobs_mode"] != scaled:
        raise InvalidRequestError("temp_scaled_logprobs", "contradicts logprobs_mode")
    sampling["logit_bias"] = _logit_bias(body)
    allowed = token_ids("allowed_token_ids", body.allowed_token_ids, vocab_size)
    sampling["allowed_token_ids"] = set(allowed) or None
    sampling["logits_processors"] = processors_for(
        body.bad_words_token_ids, body.reasoning_max_tokens, vocab_size
    )
    return sampling
