"""`FlashPaddleOps`: one flash call for a step's decoding rows, and one for its prefills."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Final

import numpy as np
import paddle

from fd_backends.contract import AttentionOptions, CacheShape, Graphs, Ints, Tensor, Weight
from fd_backends.kernels import Limits, StepFacts, kernel, kernels_of
from fd_backends.ops.gather_plan import slots_per_gather
from fd_backends.ops.paddle.emulation.calls import EmulatedCalls
from fd_backends.ops.paddle.fused.attention.split_cache import Heads, SplitCache
from fd_backends.ops.paddle.fused.attention.staging import SplitCacheGraphs
from fd_backends.ops.paddle.fused.attention.step_parts import (
    StepPart,
    flash_calls,
    flash_gathers,
    flash_lengths,
)
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.fused.capture_probe import why_no_capture
from fd_backends.ops.paddle.fused.weight_only_ops import WeightOnlyOps
from fd_backends.ops.paddle.host_tensors import paddle_host_tensor
from fd_backends.ops.paddle.portable import experts
from fd_backends.runner.decode_graphs import MAX_ROWS

_DECODE: Final = "flash_attn_unpadded for decoding"
_PROMPTS: Final = "flash_attn_unpadded for prompts"
_CHUNKS: Final = "flash_attn_unpadded for chunks"
_MOST_GATHER_BYTES: Final = 1 << 30
# Flash attention takes only 16-bit types or, on some devices, rounds float32.
FLASH_LIMITS: Final = Limits(
    dtypes=("bfloat16", "float16"), head_dims=range(32, 257, 8), sliding_window=False
)


class FlashPaddleOps(WeightOnlyOps):
    """The ops of a Paddle device that has flash attention. Keys and values have separate caches.

    A subclass with a paged kernel declares it on `attend_decode`, and sets `heads_first` to the
    layout that the kernel reads. With `emulated`, stand-ins take the attention kernels' places.
    """

    graphs_refresh_kept_tensors = True
    flash_ignores_scale = False
    """True where flash attention always divides by the root of the head's size."""
    flash_lengths_on_host = False
    """True where it reads its lengths on the host, and would otherwise wait to fetch them."""

    def __init__(
        self, device: str, dtype: str, *, graphs: bool = False, emulated: bool = False
    ) -> None:
        super().__init__(device, dtype, emulated=emulated)
        table = kernels_of(self)
        if not graphs:
            table.leave_out("make_graphs")
        self.calls = ChipCalls()
        """Paddle's attention kernels and special products, or their stand-ins."""
        if emulated:
            self.calls = EmulatedCalls(
                ignores_scale=self.flash_ignores_scale, weight_only=self.weight_only
            )
            table.allow_any_dtype()
            table.give_up("CUDAGraph", "an emulation captures no graphs")

    def run_grouped_experts(self, x: Tensor, ids: Tensor, gate_up: Weight, down: Weight) -> Tensor:
        """Run the experts with Paddle's `batched_gemm`, for a subclass whose device has it.

        The kernel takes each expert's number of rows on the host. So it declines a step that is
        small enough to be a decode step, and returns `NotImplemented`.
        """
        if x.shape[0] <= MAX_ROWS:
            return NotImplemented
        gemm = self.calls.batched_gemm
        return experts.run_grouped(x, ids, gate_up.values, down.values, self.gated_silu, gemm)

    @cached_property
    def flash_gather_bytes(self) -> int:
        """The most keys and values that one flash call gathers: 1 GiB, or 1/32 of the memory."""
        total = None if self._on_host else self.free_memory().total_bytes
        return min(_MOST_GATHER_BYTES, total // 32) if total else _MOST_GATHER_BYTES

    def _flash_slots(self, shape: CacheShape) -> int:
        return slots_per_gather(self, shape, self.flash_gather_bytes)

    def _working_gather_bytes(self) -> int:
        return max(super()._working_gather_bytes(), self.flash_gather_bytes)

    def _joins_prefills(self) -> bool:
        return kernels_of(self).uses(_CHUNKS) or not kernels_of(self).uses(_PROMPTS)

    @kernel("CUDAGraph", optional=True)
    def make_graphs(self, shape: CacheShape, max_rows: int, max_blocks: int) -> Graphs | None:
        if isinstance(self.place, paddle.CustomPlace) and (cause := why_no_capture(self._device)):
            raise NotImplementedError(cause)
        return SplitCacheGraphs(self, shape, self._graph_slots)

    def _graph_slots(self, facts: StepFacts, rows: int, slots: int) -> int | None:
        """`StepPart.most_slots` for the graph of a decode step. None runs it without a graph."""
        table, padded = kernels_of(self), rows * facts.longest
        if any(table.uses(name, facts) for name in self._paged_kernels):
            return padded  # It gathers nothing, so one graph serves any sum of lengths.
        if table.uses(_DECODE, facts):
            return min(slots, padded) if slots <= self._flash_slots(facts.shape) else None
        return padded if padded <= self._gather_slots(facts.shape) else None

    @cached_property
    def _paged_kernels(self) -> list[str]:
        declared = {one.name for one in kernels_of(self).usage() if one.op == "attention"}
        return [*declared - {_DECODE, _PROMPTS, _CHUNKS}]

    def with_scale(self, queries: Tensor, options: AttentionOptions) -> Tensor:
        """Return the queries for a kernel that always divides by the root of the head's size."""
        factor = options.scale * math.sqrt(options.head_dim)
        return queries if math.isclose(factor, 1) else queries * factor

    @kernel(
        _DECODE,
        dataclasses.replace(FLASH_LIMITS, sliding_window=True),
        op="attention",
        optional=True,
    )
    def attend_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend to the decoding rows with one flash call over their gathered keys.

        A window needs no mask here, since only the keys inside it are gathered.
        """
        return self._flash(heads.queries, cache, part, options, causal=False)

    @kernel(_PROMPTS, FLASH_LIMITS, op="attention", optional=True)
    def attend_prompts(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        return self._flash(queries, cache, part, options, causal=True)

    @kernel(_CHUNKS, FLASH_LIMITS, op="attention", optional=True)
    def attend_chunks(
        self, queries: Tensor, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        """Attend to prefill chunks with flash attention, behind their cached prefixes.

        With fewer queries than keys, some builds align the causal mask at the first key.

        The self-test then gives this kernel up, and whole prompts keep theirs.
        """
        return self._flash(queries, cache, part, options, causal=True)

    def _flash(
        self,
        queries: Tensor,
        cache: SplitCache,
        part: StepPart,
        options: AttentionOptions,
        *,
        causal: bool,
    ) -> Tensor:
        window = (
            options.sliding_window if (options.sliding_window or 0) < part.facts.longest else None
        )
        asked, scale = (window, self._flash_slots(part.facts.shape)), options.scale
        calls = part.kept(asked, lambda: flash_calls(part, *asked))
        gathers = part.uploaded(flash_gathers, *asked, self.heads_first)
        if self.flash_lengths_on_host:
            lengths = part.kept(
                (flash_lengths, asked), lambda: _on_host(flash_lengths(part, *asked))
            )
        else:
            lengths = part.uploaded(flash_lengths, *asked)
        if self.flash_ignores_scale:
            queries, scale = self.with_scale(queries, options), options.head_dim**-0.5
        starts, attended = part.layout.query_starts, []
        most_rows = int(np.diff(starts).max()) if causal else 1
        for number, (call, rows) in enumerate(zip(calls, gathers, strict=True)):
            first, end = int(starts[call.sequences.start]), int(starts[call.sequences.stop])
            out, _ = self.calls.flash_attn_unpadded(
                queries if len(calls) == 1 else queries[first:end],
                *self._gather(cache, rows, options),
                *lengths[2 * number : 2 * number + 2],
                most_rows,
                min(window or part.facts.longest, call.gathered),
                scale,
                causal=causal,
                training=False,
            )
            attended.append(out)
        return (attended[0] if len(calls) == 1 else paddle.concat(attended)).flatten(1)


def _on_host(arrays: Sequence[Ints]) -> list[Tensor]:
    return [paddle_host_tensor(array) for array in arrays]
