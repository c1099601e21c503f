"""One step: a flat, ragged batch of T token rows from S sequences, and its results.

The arrays are C-contiguous and belong to the engine, which leaves them unchanged. A runner may
keep them until it has returned the step's result, and never writes to them.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fd_backends.contract.arrays import Ints
from fd_backends.contract.recurrent import StateSlots
from fd_backends.contract.sampling import LogprobQuery, Scores


@dataclass(frozen=True, kw_only=True, slots=True)
class BatchLayout:
    """Where each row stands in its sequence and in the cache.

    A sequence brings one or more rows with consecutive positions. Prefill chunks and decode
    tokens come in any order. Position p of sequence s lives in the cache slot
    `block_tables[s, p // block_size] * block_size + p % block_size`. A row attends to the slots of
    its sequence up to its own position, as they are after that sequence's writes in this step. No
    other sequence writes them in the same step. Slots past its sequence's end, and other blocks,
    may hold anything, NaN included.

    With `Buckets`, the ops get a padded layout. Its padding rows form sequences that write nothing
    and read block 0, and its last sequences have no rows and a length of 0.
    """

    positions: Ints
    """[T]"""
    slot_mapping: Ints
    """[T]. The slot that takes the row's key and value. -1 writes nothing: an earlier step has
    filled that position, in a block that other sequences may share."""
    query_starts: Ints
    """[S + 1]. Sequence s owns the rows `query_starts[s]:query_starts[s + 1]`."""
    seq_lens: Ints
    """[S]. One more than the position of the sequence's last row."""
    block_tables: Ints
    """[S, W], no wider than `max_model_len` needs. Entries past a sequence's last position are
    valid block ids without meaning.

    Entries that lie wholly behind the sliding window of a `CacheGroup` may repeat the oldest block
    that the sequence still holds. That one is full of its own keys and values, so a kernel may
    either skip these positions or read and mask them."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ScoreSpan:
    """Consecutive rows of one sequence, whose raw logits are scored against known tokens."""

    first_row: int
    targets: Ints
    """[N]. The token that follows row `first_row + n`."""
    query: LogprobQuery


@dataclass(frozen=True, kw_only=True, slots=True)
class CarriedTokens:
    """Inputs that the previous step drew, and that may not have reached the host yet."""

    rows: Ints
    """[N]. Rows of this step, whose entries in `token_ids` are placeholders."""
    sources: Ints
    """[N]. Indices into the previous step's `sample_rows`. A failed draw is carried as id 0."""


@dataclass(frozen=True, kw_only=True, slots=True)
class StepBatch:
    """The input of `ModelRunner.forward`."""

    token_ids: Ints
    """[T]"""
    layout: BatchLayout
    sample_rows: Ints
    """[R], rising. The rows that draw a token. A sequence may have none, one or several."""
    score_spans: tuple[ScoreSpan, ...] = ()
    """A span's results must not depend on the other spans, nor a draw on any span."""
    carried: CarriedTokens | None = None
    """Set only for a backend that declares `Feature.OVERLAP`."""
    other_layouts: tuple[BatchLayout, ...] = ()
    """For each of `ModelInfo.cache_groups` after the first, `layout` with its slots and tables."""
    states: StateSlots | None = None
    """Set in every step of a model whose `ModelInfo.state_bytes` is not 0, and for no other."""


@dataclass(frozen=True, kw_only=True, slots=True)
class StepResult:
    """The output of `ModelRunner.collect`, on the host and in the batch's order."""

    token_ids: Ints
    """[R]. A row that fails holds `ALL_BANNED` or `NOT_FINITE`, and harms no other row.
    Empty if `sample` was not called."""
    raw_scores: Scores[NDArray[Any]] | None = None
    """The answer to `SamplingPlan.raw_query`."""
    processed_scores: Scores[NDArray[Any]] | None = None
    """The answer to `SamplingPlan.processed_query`."""
    span_scores: tuple[Scores[NDArray[Any]], ...] = ()
    """One per `StepBatch.score_spans`."""
    routed_experts: Ints | None = None
    """[T, sparse layers * top_k]. The experts that each row was sent to, layer after layer."""
