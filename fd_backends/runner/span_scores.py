"""Gathering a span's scores from the slices in which they are made."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from fd_backends.contract import Download, Scores
from fd_backends.contract.sampling import blank_scores


class SpanScores:
    """Collects the scores of one span of a prompt from the slices in which they are computed.

    The arrays are made up front, and slices are fetched into them once more than `waiting_bytes`
    are waiting. On a device, that delay spares the host a wait. In host memory it should be 0:
    small results kept from every slice would pin the freed logits between them in the C heap, which
    is gigabytes on a long prompt.
    """

    def __init__(self, rows: int, width: int, waiting_bytes: int) -> None:
        self._scores = blank_scores(rows, width)
        self._waiting_rows = waiting_bytes // (12 + 8 * width)
        self._pending: list[tuple[slice, Download]] = []

    def add(self, rows: slice, download: Download) -> None:
        """Queue the download of some rows' scores, first fetching earlier ones if too many wait."""
        if self._pending and rows.start - self._pending[0][0].start > self._waiting_rows:
            self.wait()
        self._pending.append((rows, download))

    def wait(self) -> Scores[NDArray[Any]]:
        """Fetch every slice that is still queued, and return the whole span's scores."""
        while self._pending:
            rows, download = self._pending.pop(0)
            for whole, part in zip(self._scores, download(), strict=True):
                whole[rows] = part
        return self._scores
