"""`SamplingParams`. What needs the model to be checked is checked when a request is prepared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal, get_args

from fd_backends.contract import InvalidRequestError
from fd_backends.guided import GuidedDecodingParams
from fd_backends.sampling.hooks import HookSpec
from fd_backends.support import checks

LogprobsMode = Literal[
    "raw_logprobs", "temperature_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
]

# Within these bounds no finite logit of a real model overflows float32.
_LEAST_TEMPERATURE: Final = 1e-20
_MOST_BIAS: Final = 1e4
_MOST_IDS: Final = 1 << 20
_MOST_STOP_CHARACTERS: Final = 4096


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """The settings for continuing one prompt. docs/sampling.md defines each step.

    Where `temperature`, `top_p`, `top_k`, `min_p` or `repetition_penalty` is None, the model's
    `generation_config.json` supplies it; if that is silent too, the step changes nothing.
    """

    n: int = 1
    """How many samples to draw."""
    max_tokens: int | None = 16
    """0 only scores the prompt. None runs to the model's `max_new_tokens` or the context's end."""
    min_tokens: int = 0
    """No stop token is drawn, and no stop string counts, until this many tokens are out."""
    temperature: float | None = None
    """0 is a true argmax."""
    top_p: float | None = None
    top_k: int | None = None
    """0, -1 and values past the vocabulary keep every token."""
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = ()
    seed: int | None = None
    """From 0 to 2**64 - 1."""
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    """The model's own stop tokens do not end the reply. `stop_token_ids` still do."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Report each drawn token and this many top ones. -1 is the whole vocabulary."""
    prompt_logprobs: int | None = None
    """The same for each prompt token."""
    logprobs_mode: LogprobsMode = "raw_logprobs"
    entropy: bool = False
    """Report each step's entropy; with `prompt_logprobs`, the prompt's too."""
    guided_decoding: GuidedDecodingParams | None = None
    enable_thinking: bool | None = None
    """Whether the reply starts inside the model's thinking. None reads it from the tokens."""
    logits_processors: Sequence[HookSpec] | None = ()
    """Each is a processor, the name of an installed one, or (name, keyword arguments)."""
    observers: Sequence[HookSpec] | None = ()
    return_routed_experts: bool = False
    """Report the experts that each token was sent to, in `CompletionOutput.routed_experts`."""

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                object.__setattr__(self, name, check(name, value))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError(
                "min_tokens", f"{self.min_tokens} exceeds max_tokens={self.max_tokens}"
            )
        if self.max_tokens == 0:
            if self.n > 1:
                raise InvalidRequestError("n", "must be 1 when max_tokens=0 draws nothing")
            if self.guided_decoding is not None:
                raise InvalidRequestError(
                    "guided_decoding", "has nothing to guide when max_tokens=0"
                )


def _temperature(field: str, value: Any) -> float:
    if 0 < (temperature := checks.number(field, value, 0, 1e6)) < _LEAST_TEMPERATURE:
        raise checks.refuse(field, f"0 or at least {_LEAST_TEMPERATURE}", value)
    return temperature


def _logit_bias(field: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.refuse(field, "a dict from token id to bias", value)
    return {
        checks.integer(field, token, 0): checks.number(field, bias, -_MOST_BIAS, _MOST_BIAS)
        for token, bias in checks.items(field, value.items(), _MOST_IDS)
    }


def _strings(field: str, value: Any, most: int) -> tuple[str, ...]:
    strings = tuple(
        checks.text(field, item)
        for item in checks.items(field, [value] if isinstance(value, str) else value, most)
    )
    if any(len(string) > _MOST_STOP_CHARACTERS for string in strings):
        raise InvalidRequestError(
            field, f"an entry is longer than {_MOST_STOP_CHARACTERS:,} characters"
        )
    return strings


def _token_ids(field: str, value: Any) -> tuple[int, ...]:
    return tuple(checks.integer(field, token, 0) for token in checks.items(field, value, _MOST_IDS))


def _guided(field: str, value: Any) -> GuidedDecodingParams:
    if not isinstance(value, GuidedDecodingParams):
        raise checks.refuse(field, "a GuidedDecodingParams", value)
    return value


_CHECKS: Final[Mapping[str, Callable[[str, Any], object]]] = {
    "n": partial(checks.integer, low=1, high=16384),
    "max_tokens": partial(checks.integer, low=0),
    "min_tokens": partial(checks.integer, low=0),
    "temperature": _temperature,
    "top_p": partial(checks.number, low=0, high=1),
    "top_k": partial(checks.integer, low=-1),
    "min_p": partial(checks.number, low=0, high=1),
    "repetition_penalty": partial(checks.number, low=1e-4, high=1e4),
    "presence_penalty": partial(checks.number, low=-2, high=2),
    "frequency_penalty": partial(checks.number, low=-2, high=2),
    "logit_bias": _logit_bias,
    "bad_words": partial(_strings, most=10_000),
    "seed": partial(checks.integer, low=0, high=2**64 - 1),
    "stop": partial(_strings, most=256),
    "stop_token_ids": _token_ids,
    "ignore_eos": checks.boolean,
    "include_stop_str_in_output": checks.boolean,
    "skip_special_tokens": checks.boolean,
    "logprobs": partial(checks.integer, low=-1),
    "prompt_logprobs": partial(checks.integer, low=-1),
    "logprobs_mode": partial(checks.one_of, choices=get_args(LogprobsMode)),
    "entropy": checks.boolean,
    "return_routed_experts": checks.boolean,
    "guided_decoding": _guided,
    "enable_thinking": checks.boolean,
    "logits_processors": partial(checks.items, most=64),
    "observers": partial(checks.items, most=64),
}
MODEL_DEFAULTS: Final = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
}
"""The fields that a model may supply, and their values if it doesn't."""
_OPTIONAL: Final = {
    *MODEL_DEFAULTS, "max_tokens", "logit_bias", "seed", "logprobs", "prompt_logprobs",
    "guided_decoding", "enable_thinking",
}  # fmt: skip
