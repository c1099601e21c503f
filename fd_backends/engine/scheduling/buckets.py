"""`RowBuckets`: fitting steps to the sizes that a backend with static shapes pads them to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Final

from fd_backends.engine.scheduling.step import Chunk

_MIN_SAVED_ROWS: Final = 32  # One more step reads all the weights again, so it must save this many.


def padded_rows(sizes: Sequence[int], rows: int) -> int:
    """Return the smallest of some rising sizes that holds the rows, or `rows` if none does."""
    return next((size for size in sizes if size >= rows), rows)


class RowBuckets:
    """Cuts prefills so that a step fills a bucket, and counts the rows that are padding anyway."""

    def __init__(self, sizes: Sequence[int], max_rows: int) -> None:
        """`sizes` are `Buckets.tokens`. With none, no step is padded."""
        self.sizes, self._max_rows = sizes, max_rows
        self.num_rows = self.num_padding_rows = 0
        """Of all steps so far. The first count includes the second."""

    def count(self, rows: int) -> None:
        """Note a step of so many real rows."""
        padded = padded_rows(self.sizes, rows) if self.sizes else rows
        self.num_rows += padded
        self.num_padding_rows += padded - rows

    def fit(self, chunks: list[Chunk]) -> None:
        """Cut the newest prefills until the step fills the bucket below its own, if that pays.

        The rows that are put off join the next step's decoding rows. If the step is as large as
        allowed, more are waiting anyway, and they cause no padding there. Every chunk keeps a row.
        """
        rows = sum(chunk.end - chunk.start for chunk in chunks)
        below = max((size for size in self.sizes if size <= rows), default=0)
        if not (excess := rows - below) or below < len(chunks):
            return
        decoding = sum(chunk.end - chunk.start == 1 for chunk in chunks)
        later = excess if rows == self._max_rows else padded_rows(self.sizes, excess + decoding)
        if padded_rows(self.sizes, rows) - below - later < _MIN_SAVED_ROWS:
            return
        for chunk in reversed(chunks):
            if cut := min(excess, chunk.end - chunk.start - 1):
                chunk.sequence.num_computed = chunk.end = chunk.end - cut
                chunk.samples = False
                excess -= cut
