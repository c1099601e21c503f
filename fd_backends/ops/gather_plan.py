"""Paged attention as dense batches, for frameworks that can only gather and multiply."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from fd_backends.contract import BatchLayout, CacheShape, Ints, Ops, Tensor


@dataclass(frozen=True, kw_only=True, slots=True)
class HostGroup:
    """The index arrays for some sequences that attention handles as one dense batch.

    B sequences with Q rows each, and the L slots that hold their positions 0 to L - 1.
    """

    rows: Ints
    """[B, Q]"""
    positions: Ints
    """[B, Q]"""
    slots: Ints
    """[B, L]. A shorter sequence repeats its last slot: a masked NaN would still spread."""


class GatherPlan(NamedTuple):
    """A step's plan for attention by gathering, with all its arrays on the device."""

    written_rows: Tensor
    written_slots: Tensor
    groups: list[list[Tensor]]
    """The rows, positions and slots of each `HostGroup`."""


class SizesBlocks(Protocol):
    """Ops, as far as sizing a gather needs them."""

    def cache_block_bytes(self, shape: CacheShape) -> int:
        """Return the bytes of one block of one layer's cache."""


def slots_per_gather(ops: SizesBlocks, shape: CacheShape, max_bytes: int) -> int:
    """Return how many slots of one layer's cache fit into a gather of `max_bytes`."""
    return max_bytes * shape.block_size // ops.cache_block_bytes(shape)


def padded_length(length: int) -> int:
    """Round a length up by at most an eighth, so that many steps have the same shapes."""
    return length + -length % (1 << max(0, length.bit_length() - 4))


def plan_gathers(ops: Ops, layout: BatchLayout, shape: CacheShape, max_bytes: int) -> GatherPlan:
    """Cut a step into groups for dense attention, and upload their index arrays.

    A group's keys and values take about `max_bytes`, and so do its scores, unless it is only one
    row.
    """
    max_slots = slots_per_gather(ops, shape, max_bytes)
    max_scores = max_bytes // (4 * 32)  # A float32 for each of about 32 heads.
    groups = gather_groups(layout, shape.block_size, max_slots, max_scores)
    written = np.flatnonzero(layout.slot_mapping >= 0).astype(np.int32)
    rows, slots = ops.upload([written, layout.slot_mapping[written]])
    return GatherPlan(rows, slots, [ops.upload([g.rows, g.positions, g.slots]) for g in groups])


def gather_group(
    layout: BatchLayout, block_size: int, sequences: Ints, rows: Ints, length: int | None = None
) -> HostGroup:
    """Make the group for some sequences and their rows [B, Q].

    It covers `length` positions; by default, as many as its longest sequence needs.
    """
    positions = layout.positions[rows]
    past = np.minimum(np.arange(length or positions.max() + 1, dtype=np.int32), positions[:, -1:])
    blocks = layout.block_tables[sequences[:, None], past // block_size]
    return HostGroup(rows=rows, positions=positions, slots=blocks * block_size + past % block_size)


def gather_groups(
    layout: BatchLayout, block_size: int, max_slots: int, max_scores: int, *, padded: bool = False
) -> Iterator[HostGroup]:
    """Batch the decoding sequences by length, and cut each prefill into runs of rows.

    `padded` adds up to an eighth to a batch's length, so that many steps have the same shapes.
    """
    group = partial(gather_group, layout, block_size)
    counts = np.diff(layout.query_starts)
    longest_first = np.argsort(-layout.seq_lens, kind="stable").astype(np.int32)
    decoding = longest_first[counts[longest_first] == 1]
    while len(decoding):
        length = int(layout.seq_lens[decoding[0]])
        if padded:
            length = padded_length(length)
        batch, decoding = np.split(decoding, [max(1, max_slots // length)])
        yield group(batch, layout.query_starts[batch, None], length)
    for sequence in np.flatnonzero(counts > 1):
        first, end = layout.query_starts[sequence : sequence + 2].tolist()
        run = max(1, max_scores // int(layout.seq_lens[sequence]))
        for start in range(first, end, run):
            yield group(
                np.array([sequence], np.int32),
                np.arange(start, min(start + run, end), dtype=np.int32)[None],
            )


def group_arrays(groups: Sequence[HostGroup], cache_rows: Callable[[Ints], Ints]) -> list[Ints]:
    """Flatten groups into the index arrays that a device needs to attend to them.

    The first array puts the groups' results back into the step's order. Four follow for each
    group: its rows, their positions, the `cache_rows` of its slots, and its keys' positions.
    """
    arrays = [np.argsort(np.concatenate([g.rows.ravel() for g in groups])).astype(np.int32)]
    for group in groups:
        columns = np.arange(group.slots.shape[1], dtype=np.int32)
        arrays += [group.rows.ravel(), group.positions, cache_rows(group.slots.ravel()), columns]
    return arrays
