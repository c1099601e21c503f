"""The tokens that a sequence's penalties apply to, kept up to date one token at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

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

    def row(self, drafts: Sequence[int] = ()) -> tuple[Ints, Floats]:
        """Return each id seen so far, and how often the output has it if these drafts follow."""
        places = self._places
        ids, counts = self._ids[: len(places)], self._counts[: len(places)]
        if not drafts:
            return ids, counts
        new = [token for token in dict.fromkeys(drafts) if token not in places]
        counts = np.concatenate([counts, np.zeros(len(new), np.float32)])
        for token in drafts:
            counts[places[token] if token in places else len(ids) + new.index(token)] += 1
        return np.concatenate([ids, np.array(new, np.int32)]), counts
