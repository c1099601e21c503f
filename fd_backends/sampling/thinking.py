"""Whether a model is thinking, followed through its start and end tokens."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass
from enum import Enum, auto


class Phase(Enum):
    """Whether a reasoning model is still thinking, or has gone on to its answer."""

    UNDECIDED = auto()
    """The first token decides: some models open their thinking themselves."""
    THINKING = auto()
    ANSWERING = auto()


@dataclass(frozen=True, kw_only=True, slots=True)
class ThinkingTokens:
    """The tokens that start and end a model's thinking. Each is None if the model lacks it."""

    start: int | None = None
    end: int | None = None

    def first_phase(
        self, prompt: Sequence[int], special: Container[int], enabled: bool | None
    ) -> Phase:
        """Return the phase in which a reply starts, from `enabled` or else from the prompt.

        A marker counts only in the prompt's last turn, which no special token follows.
        """
        if enabled is not None:
            return Phase.THINKING if enabled else Phase.ANSWERING
        if self.end is None:
            return Phase.ANSWERING
        for token in reversed(prompt):
            if token in (self.start, self.end):
                return Phase.THINKING if token == self.start else Phase.ANSWERING
            if token in special:
                break
        return Phase.ANSWERING if self.start is None else Phase.UNDECIDED

    def next_phase(self, phase: Phase, token: int) -> Phase:
        """Return the phase that follows once `token` has been drawn."""
        if phase is Phase.UNDECIDED:
            return Phase.THINKING if token == self.start else Phase.ANSWERING
        return Phase.ANSWERING if token == self.end else phase
