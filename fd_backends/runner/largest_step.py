"""The step that needs the most memory within a model's bounds."""

from __future__ import annotations

from typing import Final

import numpy as np

from fd_backends.contract import (
    BatchLayout,
    DrawSettings,
    LogitEdits,
    LogprobQuery,
    ModelInfo,
    ModelSpec,
    SamplingPlan,
    ScoreSpan,
    SparseRows,
    StateSlots,
    StepBatch,
    TokenMasks,
)

USUAL_TOP_K: Final = 20


def largest_step(
    spec: ModelSpec, info: ModelInfo, scored_rows: int, top_k: int = USUAL_TOP_K
) -> tuple[StepBatch, SamplingPlan]:
    """Build the step that needs the most memory, so that the runner can measure that need.

    It uses every row and sequence, and asks for prompt logprobs and all of sampling.

    It writes no slot and reads only block 0 and state 0, so its results mean nothing.
    """
    count, top_k = spec.max_sampled_rows, min(top_k, info.vocab_size)
    spare = spec.max_num_batched_tokens - count
    longest = info.max_model_len - 1
    lengths = 1 + np.clip(spare - longest * np.arange(count), 0, longest).astype(np.int32)
    starts = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    scored = min(scored_rows, int(lengths[0]))
    span = ScoreSpan(
        first_row=0, targets=np.zeros(scored, np.int32), query=full_query(scored, top_k)
    )
    layout = BatchLayout(
        positions=np.arange(starts[-1], dtype=np.int32) - np.repeat(starts[:-1], lengths),
        slot_mapping=np.full(starts[-1], -1, np.int32),
        query_starts=starts,
        seq_lens=lengths,
        block_tables=np.zeros((count, -(-lengths[0] // spec.block_size)), np.int32),
    )
    states = StateSlots(read=np.zeros(count, np.int32), write=layout.slot_mapping)
    batch = StepBatch(
        token_ids=np.zeros(starts[-1], np.int32),
        layout=layout,
        other_layouts=(layout,) * (len(info.cache_groups) - 1),
        sample_rows=starts[1:] - 1,
        score_spans=(span,),
        states=states if info.state_bytes else None,
    )
    return batch, full_plan(count, info.vocab_size, top_k)


def full_query(rows: int, top_k: int) -> LogprobQuery:
    """Build a query that asks for everything about each row."""
    return LogprobQuery(
        temperatures=np.ones(rows, np.float32),
        normalize=np.ones(rows, bool),
        top_k=np.full(rows, top_k, np.int32),
        entropy=True,
    )


def full_plan(rows: int, vocab_size: int, top_k: int) -> SamplingPlan:
    """Build a plan with every filter, a bias, masks and both queries."""
    half, query = np.full(rows, 0.5, np.float32), full_query(rows, top_k)
    return SamplingPlan(
        draw=DrawSettings(
            vocab_limit=vocab_size,
            temperatures=half,
            min_p=half,
            top_k=np.where(np.arange(rows) % 2, query.top_k, 0),  # top_p alone may sort whole rows.
            top_p=half,
            uniforms=half,
        ),
        edits=LogitEdits(
            bias=SparseRows(
                offsets=np.arange(rows + 1, dtype=np.int32),
                ids=np.zeros(rows, np.int32),
                values=half,
            ),
            masks=TokenMasks(
                rows=np.arange(rows, dtype=np.int32),
                words=np.full((rows, -(-vocab_size // 32)), -1, np.int32),
            ),
        ),
        raw_query=query,
        processed_query=query,
    )
