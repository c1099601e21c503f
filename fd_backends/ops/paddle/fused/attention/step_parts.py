"""A step cut into the parts that different attention kernels take, and their index arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Final, Literal, TypeVar, cast

import numpy as np

from fd_backends.contract import BatchLayout, CacheShape, Ints, Tensor
from fd_backends.kernels import StepFacts
from fd_backends.ops.gather_plan import (
    HostGroup,
    gather_group,
    gather_groups,
    group_arrays,
    padded_length,
)

Kind = Literal["decode", "prompts", "chunks"]
"""Decoding rows; whole prompts; or chunks of prompts, some of which follow a cached prefix."""

_Kept = TypeVar("_Kept")
_MIN_SLOTS: Final = 256


def padded_slot_count(slots: int) -> int:
    """Round a number of slots up, so that a growing context keeps its buffers and graph a while."""
    return max(_MIN_SLOTS, padded_length(slots))


class StepPart:
    """Some of a step's sequences, which one kernel attends to in every layer.

    In a graph the part outlives its step. Its arrays must then keep their shapes, so those may
    depend only on the number of rows, on `facts.longest` and on `slot_capacity`.
    """

    def __init__(
        self,
        upload: Callable[[Sequence[Ints]], list[Tensor]],
        layout: BatchLayout,
        facts: StepFacts,
        slot_capacity: int | None = None,
    ) -> None:
        self.layout = layout
        """Of these sequences alone. Its block ids already skip the cache's spare block."""
        self.facts = facts
        self.slot_capacity = slot_capacity
        """In a graph, a bound on the sum of the sequences' lengths. None outside one."""
        self._upload = upload
        self._uploaded: dict[tuple[Any, ...], list[Tensor]] = {}
        self._kept: dict[Hashable, Any] = {}

    def uploaded(self, make: Callable[..., Sequence[Ints]], *args: Hashable) -> list[Tensor]:
        """Return the arrays of `make(self, *args)` on the device, made once for all layers.

        `make` must be a plain function. In a graph it is called again for each step.
        """
        if (key := (make, *args)) not in self._uploaded:
            self._uploaded[key] = self._upload(make(self, *args))
        return self._uploaded[key]

    def kept(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        """Return a value on the host, made once for all layers. A graph freezes it."""
        if key not in self._kept:
            self._kept[key] = make()
        return cast(_Kept, self._kept[key])

    def refresh(
        self, layout: BatchLayout, overwrite: Callable[[Sequence[Tensor], Sequence[Ints]], None]
    ) -> None:
        """Put another step's arrays into the tensors that a graph has captured."""
        self.layout = layout
        for (make, *args), tensors in self._uploaded.items():
            overwrite(tensors, make(self, *args))

    def block_tables(self) -> Ints:
        """Return the block tables, exactly as wide as `facts.longest` needs."""
        given = self.layout.block_tables
        tables = np.zeros(
            (len(given), -(-self.facts.longest // self.facts.shape.block_size)), np.int32
        )
        tables[:, : given.shape[1]] = given[:, : tables.shape[1]]
        return tables


def kinds_of(layout: BatchLayout, *, join_prefills: bool) -> dict[Kind, Ints]:
    """Sort a step's sequences by the kind of kernel that they need.

    `join_prefills` makes one part of all prefills.

    A single row counts as a prefill if it is its sequence's first or writes nothing, since a paged
    kernel may skip the first kind and write the second.
    """
    firsts, counts = layout.query_starts[:-1], np.diff(layout.query_starts)
    whole = counts == layout.seq_lens
    decoding = (counts == 1) & ~whole & (layout.slot_mapping[firsts] >= 0)
    chunks = ~whole & ~decoding
    if join_prefills and chunks.any():
        whole, chunks = np.zeros_like(whole), ~decoding
    chosen: dict[Kind, Any] = {"decode": decoding, "prompts": whole, "chunks": chunks}
    return {kind: np.flatnonzero(own).astype(np.int32) for kind, own in chosen.items() if own.any()}


def joined_ranges(starts: Ints, counts: Ints) -> Ints:
    """Return each `range(start, start + count)`, end to end."""
    ends = np.cumsum(counts, dtype=np.int32)
    shifts: Ints = np.repeat(starts - (ends - counts), counts)
    return np.arange(ends[-1], dtype=np.int32) + shifts


def starts_of(counts: Ints) -> Ints:
    """Return where runs of these lengths start when laid end to end, and where the last ends."""
    return np.cumsum([0, *counts.tolist()], dtype=np.int32)


def layout_of(layout: BatchLayout, sequences: Ints) -> tuple[BatchLayout, Ints]:
    """Return the layout of some sequences alone, and their rows in the whole step."""
    counts = np.diff(layout.query_starts)[sequences]
    rows = joined_ranges(layout.query_starts[sequences], counts)
    return BatchLayout(
        positions=layout.positions[rows],
        slot_mapping=layout.slot_mapping[rows],
        query_starts=starts_of(counts),
        seq_lens=layout.seq_lens[sequences],
        block_tables=layout.block_tables[sequences],
    ), rows


def cache_rows(slots: Ints, shape: CacheShape, heads_first: bool) -> Ints:
    """Return the rows of a flat cache that hold some slots.

    Each slot has one row or, with `heads_first`, one for each of its heads.
    """
    if not heads_first:
        return slots
    size, heads = shape.block_size, shape.num_kv_heads
    first = slots // size * (size * heads) + slots % size
    return (first[:, None] + np.arange(0, heads * size, size, dtype=np.int32)).ravel()


def _dense_groups(part: StepPart, max_slots: int) -> Iterator[HostGroup]:
    layout, size, longest = part.layout, part.facts.shape.block_size, part.facts.longest
    if part.slot_capacity is None:
        yield from gather_groups(layout, size, max_slots, sys.maxsize, padded=True)
        return
    everyone, each = np.arange(len(layout.seq_lens), dtype=np.int32), max(1, max_slots // longest)
    for first in range(0, len(everyone), each):
        rows = everyone[first : first + each]
        yield gather_group(layout, size, rows, rows[:, None], longest)


def dense_arrays(part: StepPart, max_slots: int, heads_first: bool) -> list[Ints]:
    """Return the `group_arrays` with which a part is attended to by dense products."""
    groups = [*_dense_groups(part, max_slots)]
    return group_arrays(groups, lambda slots: cache_rows(slots, part.facts.shape, heads_first))
