"""A sequence's draft in one step, and the interface of whatever guesses its tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from fd_backends.contract import Ints
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import Chunk


class Guess(NamedTuple):
    """A token that may come next."""

    token: int
    kind: Hashable
    """Guesses of one kind are right about equally often. How often is learned."""
    prior: float
    """The chance that it is right, for as long as nothing has been learned."""


class Draft:
    """The tokens that are guessed to follow a decoding sequence. It grows a token at a time."""

    def __init__(self, chunk: Chunk) -> None:
        self.chunk = chunk
        self.sequence = chunk.sequence
        self.first_position = len(chunk.sequence.output)
        """Where in the output its first token would stand."""
        self.tokens: list[int] = []
        """The tokens that the step verifies."""
        self.states = [chunk.sequence.sampling.without_hooks()]
        """What samples the next token: before the draft, and after each of its tokens."""
        self.masks: list[Ints] = []
        """Under a grammar, the tokens that are allowed in each of those states."""
        self.guesses: list[tuple[Guess, bool]] = []
        """Each guess, and whether the drafter made it. The last may not be worth verifying."""
        self.chance = 1.0
        """The estimated chance that all its tokens are accepted."""


class Drafter(ABC):
    """Guesses the next tokens of sequences."""

    def add(self, samples: list[Sequence]) -> None:
        """Take note of the samples of a new request."""

    @abstractmethod
    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        """Guess the token that follows each draft, or give None."""

    def backlog(self, sequence: Sequence) -> int:
        """How many of a sequence's earlier tokens it must compute before it can guess."""
        return 0
