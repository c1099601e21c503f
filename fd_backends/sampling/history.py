"""The tokens that a sequence's penalties apply to, kept up to date one token at a time."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from fd_backends.contract import Floats, Ints


class History:
    """Counts the tokens of one sequence, for its repetition, presence and frequency penalties."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(dict.fromkeys(prompt))}
        self._ids = np.array([*self._places, 0], np.int32)
        self._counts = np.zeros(len(self._ids), np.float32)

    def add(self, token: int) -> None:
        """Count one more token of the output."""
        place = self._places.setdefault(token, len(self._places))
        if place == len(self._ids):
            self._ids = np.pad(self._ids, (0, place))
            self._counts = np.pad(self._counts, (0, place))
        self._ids[place] = token
        self._counts[place] += 1

    def row(self) -> tuple[Ints, Floats]:
        """Return each id seen so far, and how often the output has it."""
        return self._ids[: len(self._places)], self._counts[: len(self._places)]
