"""Learning how often each kind of guess is right."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Final

_PRIOR_WEIGHT: Final = 3.0  # A prior counts as much as this many outcomes.


class Acceptance:
    """The recent share of right guesses, by their kind. It remembers about `memory` of each."""

    def __init__(self, memory: int) -> None:
        self._decay = 1 - 1 / memory
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        """The chance that the next guess of a kind is right."""
        right, made = self._counts.get(kind, (0.0, 0.0))
        return (right + _PRIOR_WEIGHT * prior) / (made + _PRIOR_WEIGHT)

    def record(self, kind: Hashable, is_right: bool) -> None:
        """Count one more guess."""
        right, made = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = right * self._decay + is_right, made * self._decay + 1
