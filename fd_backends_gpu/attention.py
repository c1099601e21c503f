"""Launching attention, and keeping a decode step's plan where a graph can find it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

import torch
from torch import Tensor

from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    Graphs,
    Ints,
    StagedStep,
)
from fd_backends_gpu.attention_plan import plan_jobs, spare_jobs
from fd_backends_gpu.device import Device
from fd_backends_gpu.kernels import attention as kernels
from fd_backends_gpu.packing import room
from fd_backends_gpu.tiles import Tiles, padded

_NO_WINDOW: Final = 2**31 - 1


class Plan(NamedTuple):
    slots: Tensor
    decode: Tensor
    merges: Tensor
    prefill: Tensor
    tables: Tensor
    parts: int


class Attention:
    def __init__(self, device: Device, tiles: Tiles) -> None:
        self.device = device
        self.tiles = tiles

    def upload(
        self,
        arrays: Sequence[Ints],
        layout: BatchLayout,
        shape: CacheShape,
        into: Tensor | None = None,
    ) -> tuple[Tensor, Plan, list[Tensor]]:
        """Return the positions, the plan and the arrays, all from one copy.

        In a decode step, the batch size fixes the place of everything up to the block tables.
        """
        *jobs, parts = plan_jobs(layout, self.tiles, shape.num_kv_heads, shape.head_dim)
        positions, slots, decode, merges, prefill, tables, *tensors = self.device.upload(
            [layout.positions, layout.slot_mapping, *jobs, layout.block_tables, *arrays], into
        )
        return positions, Plan(slots, decode, merges, prefill, tables, parts), tensors

    def attend(
        self, queries: Tensor, cache: Tensor, plan: Plan, options: AttentionOptions
    ) -> Tensor:
        heads, dim, split = options.num_heads, options.head_dim, self.tiles.split
        out = torch.empty_like(queries)
        parts = out.new_empty((plan.parts * heads, padded(dim) + 16), dtype=torch.float32)
        for jobs, prefill in ((plan.prefill, True), (plan.decode, False)):
            if not len(jobs):
                continue
            tile = self.tiles.attention(dim, prefill=prefill)
            group = heads // options.num_kv_heads
            packed = 1 if prefill else max(n for n in range(1, tile.rows + 1) if group % n == 0)
            self.device.launch(
                kernels.attend,
                (len(jobs) * heads // packed,),
                *(queries, cache, plan.tables, jobs, parts, out),
                *(heads, options.num_kv_heads, packed, options.scale * math.log2(math.e)),
                min(options.sliding_window or _NO_WINDOW, _NO_WINDOW),
                SPLIT=split,
                PREFILL=prefill and not split,
                DIM=dim,
                BLOCK_SIZE=cache.shape[2],
                ROWS=tile.rows,
                KEYS=tile.keys,
                WIDTH=padded(dim),
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
        if len(plan.merges):
            self.device.launch(
                kernels.merge_parts,
                (len(plan.merges), heads),
                *(parts, plan.merges, out, heads),
                DIM=dim,
                WIDTH=padded(dim),
                num_warps=1,
            )
        return out


class StaticSteps(Graphs):
    """All batch sizes share one buffer, and a step copies only as much of it as it fills."""

    def __init__(
        self, attention: Attention, shape: CacheShape, max_rows: int, max_blocks: int
    ) -> None:
        self._attention = attention
        self._shape = shape
        jobs = max_rows + spare_jobs(attention.tiles, shape.num_kv_heads)
        # Six vectors: positions, slots, ids, sampled rows, and the two of the carried tokens.
        size = 6 * room(max_rows) + 8 * jobs + room(3 * max_rows) + room(max_rows * max_blocks)
        self._buffer = torch.empty(size, dtype=torch.int32, device=attention.device.place)

    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep:
        staged = self._attention.upload(arrays, layout, self._shape, self._buffer)
        return StagedStep(len(layout.positions), *staged)

    def capture(
        self, forward: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Callable[[Tensor], Tensor]:
        static = ids.clone()
        replay = self._attention.device.capture(lambda: forward(static))

        def run(ids: Tensor) -> Tensor:
            static.copy_(ids)
            return replay()

        return run
