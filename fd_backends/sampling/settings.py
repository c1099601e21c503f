"""A request's `SamplingParams`, resolved against the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from fd_backends.contract import Floats, Ints
from fd_backends.sampling.channels import Channels
from fd_backends.sampling.hooks import Observer, Processor, RowProcessor
from fd_backends.sampling.params import LogprobsMode
from fd_backends.sampling.thinking import Phase, ThinkingMarks


class RowQuery(NamedTuple):
    """One row of a `LogprobQuery`."""

    temperature: float
    normalize: bool
    top_k: int
    entropy: bool

    @classmethod
    def in_mode(cls, mode: LogprobsMode, temperature: float, top_k: int, entropy: bool) -> RowQuery:
        """The query that gives a request's `logprobs_mode`."""
        divisor = (temperature or 1.0) if mode == "temperature_logprobs" else 1.0
        return cls(divisor, mode.endswith("logprobs"), top_k, entropy)

    def answers(self, other: RowQuery) -> bool:
        """Whether this query's answer holds the other's."""
        return self[:2] == other[:2] and self.top_k >= other.top_k and self.entropy >= other.entropy


@dataclass(frozen=True, kw_only=True, slots=True)
class Settings:
    """What all samples of a request share."""

    vocab_size: int
    seed: int
    temperature: float
    min_p: float
    top_k: int
    top_p: float
    penalties: tuple[float, float, float] | None
    """Repetition, presence and frequency."""
    penalized_prompt_ids: Ints
    """The distinct ids of the prompt, sorted, if there is a repetition penalty."""
    logit_bias: tuple[Ints, Floats] | None
    bad_words: Mapping[int, Mapping[tuple[int, ...], Ints]]
    """By length, the starts of banned token sequences, and the tokens that would complete them."""
    stop_ids: frozenset[int]
    stop_array: Ints
    min_tokens: int
    ignored_eos: Ints
    """Under a grammar, `ignore_eos` holds these stop ids back until nothing else is allowed."""
    query: RowQuery | None
    asks_processed: bool
    thinking_marks: ThinkingMarks
    first_phase: Phase
    processors: tuple[Processor | RowProcessor, ...]
    observers: tuple[Observer, ...]
    allowed_mask: Ints | None = None
    """The mask of `allowed_token_ids`."""
    max_survivors: int = 0
    """With `return_sampling_mask`, the most tokens that its filters can leave. Otherwise 0."""
    channels: Channels | None = None
    """Set if the reply is in harmony, and its answer follows a header that no grammar covers."""
    text_markers: frozenset[int] = frozenset()
    """The special tokens that its tool calls or thinking marks hold. They count as text."""
    masked_markers: frozenset[int] = frozenset()
    """The other special tokens that have bytes in the grammars' vocabulary. No mask allows them."""
