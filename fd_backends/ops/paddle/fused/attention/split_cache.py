"""`SplitAttention`: attention over separate key and value caches, as paged kernels want them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import paddle

from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape, Tensor
from fd_backends.kernels import StepFacts
from fd_backends.ops.gather_plan import slots_per_gather
from fd_backends.ops.paddle.fused.attention.step_parts import (
    Kind,
    StepPart,
    cache_rows,
    dense_arrays,
    kinds_of,
    layout_of,
)
from fd_backends.ops.paddle.portable.attention import (
    CacheOps,
    attend_densely,
    groups_of,
    last_values,
)
from fd_backends.ops.paddle.portable.expert_stacks import Gather


class Heads(NamedTuple):
    """Some rows' queries, keys and values, each [rows, heads, head_dim]."""

    queries: Tensor
    keys: Tensor
    values: Tensor


class SplitCache(NamedTuple):
    """One layer's cache, with its keys and its values in separate tensors.

    Both tensors are flat, so that one gather or scatter reaches any slot.

    Block 0 is a spare, which takes the rows that write nothing.
    """

    keys: Tensor
    values: Tensor
    paged_shape: list[int]

    def paged(self) -> list[Tensor]:
        """Return the keys and the values as views of four dimensions, for a paged kernel."""
        return [x.reshape([*self.paged_shape[:3], x.shape[-1]]) for x in (self.keys, self.values)]

    def gather_rows(
        self, rows: Tensor, options: AttentionOptions, gather: Gather = paddle.index_select
    ) -> list[Tensor]:
        """Return the keys and the values in some `cache_rows`, each [slots, kv_heads, head_dim]."""
        gathered = [gather(stored, rows) for stored in (self.keys, self.values)]
        if self.keys.ndim == 2:  # Heads first: a row holds one head of a slot.
            return [x.reshape([-1, options.num_kv_heads, x.shape[1]]) for x in gathered]
        return gathered


class SplitPlan(NamedTuple):
    """A step's plan for attention, with one part for each kind of row.

    If there are several parts, each has its `rows`, and `places` restores the step's order.
    """

    written_rows: Tensor
    parts: dict[Kind, StepPart]
    rows: Sequence[Tensor] = ()
    places: Tensor | None = None


def behind_spare_block(layout: BatchLayout, block_size: int) -> BatchLayout:
    """Return the layout with each block one further on.

    The slot -1 then lies in the spare block.
    """
    slots = layout.slot_mapping + block_size
    return dataclasses.replace(layout, slot_mapping=slots, block_tables=layout.block_tables + 1)


class PartOps(CacheOps, Protocol):
    """Ops with a method for each kind of row, as `FlashPaddleOps` has."""

    def attend_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences that bring one row."""

    def attend_prompts(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences whose rows start at position 0."""

    def attend_chunks(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences whose rows may follow a cached prefix."""


class SplitAttention:
    """Owns the layout of a `SplitCache`: it allocates one, plans a step over it, and writes it.

    It then hands each kind of row to the ops' method for that kind, where the kernels are declared.
    """

    def __init__(self, ops: PartOps, *, heads_first: bool) -> None:
        self._ops = ops
        self._heads_first = heads_first

    def allocate(self, shape: CacheShape, num_blocks: int) -> SplitCache:
        """Make one layer's cache, on the current device."""
        flat, paged = self._shapes(shape, num_blocks)
        keys = paddle.empty(flat, self._ops.dtype)
        values = paddle.empty([*flat[:-1], shape.latent_dim or shape.head_dim], self._ops.dtype)
        return SplitCache(keys, values, paged)

    def view(self, cache: SplitCache, shape: CacheShape, num_blocks: int) -> SplitCache:
        """Do the work of `Ops.view_cache`."""
        flat, paged = self._shapes(shape, num_blocks)
        return SplitCache(last_values(cache.keys, flat), last_values(cache.values, flat), paged)

    def _shapes(self, shape: CacheShape, num_blocks: int) -> tuple[list[int], list[int]]:
        """The keys' flat shape and their paged one."""
        blocks = 1 + num_blocks
        size, heads, dim = shape.block_size, shape.num_kv_heads, shape.head_dim
        if self._heads_first:
            return [blocks * heads * size, dim], [blocks, heads, size, dim]
        return [blocks * size, heads, dim], [blocks, size, heads, dim]

    def plan(self, layout: BatchLayout, shape: CacheShape, *, join_prefills: bool) -> SplitPlan:
        """Cut a step into a part for each kind of row. `join_prefills` is as in `kinds_of`."""
        kinds, upload = kinds_of(layout, join_prefills=join_prefills), self._ops.upload
        layout, parts, rows = behind_spare_block(layout, shape.block_size), {}, []
        for kind, sequences in kinds.items():
            own, own_rows = layout_of(layout, sequences)
            parts[kind] = StepPart(upload, own, StepFacts.of(own, shape))
            rows.append(own_rows)
        written = cache_rows(layout.slot_mapping, shape, self._heads_first)
        if len(parts) == 1:
            return SplitPlan(upload([written])[0], parts)
        order = np.argsort(np.concatenate(rows)).astype(np.int32)
        written_rows, places, *uploaded = upload([written, order, *rows])
        return SplitPlan(written_rows, parts, uploaded, places)

    def attend(
        self, heads: Heads, cache: SplitCache, plan: SplitPlan, options: AttentionOptions
    ) -> Tensor:
        """Write a step's keys and values, and attend for all its rows."""
        for stored, fresh in ((cache.keys, heads.keys), (cache.values, heads.values)):
            rows = fresh.flatten(0, 1) if self._heads_first else fresh
            self._ops.write_slots(stored, plan.written_rows, rows)
        attended = [
            self._attend_part(kind, heads, rows, cache, part, options)
            for (kind, part), rows in zip(plan.parts.items(), plan.rows or [None], strict=True)
        ]
        if not plan.rows:
            return attended[0]
        return self._ops.gather(paddle.concat(attended), plan.places)

    def _attend_part(
        self,
        kind: Kind,
        heads: Heads,
        rows: Tensor | None,
        cache: SplitCache,
        part: StepPart,
        options: AttentionOptions,
    ) -> Tensor:
        """`rows` is None where the part is the whole step."""

        def own(x: Tensor) -> Tensor:
            return x if rows is None else self._ops.gather(x, rows)

        if kind == "decode":
            return self._ops.attend_decode(Heads(*map(own, heads)), cache, part, options)
        attend = self._ops.attend_prompts if kind == "prompts" else self._ops.attend_chunks
        return attend(own(heads.queries), cache, part, options)

    def attend_densely(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for a part of any kind with dense products. Every kernel falls back on this."""
        max_bytes, attended = self._ops.gather_bytes, []
        max_slots = slots_per_gather(self._ops, part.facts.shape, max_bytes)
        places, *tensors = part.uploaded(dense_arrays, max_slots, self._heads_first)
        for group in groups_of(tensors):
            keys, values = cache.gather_rows(group.slots, options, self._ops.gather)
            own = self._ops.gather(queries, group.rows)
            attended.append(attend_densely(own, keys, values, group, options, max_bytes // 4))
        joined = attended[0] if len(attended) == 1 else paddle.concat(attended)
        return self._ops.gather(joined, places)
