"""Paged attention as dense batches, for frameworks that can only gather and multiply."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fd_backends.contract import BatchLayout, Ints


@dataclass(frozen=True, kw_only=True, slots=True)
class GatherGroup:
    """B sequences with Q rows each, and the L slots that hold their positions 0 to L - 1."""

    rows: Ints
    """[B, Q]"""
    positions: Ints
    """[B, Q]"""
    slots: Ints
    """[B, L]. A shorter sequence repeats its last slot: a masked NaN would still spread."""


def gather_groups(
    layout: BatchLayout, block_size: int, *, max_slots: int, max_scores: int
) -> Iterator[GatherGroup]:
    """Batch the decoding sequences by length, and cut each prefill into runs of rows.

    A group has at most `max_slots` slots and `max_scores` query-key pairs, or else a single row.
    """

    def group(sequences: Ints, rows: Ints) -> GatherGroup:
        positions = layout.positions[rows]
        past = np.minimum(np.arange(positions.max() + 1, dtype=np.int32), positions[:, -1:])
        blocks = layout.block_tables[sequences[:, None], past // block_size]
        return GatherGroup(
            rows=rows, positions=positions, slots=blocks * block_size + past % block_size
        )

    counts = np.diff(layout.query_starts)
    longest_first = np.argsort(-layout.seq_lens, kind="stable").astype(np.int32)
    decoding = longest_first[counts[longest_first] == 1]
    while len(decoding):
        batch, decoding = np.split(
            decoding, [max(1, max_slots // int(layout.seq_lens[decoding[0]]))]
        )
        yield group(batch, layout.query_starts[batch, None])
    for sequence in np.flatnonzero(counts > 1):
        first, end = layout.query_starts[sequence : sequence + 2]
        run = max(1, max_scores // int(layout.seq_lens[sequence]))
        for start in range(first, end, run):
            yield group(
                np.array([sequence], np.int32),
                np.arange(start, min(start + run, end), dtype=np.int32)[None],
            )
