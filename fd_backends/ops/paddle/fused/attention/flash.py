"""`FlashAttention`: flash attention over keys and values that are gathered from a split cache."""

from __future__ import annotations

import itertools
import math
import sys
from dataclasses import dataclass
from typing import Final, NamedTuple

import numpy as np
import paddle

from fd_backends.contract import AttentionOptions, Ints, Tensor
from fd_backends.kernels import Limits
from fd_backends.ops.paddle.fused.attention.split_cache import SplitCache
from fd_backends.ops.paddle.fused.attention.step_parts import (
    StepPart,
    cache_rows,
    joined_ranges,
    padded_slot_count,
    starts_of,
)
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.host_tensors import paddle_host_tensor
from fd_backends.ops.paddle.portable.expert_stacks import Gather

# Flash attention takes only 16-bit types or, on some devices, rounds float32.
FLASH_LIMITS: Final = Limits(
    dtypes=("bfloat16", "float16"), head_dims=range(32, 257, 8), sliding_window=False
)


def with_scale(queries: Tensor, options: AttentionOptions) -> Tensor:
    """Return the queries for a kernel that always divides by the root of the head's size."""
    factor = options.scale * math.sqrt(options.head_dim)
    return queries if math.isclose(factor, 1) else queries * factor


@dataclass(frozen=True, kw_only=True, slots=True)
class FlashAttention:
    """Calls one chip's `flash_attn_unpadded`. `FlashPaddleOps` says what the three flags mean."""

    calls: ChipCalls
    gather: Gather
    heads_first: bool
    ignores_scale: bool
    lengths_on_host: bool

    def attend(
        self,
        queries: Tensor,
        cache: SplitCache,
        part: StepPart,
        options: AttentionOptions,
        *,
        max_slots: int,
        causal: bool,
    ) -> Tensor:
        """Attend for a part's rows, in one call unless its gather would exceed `max_slots`.

        Returns [rows, heads * head_dim].
        """
        longest, scale = part.facts.longest, options.scale
        window = options.sliding_window if (options.sliding_window or 0) < longest else None
        calls = part.kept((_calls, window, max_slots), lambda: _calls(part, window, max_slots))
        gathers = part.uploaded(_gathers, window, max_slots, self.heads_first)
        lengths = self._lengths(part, window, max_slots)
        if self.ignores_scale:
            queries, scale = with_scale(queries, options), options.head_dim**-0.5
        starts, attended = part.layout.query_starts, []
        max_rows = int(np.diff(starts).max()) if causal else 1
        for number, (call, rows) in enumerate(zip(calls, gathers, strict=True)):
            first, end = int(starts[call.sequences.start]), int(starts[call.sequences.stop])
            out, _ = self.calls.flash_attn_unpadded(
                queries if len(calls) == 1 else queries[first:end],
                *cache.gather_rows(rows, options, self.gather),
                *lengths[2 * number : 2 * number + 2],
                max_rows,
                min(window or longest, call.gathered),
                scale,
                causal=causal,
                training=False,
            )
            attended.append(out)
        return (attended[0] if len(calls) == 1 else paddle.concat(attended)).flatten(1)

    def _lengths(self, part: StepPart, window: int | None, max_slots: int) -> list[Tensor]:
        """The `_lengths` of a part, as tensors in the memory where the kernel reads them."""
        if not self.lengths_on_host:
            return part.uploaded(_lengths, window, max_slots)
        return part.kept(
            (_lengths, window, max_slots),
            lambda: [paddle_host_tensor(one) for one in _lengths(part, window, max_slots)],
        )


class _Call(NamedTuple):
    """Consecutive sequences of a part, whose keys one gather lays end to end for one flash call."""

    sequences: slice
    lengths: Ints
    """How many keys each of them sees."""
    gathered: int
    """The slots in the gather. Those past the sum of `lengths` are never read."""


def _calls(part: StepPart, window: int | None, max_slots: int) -> list[_Call]:
    """Cut a part into flash calls: just one, unless its gather would exceed `max_slots`."""
    longest = min(part.facts.longest, window or sys.maxsize)
    lengths = np.minimum(part.layout.seq_lens, longest)
    if part.slot_capacity is None:
        cuts, ends = [0], np.cumsum(lengths)
        while (first := cuts[-1]) < len(lengths):
            fitting = np.searchsorted(ends, ends[first] - lengths[first] + max_slots, "right")
            cuts.append(max(first + 1, int(fitting)))
    else:
        each = len(lengths) if part.slot_capacity <= max_slots else max(1, max_slots // longest)
        cuts = [*range(0, len(lengths), each), len(lengths)]
    calls = []
    for first, end in itertools.pairwise(cuts):
        own = lengths[first:end]
        if part.slot_capacity is None:
            calls.append(_Call(slice(first, end), own, padded_slot_count(int(own.sum()))))
        else:
            calls.append(_Call(slice(first, end), own, min(part.slot_capacity, len(own) * longest)))
    return calls


def _gathers(part: StepPart, window: int | None, max_slots: int, heads_first: bool) -> list[Ints]:
    """Return the rows of the cache that each flash call gathers."""
    layout, size, gathers = part.layout, part.facts.shape.block_size, []
    for sequences, lengths, gathered in _calls(part, window, max_slots):
        positions = joined_ranges(layout.seq_lens[sequences] - lengths, lengths)
        owners = np.repeat(np.arange(sequences.start, sequences.stop), lengths)
        slots = np.zeros(gathered, np.int32)
        slots[: len(owners)] = (
            layout.block_tables[owners, positions // size] * size + positions % size
        )
        gathers.append(cache_rows(slots, part.facts.shape, heads_first))
    return gathers


def _lengths(part: StepPart, window: int | None, max_slots: int) -> list[Ints]:
    """Return the cumulative lengths of each flash call's queries, and then of its keys."""
    counts, calls = np.diff(part.layout.query_starts), _calls(part, window, max_slots)
    return [starts_of(own) for call in calls for own in (counts[call.sequences], call.lengths)]
