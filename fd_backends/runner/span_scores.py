"""Gathering a span's scores from the slices in which they are made."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Download, Scores


class SpanScores:
    """Each slice is fetched once the next is under way, into arrays that are made up front.

    Small results kept from every slice would pin the freed logits between them in the C heap: that
    took gigabytes on a long prompt.
    """

    def __init__(self, rows: int, width: int) -> None:
        self._scores = Scores[NDArray[Any]](
            logprobs=np.empty(rows, np.float32),
            ranks=np.empty(rows, np.int32),
            top_ids=np.empty((rows, width), np.int32),
            top_logprobs=np.empty((rows, width), np.float32),
            entropy=np.empty(rows, np.float32),
        )
        self._pending: tuple[slice, Download] | None = None

    def add(self, rows: slice, download: Download) -> None:
        self.wait()
        self._pending = rows, download

    def wait(self) -> Scores[NDArray[Any]]:
        if self._pending:
            (rows, download), self._pending = self._pending, None
            for whole, part in zip(self._scores, download(), strict=True):
                whole[rows] = part
        return self._scores
