"""The tokens that a sequence's penalties apply to, kept up to date one token at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fd_backends.contract import Floats, Ints


class History:
    """Counts the tokens of one sequence, for its repetition, presence and frequency penalties."""

    def __init__(self, prompt_ids: Ints) -> None:
        """`prompt_ids` are sorted and distinct. No Python statement runs for each of them."""
        self._prompt_ids = prompt_ids
        self._size = len(prompt_ids)
        self._places: dict[int, int] = {}
        """Where each token of the output stands in `_ids`."""
        self._ids = np.append(prompt_ids, np.int32(0))
        self._counts = np.zeros(len(self._ids), np.float32)

    def _find(self, token: int) -> int | None:
        if token in self._places:
            return self._places[token]
        prompt_ids = self._prompt_ids
        place = int(prompt_ids.searchsorted(np.int32(token))) if len(prompt_ids) else 0
        return place if place < len(prompt_ids) and prompt_ids[place] == token else None

    def add(self, token: int) -> None:
        """Count one more token of the output."""
        if (place := self._find(token)) is None:
            place, self._size = self._size, self._size + 1
            if place == len(self._ids):
                more = np.zeros(len(self._places) + 64, np.int32)
                self._ids = np.append(self._ids, more)
                self._counts = np.append(self._counts, more.astype(np.float32))
            self._ids[place] = token
        self._places[token] = place
        self._counts[place] += 1

    def row(self, drafts: Sequence[int] = ()) -> tuple[Ints, Floats]:
        """Return each id seen so far, and how often the output has it if these drafts follow."""
        ids, counts = self._ids[: self._size], self._counts[: self._size]
        if not drafts:
            return ids, counts
        places = {token: self._find(token) for token in drafts}
        new = [token for token, place in places.items() if place is None]
        counts = np.concatenate([counts, np.zeros(len(new), np.float32)])
        for token in drafts:
            counts[len(ids) + new.index(token) if token in new else places[token]] += 1
        return np.concatenate([ids, np.array(new, np.int32)]), counts
