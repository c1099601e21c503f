"""Launching attention, and keeping a decode step's plan where a graph can find it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    Graphs,
    Ints,
    KvCacheDtype,
    StagedStep,
    UnsupportedError,
)
from fd_backends.ops import slot_shape, stored_slot_shape
from fd_backends_gpu.attention_plan import may_split, plan_jobs, spare_jobs
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.kernels import attention as kernels
from fd_backends_gpu.packing import room
from fd_backends_gpu.tiles import Tiles, padded

_NO_WINDOW: Final = 2**31 - 1


@dataclass(slots=True)
class Plan:
    """A step's slots, jobs and block tables, on the device."""

    slots: Tensor
    decode: Tensor
    merges: Tensor
    prefill: Tensor
    tables: Tensor
    parts: int
    merging: bool
    """Whether any row is cut into parts. If none is, `merge_parts` is not launched."""


class _Inputs(NamedTuple):
    """The tensors of one layer, in the order of the kernel's arguments."""

    queries: Tensor
    qkv: Tensor | None
    sinks: Tensor | None
    cache: Tensor


class _Launch(NamedTuple):
    """One launch of a kernel, which can be run or only compiled."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def cache_size(shape: CacheShape, num_blocks: int) -> tuple[int, ...]:
    """Return the shape of one layer's cache, as the kernels read it."""
    heads, width = stored_slot_shape(shape)
    if shape.kv_cache_dtype == "int8" and shape.block_size * width % 4:
        raise UnsupportedError(
            f"kv_cache_dtype='int8' with heads of {slot_shape(shape)[1]} needs a block_size that "
            f"is a multiple of 4, not {shape.block_size}, so that the scales are aligned"
        )
    return num_blocks, heads, shape.block_size, width


def cache_type(asked: KvCacheDtype | None, dtype: torch.dtype) -> torch.dtype:
    """Return the type of a cache's tensor, where the activations have `dtype`."""
    own: torch.dtype = getattr(torch, asked) if asked else dtype
    return own


class Attention:
    """Plans each step's paged attention, and launches its Triton kernels."""

    def __init__(self, device: TritonDevice, tiles: Tiles) -> None:
        self.device = device
        self.tiles = tiles
        self._layers: set[tuple[AttentionOptions, torch.Size]] = set()
        """Each kind of layer that has run, with the shape of a page. It holds no weight."""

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
        jobs = plan_jobs(layout, self.tiles, shape.num_kv_heads, slot_shape(shape)[1])
        planned = jobs.decode, jobs.merges, jobs.prefill
        positions, slots, decode, merges, prefill, tables, *tensors = self.device.upload(
            [layout.positions, layout.slot_mapping, *planned, layout.block_tables, *arrays], into
        )
        merging = bool(jobs.merges[:, 2].any())
        return positions, Plan(slots, decode, merges, prefill, tables, jobs.parts, merging), tensors

    def attend(
        self,
        queries: Tensor,
        qkv: Tensor | None,
        cache: Tensor,
        plan: Plan,
        options: AttentionOptions,
    ) -> Tensor:
        """Attend over a cache that already holds the step's keys and values.

        `queries` have been rotated. Latent queries are not, so they are read from `qkv`.
        """
        sinks = None if options.sinks is None else options.sinks.values
        kind = options if sinks is None else dataclasses.replace(options, sinks=True)
        self._layers.add((kind, cache.shape[2:]))
        out = queries.new_empty((len(queries), options.num_heads * options.value_dim))
        inputs = _Inputs(queries, qkv if options.latent_dim else None, sinks, cache)
        for kernel, grid, arguments, constants in self._launches(inputs, plan, options, out):
            self.device.launch(kernel, grid, *arguments, **constants)
        return out

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile prefill, decode and the merge for each kind of layer that has run."""
        [ints] = self.device.upload([np.zeros((1, 8), np.int32)])
        plan = Plan(ints, ints, ints, ints, ints, parts=1, merging=True)
        for options, page in self._layers:
            x = ints.new_empty(1, dtype=dtype)
            cache = x.new_empty((1, 1, *page), dtype=cache_type(options.kv_cache_dtype, dtype))
            sinks = x.new_empty(1, dtype=torch.float32) if options.sinks else None
            inputs = _Inputs(x, x if options.latent_dim else None, sinks, cache)
            for kernel, _, arguments, constants in self._launches(inputs, plan, options, x):
                self.device.compile(kernel, *arguments, **constants)

    def _launches(
        self, inputs: _Inputs, plan: Plan, options: AttentionOptions, out: Tensor
    ) -> Iterator[_Launch]:
        heads, dim, split = options.num_heads, options.head_dim, self.tiles.split
        latent, width, cap = options.latent_dim or 0, padded(options.value_dim), options.soft_cap
        parts = out.new_empty((plan.parts * heads, width + 16), dtype=torch.float32)
        group = heads // options.num_kv_heads
        scales = (cap or options.scale) * math.log2(math.e), cap and options.scale / cap
        window = min(options.sliding_window or _NO_WINDOW, _NO_WINDOW)
        for jobs, prefill in ((plan.prefill, True), (plan.decode, False)):
            if not len(jobs):
                continue
            tile = self.tiles.attention(dim + latent, prefill=prefill)
            packed = 1 if prefill else max(n for n in range(1, tile.rows + 1) if group % n == 0)
            tensors = *inputs, plan.tables, jobs, parts, out
            yield _Launch(
                kernels.attend,
                (len(jobs) * heads // packed,),
                (*tensors, heads, options.num_kv_heads, packed, *scales, window),
                {
                    "SPLIT": split,
                    "PREFILL": prefill and not split,
                    "DIM": dim,
                    "LATENT": latent,
                    "BLOCK_SIZE": inputs.cache.shape[2],
                    "PAGE": math.prod(inputs.cache.shape[2:]),
                    "ROWS": tile.rows,
                    "KEYS": tile.keys,
                    "KEY_WIDTH": padded(dim),
                    "WIDTH": width,
                    "num_warps": tile.warps,
                    "num_stages": tile.stages,
                },
            )
        if plan.merging:
            yield _Launch(
                kernels.merge_parts,
                (len(plan.merges), heads),
                (parts, plan.merges, inputs.sinks, out, heads),
                {"DIM": options.value_dim, "WIDTH": width, "num_warps": 1},
            )


class StaticSteps(Graphs):
    """Runs decode steps as graphs, with their inputs at fixed addresses.

    All batch sizes share one buffer, and a step copies only as much of it as it fills. A graph
    cannot leave a launch out, so each batch size has one with `merge_parts` and one without.
    """

    takes_drafts = True  # The RoPE kernel writes the cache, before attention is launched.
    takes_groups = True

    def __init__(
        self, attention: Attention, shape: CacheShape, max_rows: int, max_blocks: int
    ) -> None:
        self._attention = attention
        self._shape = shape
        jobs = max_rows + spare_jobs(attention.tiles, shape.num_kv_heads)
        # Six vectors: positions, slots, ids, sampled rows, and the two of the carried tokens.
        size = 6 * room(max_rows) + 8 * jobs + room(3 * max_rows) + room(max_rows * max_blocks)
        with torch.inference_mode(False):  # Steps outside that mode must be able to write it.
            self._buffer = torch.empty(size, dtype=torch.int32, device=attention.device.place)
        self._may_merge = may_split(max_blocks * shape.block_size)

    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep:
        positions, plan, tensors = self._attention.upload(arrays, layout, self._shape, self._buffer)
        return StagedStep((len(positions), plan.merging), positions, plan, tensors)

    def variants(self, step: StagedStep) -> Iterator[StagedStep]:
        for merging in (True, False) if self._may_merge else (False,):
            step.plan.merging = merging
            yield step._replace(key=(len(step.positions), merging))

    def capture(
        self, forward: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Callable[[Tensor], Tensor]:
        with torch.inference_mode(False):
            static = ids.clone()
            replay = self._attention.device.capture(lambda: forward(static))

        def run(ids: Tensor) -> Tensor:
            static.copy_(ids)
            return replay()

        return run
