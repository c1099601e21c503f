"""`SamplingParams`. What needs the model to be checked is checked when a request is prepared."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Final, Literal, TypeVar, get_args

from typing_extensions import Self

from fd_backends.contract import InvalidRequestError
from fd_backends.guided import GuidedDecodingParams
from fd_backends.sampling.hooks import HookSpec
from fd_backends.support import checks

LogprobsMode = Literal[
    "raw_logprobs", "temperature_logprobs", "processed_logprobs", "raw_logits", "processed_logits"
]

# Within these bounds no finite logit of a real model overflows float32.
_MIN_TEMPERATURE: Final = 1e-20
_MAX_BIAS: Final = 1e4
_MAX_IDS: Final = 1 << 20
# These bound what a sample adds to each step.
_MAX_BIASES: Final = 4096
_MAX_BAD_WORDS: Final = 4096
_MAX_STOP_IDS: Final = 1024
_MAX_STOP_STRINGS: Final = 128
_MAX_STRING_CHARACTERS: Final = 256


_T = TypeVar("_T")
_Params = TypeVar("_Params", bound="SamplingParams")


def _assignable(kind: type[_T]) -> type[_T]:
    """Let a field be assigned, with its own check. Frozen dataclasses can still derive from it."""

    def assign(self: _T, name: str, value: Any) -> None:
        if name not in _CHECKS:
            raise AttributeError(f"{type(self).__name__} has no field {name!r} to assign")
        object.__setattr__(self, name, _checked(name, value))

    kind.__setattr__ = assign  # type: ignore[assignment, method-assign]
    return kind


@_assignable
@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingParams:
    """The settings for continuing one prompt. docs/sampling.md defines each step.

    The defaults leave the model's distribution as it is. Set `temperature`, `top_p`, `top_k`,
    `min_p` or `repetition_penalty` to None to take it from the model's `generation_config.json`.

    Fields may be assigned. That changes no request that has been made already.
    """

    n: int = 1
    """How many samples to draw."""
    max_tokens: int | None = 16
    """0 only scores the prompt. None runs to the model's `max_new_tokens` or the context's end."""
    min_tokens: int = 0
    """No stop token is drawn, and no stop string counts, until this many tokens are out."""
    temperature: float | None = 1.0
    """0 is a true argmax."""
    top_p: float | None = 1.0
    top_k: int | None = 0
    """0, -1 and values past the vocabulary keep every token."""
    min_p: float | None = 0.0
    repetition_penalty: float | None = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    bad_words: Sequence[str] | None = ()
    allowed_token_ids: Sequence[int] | None = None
    """The only tokens that may be drawn."""
    seed: int | None = None
    """From 0 to 2**64 - 1. As in vLLM, -1 is the same as None."""
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    """The model's own stop tokens do not end the reply. `stop_token_ids` still do."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: Literal[False] = False
    """Only False is accepted, since a reply's text is its tokens' bytes with nothing added."""
    detokenize: bool = True
    """If False, a reply has its token ids and no text."""
    truncate_prompt_tokens: int | None = None
    """Keep only so many of the prompt's last tokens. -1 keeps what fits beside `max_tokens`."""
    logprobs: int | None = None
    """Report each drawn token and this many top ones. -1 is the whole vocabulary."""
    prompt_logprobs: int | None = None
    """The same for each prompt token."""
    logprobs_mode: LogprobsMode | None = None
    """By default, the engine's option of this name."""
    entropy: bool = False
    """Report each step's entropy; with `prompt_logprobs`, the prompt's too."""
    guided_decoding: GuidedDecodingParams | None = None
    structured_outputs: GuidedDecodingParams | None = None
    """vLLM's name for `guided_decoding`. Only one of the two may be set."""
    enable_thinking: bool | None = None
    """Whether the reply starts inside the model's thinking. None reads it from the tokens."""
    logits_processors: Sequence[HookSpec] | None = ()
    """Each is a processor, the name of an installed one, or (name, keyword arguments)."""
    observers: Sequence[HookSpec] | None = ()
    return_routed_experts: bool = False
    """Report the experts that each token was sent to, in `CompletionOutput.routed_experts`."""
    return_sampling_mask: bool = False
    """Report the tokens that each draw chose among, in `CompletionOutput.sampling_mask`."""

    def __post_init__(self) -> None:
        for name in _CHECKS:
            object.__setattr__(self, name, _checked(name, getattr(self, name)))
        _check_together(self)

    def clone(self) -> Self:
        """Return a copy that can be changed on its own. Hooks are shared, and not copied."""
        copy = _shallow_copy(self)
        object.__setattr__(copy, "logit_bias", self.logit_bias and dict(self.logit_bias))
        return copy


def settled(params: SamplingParams, usual_mode: LogprobsMode) -> SamplingParams:
    """The copy that a request keeps, with its mode chosen and its constraint in `guided_decoding`.

    Raises `InvalidRequestError` if assignments have left its fields at odds with each other.
    """
    _check_together(copy := _shallow_copy(params))
    if copy.logprobs_mode is None:
        object.__setattr__(copy, "logprobs_mode", usual_mode)
    object.__setattr__(copy, "guided_decoding", copy.guided_decoding or copy.structured_outputs)
    object.__setattr__(copy, "structured_outputs", None)
    return copy


def _shallow_copy(params: _Params) -> _Params:
    """`copy.copy` would check every field again, for each of a call's prompts."""
    copy = object.__new__(type(params))
    for field in fields(params):
        object.__setattr__(copy, field.name, getattr(params, field.name))
    return copy


def _checked(name: str, value: Any) -> Any:
    return None if value is None and name in _OPTIONAL else _CHECKS[name](name, value)


def _check_together(params: SamplingParams) -> None:
    if params.max_tokens is not None and params.min_tokens > params.max_tokens:
        raise InvalidRequestError(
            "min_tokens", f"{params.min_tokens} exceeds max_tokens={params.max_tokens}"
        )
    if params.guided_decoding and params.structured_outputs:
        raise InvalidRequestError("structured_outputs", "cannot be combined with guided_decoding")
    if params.stop and not params.detokenize:
        raise InvalidRequestError("stop", "is looked for in the text, so it needs detokenize=True")
    if params.max_tokens == 0:
        if params.n > 1:
            raise InvalidRequestError("n", "must be 1 when max_tokens=0 draws nothing")
        for name in ("guided_decoding", "structured_outputs"):
            if getattr(params, name):
                raise InvalidRequestError(name, "has nothing to guide when max_tokens=0")


def _temperature(field: str, value: Any) -> float:
    if 0 < (temperature := checks.number(field, value, 0, 1e6)) < _MIN_TEMPERATURE:
        raise checks.refuse(field, f"0 or at least {_MIN_TEMPERATURE}", value)
    return temperature


def _seed(field: str, value: Any) -> int | None:
    return None if (seed := checks.integer(field, value, -1, 2**64 - 1)) == -1 else seed


def _logit_bias(field: str, value: Any) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise checks.refuse(field, "a dict from token id to bias", value)
    return {
        checks.integer(field, token, 0): checks.number(field, bias, -_MAX_BIAS, _MAX_BIAS)
        for token, bias in checks.items(field, value.items(), _MAX_BIASES)
    }


def _strings(field: str, value: Any, most: int) -> tuple[str, ...]:
    strings = tuple(
        checks.text(field, item)
        for item in checks.items(field, [value] if isinstance(value, str) else value, most)
    )
    if any(len(string) > _MAX_STRING_CHARACTERS for string in strings):
        raise InvalidRequestError(
            field, f"an entry is longer than {_MAX_STRING_CHARACTERS:,} characters"
        )
    return strings


def _token_ids(field: str, value: Any, most: int = _MAX_IDS) -> tuple[int, ...]:
    return tuple(checks.integer(field, token, 0) for token in checks.items(field, value, most))


def _allowed_ids(field: str, value: Any) -> tuple[int, ...]:
    if not (ids := _token_ids(field, value)):
        raise InvalidRequestError(field, "is empty, so no token could be drawn")
    return ids


def _kept_tokens(field: str, value: Any) -> int:
    if (count := checks.integer(field, value, -1)) == 0:
        raise checks.refuse(field, "-1, or an integer of at least 1", value)
    return count


def _no_spaces(field: str, value: Any) -> bool:
    if checks.boolean(field, value):
        raise InvalidRequestError(field, "must be False: nothing is added to a reply's text")
    return False


def _guided(field: str, value: Any) -> GuidedDecodingParams:
    if not isinstance(value, GuidedDecodingParams):
        raise checks.refuse(field, "a GuidedDecodingParams or a StructuredOutputsParams", value)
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
    "bad_words": partial(_strings, most=_MAX_BAD_WORDS),
    "seed": _seed,
    "stop": partial(_strings, most=_MAX_STOP_STRINGS),
    "stop_token_ids": partial(_token_ids, most=_MAX_STOP_IDS),
    "ignore_eos": checks.boolean,
    "include_stop_str_in_output": checks.boolean,
    "skip_special_tokens": checks.boolean,
    "logprobs": partial(checks.integer, low=-1),
    "prompt_logprobs": partial(checks.integer, low=-1),
    "logprobs_mode": partial(checks.one_of, choices=get_args(LogprobsMode)),
    "entropy": checks.boolean,
    "return_routed_experts": checks.boolean,
    "return_sampling_mask": checks.boolean,
    "guided_decoding": _guided,
    "structured_outputs": _guided,
    "allowed_token_ids": _allowed_ids,
    "spaces_between_special_tokens": _no_spaces,
    "detokenize": checks.boolean,
    "truncate_prompt_tokens": _kept_tokens,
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
    "guided_decoding", "structured_outputs", "enable_thinking", "allowed_token_ids",
    "truncate_prompt_tokens", "logprobs_mode",
}  # fmt: skip
