"""Sampling hooks. They run in the engine, on the host, so one hook serves every backend.

A hook object may serve many sequences at once. What it remembers belongs in `SequenceView.state`.
A hook that raises ends its own sequence with `finish_reason="error"`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

from fd_backends.contract import Floats


class SequenceView(Protocol):
    """One sample of one request, as a hook sees it."""

    @property
    def prompt_token_ids(self) -> Sequence[int]:
        """The tokens of the prompt."""

    @property
    def output_token_ids(self) -> Sequence[int]:
        """The tokens drawn so far. It is read-only, and grows with the reply."""

    @property
    def index(self) -> int:
        """Which of the request's `n` samples this is."""

    @property
    def vocab_size(self) -> int:
        """The width of the logits."""

    @property
    def end_of_thinking_id(self) -> int | None:
        """The token that ends the model's thinking, or None if it has no mark for that.

        If the mark takes several tokens, this is the one that must come next.
        """

    @property
    def thinking_tokens(self) -> int | None:
        """How many tokens the model has drawn while thinking, or None if it isn't thinking now."""

    @property
    def state(self) -> dict[str, Any]:
        """This hook's own notes about this sequence."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Edits:
    """Sparse changes to the next token's logits. The device applies them."""

    bias: Mapping[int, float] | None = None
    """Added to these tokens' logits."""
    ban: Collection[int] | None = None
    """These tokens cannot be drawn."""
    allow: Collection[int] | None = None
    """Only these tokens can be drawn."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SampledToken:
    """One drawn token, described in the request's `logprobs_mode`."""

    token_id: int
    logprob: float
    rank: int
    entropy: float
    top: tuple[tuple[int, float], ...]
    """The (id, logprob) of as many top tokens as the request's `logprobs` asks for."""


class _Hook(ABC):  # noqa: B024  Each subclass has its own abstract method.
    """The base of processors and observers, which gives them all a `start` method."""

    def start(self, sequence: SequenceView) -> None:
        """Prepare for a sequence, once and before it is queued. Raising refuses the request."""


class Processor(_Hook):
    """Changes a few logits. Called once for each token to be drawn."""

    @abstractmethod
    def edits(self, sequence: SequenceView) -> Edits | None:
        """Return the changes for the next token, or None for none."""


class RowProcessor(_Hook):
    """Rewrites the whole row of logits, which costs a trip to the host for each token."""

    @abstractmethod
    def process(self, sequence: SequenceView, logits: Floats) -> Floats:
        """Return float32 [vocab_size]. `logits` is the hook's own, and may be changed in place."""


class Observer(_Hook):
    """Watches a sequence, and cannot change it."""

    @property
    def name(self) -> str:
        """The key of its result in `CompletionOutput.observations`."""
        return type(self).__name__

    @abstractmethod
    def observe(self, sequence: SequenceView, token: SampledToken) -> None:
        """Take note of a drawn token, which `sequence` already holds.

        It is called once for each.
        """

    def result(self, sequence: SequenceView) -> Any:
        """Return what to report in `CompletionOutput.observations` when the sequence ends."""
        return None


Hook: TypeAlias = Processor | RowProcessor | Observer
HookSpec: TypeAlias = Hook | str | tuple[str, Mapping[str, Any]]
