"""Learning how often each kind of guess is right."""

from __future__ import annotations

from collections.abc import Hashable


class Acceptance:
    """The recent share of right guesses, by their kind.

    It remembers about `memory` of each, and a prior counts as much as `prior_weight` of them.
    """

    def __init__(self, memory: int, prior_weight: float) -> None:
        self._prior_weight = prior_weight
        self._decay = 1 - 1 / memory
        self._counts: dict[Hashable, tuple[float, float]] = {}

    def rate(self, kind: Hashable, prior: float) -> float:
        """The chance that the next guess of a kind is right."""
        right, made = self._counts.get(kind, (0.0, 0.0))
        return (right + self._prior_weight * prior) / (made + self._prior_weight)

    def record(self, kind: Hashable, is_right: bool) -> None:
        """Count one more guess."""
        right, made = self._counts.get(kind, (0.0, 0.0))
        self._counts[kind] = right * self._decay + is_right, made * self._decay + 1
