"""`SplitCacheOps`: attention over separate key and value caches, as paged kernels want them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle

from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape, RopeOptions, Tensor
from fd_backends.kernels import StepFacts
from fd_backends.ops.paddle.fused.attention.step_parts import (
    Kind,
    StepPart,
    cache_rows,
    dense_arrays,
    kinds_of,
    layout_of,
)
from fd_backends.ops.paddle.fused.ops import FusedPaddleOps
from fd_backends.ops.paddle.portable.attention import Group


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
        return [self.keys.reshape(self.paged_shape), self.values.reshape(self.paged_shape)]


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


class SplitCacheOps(FusedPaddleOps):
    """Paddle ops whose attention keeps keys and values in separate caches.

    It writes a step's keys and values, and hands each kind of row to a method of its own.

    Here all three methods use dense products. `FlashPaddleOps` declares kernels for them.
    """

    heads_first = False
    """A cache is [blocks, block_size, kv_heads, head_dim] if False, and if True it is
    [blocks, kv_heads, block_size, head_dim]."""

    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> SplitCache:
        self._make_current()
        blocks, size, heads, dim = (
            1 + num_blocks,
            shape.block_size,
            shape.num_kv_heads,
            shape.head_dim,
        )
        flat = [blocks * heads * size, dim] if self.heads_first else [blocks * size, heads, dim]
        paged = [blocks, heads, size, dim] if self.heads_first else [blocks, size, heads, dim]
        return SplitCache(paddle.empty(flat, self.dtype), paddle.empty(flat, self.dtype), paged)

    def _joins_prefills(self) -> bool:
        """Whether `attend_chunks` is as fast as `attend_prompts`, and so may take those too."""
        return True

    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> Any:
        if not self._on_host:
            self._drop_outgrown_buffers()
        kinds = kinds_of(layout, join_prefills=self._joins_prefills())
        layout, parts, rows = behind_spare_block(layout, shape.block_size), {}, []
        for kind, sequences in kinds.items():
            own, own_rows = layout_of(layout, sequences)
            parts[kind] = StepPart(self.upload, own, StepFacts.of(own, shape))
            rows.append(own_rows)
        written = cache_rows(layout.slot_mapping, shape, self.heads_first)
        if len(parts) == 1:
            return SplitPlan(self.upload([written])[0], parts)
        order = np.argsort(np.concatenate(rows)).astype(np.int32)
        written_rows, places, *uploaded = self.upload([written, order, *rows])
        return SplitPlan(written_rows, parts, uploaded, places)

    def attention(self, qkv: Tensor, cache: Any, plan: Any, options: AttentionOptions) -> Tensor:
        return self._write_and_attend(Heads(*self._split_heads(qkv, options)), cache, plan, options)

    def rope_attention(
        self,
        qkv: Tensor,
        angles: Tensor,
        rope: RopeOptions,
        cache: Any,
        plan: Any,
        options: AttentionOptions,
    ) -> Tensor:
        """Rotate and attend, without joining the rotated heads only to split them again."""
        kind = type(self)
        if kind.rope is not SplitCacheOps.rope or kind.attention is not SplitCacheOps.attention:
            return super().rope_attention(qkv, angles, rope, cache, plan, options)
        heads = Heads(*self._rotated_heads(qkv, angles, rope))
        return self._write_and_attend(heads, cache, plan, options)

    def _write_and_attend(
        self, heads: Heads, cache: SplitCache, plan: SplitPlan, options: AttentionOptions
    ) -> Tensor:
        for stored, fresh in ((cache.keys, heads.keys), (cache.values, heads.values)):
            self.write_slots(
                stored, plan.written_rows, fresh.flatten(0, 1) if self.heads_first else fresh
            )
        attended = []
        for number, (kind, part) in enumerate(plan.parts.items()):
            if kind == "decode":
                own = (
                    [paddle.index_select(x, plan.rows[number]) for x in heads]
                    if plan.rows
                    else heads
                )
                attended.append(self.attend_decode(Heads(*own), cache, part, options))
            else:
                queries = heads.queries
                queries = paddle.index_select(queries, plan.rows[number]) if plan.rows else queries
                attend = self.attend_prompts if kind == "prompts" else self.attend_chunks
                attended.append(attend(queries, cache, part, options))
        return (
            paddle.index_select(paddle.concat(attended), plan.places) if plan.rows else attended[0]
        )

    def attend_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences that bring one row. Declare a paged kernel on this method.

        Returns [rows, heads * head_dim].

        The rows' keys and values are in the cache already, and may be written again. A row at
        position 0 only pads a graph's step: its result may be anything.
        """
        return self._attend_gathered(heads.queries, cache, part, options)

    def attend_prompts(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences whose rows start at position 0.

        Returns [rows, heads * head_dim].
        """
        return self._attend_gathered(queries, cache, part, options)

    def attend_chunks(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend for the sequences whose rows may follow a cached prefix.

        Returns [rows, heads * head_dim].
        """
        return self._attend_gathered(queries, cache, part, options)

    def _gather(self, cache: SplitCache, rows: Tensor, options: AttentionOptions) -> list[Tensor]:
        """The keys and the values in some rows of the cache, each [slots, kv_heads, head_dim]."""
        gathered = [paddle.index_select(stored, rows) for stored in (cache.keys, cache.values)]
        if self.heads_first:
            return [x.reshape([-1, options.num_kv_heads, options.head_dim]) for x in gathered]
        return gathered

    def _attend_gathered(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        max_slots, attended = self._gather_slots(part.facts.shape), []
        places, *tensors = part.uploaded(dense_arrays, max_slots, self.heads_first)
        for at in range(0, len(tensors), 4):
            group = Group(*tensors[at : at + 4])
            keys, values = self._gather(cache, group.slots, options)
            own = paddle.index_select(queries, group.rows)
            attended.append(self._attend_densely(own, keys, values, group, options))
        joined = attended[0] if len(attended) == 1 else paddle.concat(attended)
        return paddle.index_select(joined, places)
