"""Padding a step's host arrays to fixed sizes, so that the ops see only ordinary input."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    BatchLayout,
    Buckets,
    Ints,
    ModelInfo,
    ModelSpec,
    StateSlots,
    UnsupportedError,
)


def padded(array: NDArray[Any], size: int, value: float) -> NDArray[Any]:
    """Return a copy that has `size` entries along its first axis, the new ones being `value`."""
    out = np.full((size, *array.shape[1:]), value, array.dtype)
    out[: len(array)] = array
    return out


def bucket(sizes: Sequence[int], needed: int, what: str) -> int:
    """Return the smallest of some rising sizes that holds `needed`."""
    for size in sizes:
        if size >= needed:
            return size
    raise ValueError(f"the step has {needed} {what}, and the largest bucket holds {sizes[-1]}")


def _up_to(sizes: Sequence[int], most: int) -> tuple[int, ...]:
    """The sizes that are needed for any count up to `most`."""
    return tuple(sizes[: 1 + sum(size < most for size in sizes)])


def _cut_at(sizes: Sequence[int], most: int) -> tuple[int, ...]:
    return tuple(dict.fromkeys(min(size, most) for size in sizes))


@dataclass(frozen=True, kw_only=True, slots=True)
class StepSizes:
    """Those of a backend's buckets that one model's steps can reach."""

    tokens: tuple[int, ...]
    contexts: tuple[int, ...]
    sampled: tuple[int, ...]
    """The rows of logits from which tokens are drawn."""
    scored: tuple[int, ...]
    """The rows of logits in a slice of a span."""
    top_logprobs: tuple[int, ...]
    edits: int
    block_size: int
    max_sequences: int

    @classmethod
    def of(cls, buckets: Buckets, spec: ModelSpec, info: ModelInfo, slice_rows: int) -> StepSizes:
        """`slice_rows` is the most rows of a span whose logits should exist at once."""
        fitting = [size for size in buckets.logits if size <= slice_rows] or buckets.logits[:1]
        return cls(
            tokens=_up_to(buckets.tokens, spec.max_num_batched_tokens),
            contexts=_cut_at(buckets.context or [info.max_model_len], info.max_model_len),
            sampled=_up_to(buckets.logits, spec.max_sampled_rows),
            scored=_up_to(fitting, min(spec.max_num_batched_tokens, info.max_model_len)),
            top_logprobs=_cut_at((0, *buckets.top_logprobs), info.vocab_size),
            edits=min(buckets.edits, info.vocab_size),
            block_size=spec.block_size,
            max_sequences=spec.max_sampled_rows,
        )

    def padded_layout(self, layout: BatchLayout, tokens: int, context: int) -> BatchLayout:
        """Give a layout `tokens` rows, and tables for `context` positions.

        The new rows form as few sequences as the tables allow, which write nothing and read block
        0. Empty sequences follow, so that the number of all follows from the two sizes.
        """
        rows, count = len(layout.positions), len(layout.seq_lens)
        if count > self.max_sequences:
            raise ValueError(
                f"the step has {count} sequences, and at most {self.max_sequences} fit"
            )
        sequences = min(tokens, self.max_sequences + -(-tokens // context))
        ends = np.minimum(rows + context * np.arange(sequences - count + 1), tokens)
        tables = np.zeros((sequences, -(-context // self.block_size)), np.int32)
        own = layout.block_tables[:, : tables.shape[1]]
        tables[:count, : own.shape[1]] = own
        return BatchLayout(
            positions=_joined(layout.positions, np.arange(tokens - rows) % context),
            slot_mapping=padded(layout.slot_mapping, tokens, -1),
            query_starts=_joined(layout.query_starts, ends[1:]),
            seq_lens=_joined(layout.seq_lens, np.diff(ends)),
            block_tables=tables,
        )


def _joined(first: Ints, second: NDArray[Any]) -> Ints:
    return np.concatenate([first, second], dtype=np.int32)


def padded_slots(slots: StateSlots, layout: BatchLayout) -> StateSlots:
    """Fit state slots to a padded layout. New sequences start from zeros, and write no state."""
    return StateSlots(
        read=padded(slots.read, len(layout.seq_lens), -1),
        write=padded(slots.write, len(layout.positions), -1),
    )


def check_spec(buckets: Buckets, spec: ModelSpec) -> None:
    """Refuse bounds that would allow a step which no bucket holds."""
    limits = buckets.limits()
    for name, asked in (
        ("max_num_batched_tokens", spec.max_num_batched_tokens),
        ("max_num_seqs", spec.max_sampled_rows),
        ("max_model_len", spec.max_model_len or 0),
    ):
        if asked > limits.get(name, asked):
            raise UnsupportedError(
                f"{name}={asked}: the runner's largest bucket holds {limits[name]}. The backend "
                "must declare the same buckets in its Capabilities"
            )
