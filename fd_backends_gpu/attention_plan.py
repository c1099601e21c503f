"""A step's attention, cut into jobs on the host.

A job is eight int32: its first row, its number of rows (0 for padding), the first row's position,
the offset of its block table, the first and the end of its keys, and its first part or -1. A job
with a part leaves an unfinished softmax there. A merge (row, first part, parts) then finishes it.
"""

from __future__ import annotations

from typing import Any, Final, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import BatchLayout, Ints
from fd_backends_gpu.tiles import Tiles

_Indices: TypeAlias = NDArray[np.signedinteger[Any]]
_PROGRAMS_PER_PROCESSOR: Final = 8
_MIN_KEYS: Final = 128  # A shorter job spends its time on starting and merging.
_MAX_FIXED_PARTS: Final = 2048  # Rows past this merge their splits themselves, to the same bits.


class Jobs(NamedTuple):
    """A step's attention, as the tables of jobs that the kernels read.

    The shapes of `decode` and `merges` depend only on the number of decoding sequences.
    """

    decode: Ints
    merges: Ints
    prefill: Ints
    parts: int


def spare_jobs(tiles: Tiles, kv_heads: int) -> int:
    """Return how many more decode jobs than rows there may be, so one row can fill the chip."""
    return -(-tiles.processors * _PROGRAMS_PER_PROCESSOR // kv_heads)


def may_split(length: int) -> bool:
    """Tell whether a decoding row with this many keys can ever be cut into parts."""
    return length > _MIN_KEYS


def plan_jobs(layout: BatchLayout, tiles: Tiles, kv_heads: int, head_dim: int) -> Jobs:
    """Cut a step's attention into jobs, so that every processor of the GPU has work."""
    counts = layout.query_starts[1:] - layout.query_starts[:-1]
    spare = spare_jobs(tiles, kv_heads)
    parts = _MAX_FIXED_PARTS if tiles.split else 2 * spare
    granule = tiles.split or tiles.attention(head_dim, prefill=False).keys
    decode, merges = _decode(layout, np.flatnonzero(counts == 1), spare, granule, tiles.split)
    rows = tiles.attention(head_dim, prefill=True).rows
    return Jobs(decode, merges, _prefill(layout, np.flatnonzero(counts > 1), rows), parts)


def _numbered(counts: _Indices) -> tuple[_Indices, _Indices]:
    """For `counts.sum()` items: whose each one is, and its number among that owner's."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _longest_first(size: int, *columns: _Indices | int) -> Ints:
    """The processors take jobs in order, and so end at about the same time."""
    jobs = np.zeros((size, 8), np.int32)
    used = jobs[: np.size(columns[0])]
    for number, column in enumerate(columns):
        used[:, number] = column
    used[:] = used[np.argsort(used[:, 4] - used[:, 5], kind="stable")]
    return jobs


def _decode(
    layout: BatchLayout, sequences: _Indices, spare: int, granule: int, split: int
) -> tuple[Ints, Ints]:
    """Cut the keys into pieces of about one size, with at most `spare` more jobs than rows."""
    if not len(sequences):
        return np.empty((0, 8), np.int32), np.empty((0, 3), np.int32)
    rows, lengths = layout.query_starts[sequences], layout.seq_lens[sequences]
    pieces = -(-lengths // max(_MIN_KEYS, -(-int(lengths.sum()) // spare)))
    sizes = -(-lengths // (pieces * granule)) * granule
    parts = np.where(sizes < lengths, -(-lengths // (split or sizes)), 0)
    if split:
        whole = np.cumsum(parts) > _MAX_FIXED_PARTS
        parts[whole], sizes[whole] = 0, lengths[whole]
    first_parts = np.cumsum(parts) - parts
    owners, numbers = _numbered(-(-lengths // sizes))
    starts = numbers * sizes[owners]
    jobs = _longest_first(
        len(sequences) + spare,
        rows[owners],
        1,
        lengths[owners] - 1,
        sequences[owners] * layout.block_tables.shape[1],
        starts,
        np.minimum(starts + sizes[owners], lengths[owners]),
        np.where(parts[owners], first_parts[owners] + (starts // split if split else numbers), -1),
    )
    return jobs, np.stack([rows, first_parts, parts], 1, dtype=np.int32)


def _prefill(layout: BatchLayout, sequences: _Indices, tile_rows: int) -> Ints:
    if not len(sequences):
        return np.empty((0, 8), np.int32)
    firsts, ends = layout.query_starts[sequences], layout.query_starts[sequences + 1]
    owners, numbers = _numbered(-(-(ends - firsts) // tile_rows))
    rows = firsts[owners] + numbers * tile_rows
    counts, positions = np.minimum(tile_rows, ends[owners] - rows), layout.positions[rows]
    tables = sequences[owners] * layout.block_tables.shape[1]
    return _longest_first(len(rows), rows, counts, positions, tables, 0, positions + counts, -1)
