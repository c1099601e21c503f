"""The inputs with which `StaticRunner` meets each of its programs. Their results mean nothing."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fd_backends.contract import (
    BatchLayout,
    CarriedTokens,
    ModelInfo,
    Penalties,
    Replacements,
    SamplingPlan,
    ScoreSpan,
    StateSlots,
    StepBatch,
)
from fd_backends.runner.largest_step import full_plan, full_query


def idle_step(info: ModelInfo) -> StepBatch:
    """Build a step of one row, which writes nothing and samples nothing."""
    zero = np.zeros(1, np.int32)
    layout = BatchLayout(
        positions=zero,
        slot_mapping=zero - 1,
        query_starts=np.arange(2, dtype=np.int32),
        seq_lens=zero + 1,
        block_tables=zero[None],
    )
    return StepBatch(
        token_ids=zero,
        layout=layout,
        other_layouts=(layout,) * (len(info.cache_groups) - 1),
        sample_rows=zero[:0],
        states=StateSlots(read=zero - 1, write=zero - 1) if info.state_bytes else None,
    )


def carried_token() -> CarriedTokens:
    """Take the first row's token from the step before."""
    return CarriedTokens(rows=np.zeros(1, np.int32), sources=np.zeros(1, np.int32))


def spans(rows: int, widths: Sequence[int]) -> tuple[ScoreSpan, ...]:
    """Build a span for each number of top tokens."""
    targets = np.zeros(rows, np.int32)
    return tuple(ScoreSpan(first_row=0, targets=targets, query=full_query(rows, k)) for k in widths)


def plans(rows: int, vocab_size: int, widths: Sequence[int]) -> Iterator[SamplingPlan]:
    """Yield a plan with every kind of edit and no query, and then one for each number of tokens."""
    plan, ones = full_plan(rows, vocab_size, 0), np.ones(rows, np.float32)
    assert plan.edits and plan.edits.bias
    edits = replace(
        plan.edits,
        replacements=Replacements(
            rows=np.zeros(1, np.int32), logits=np.zeros((1, vocab_size), np.float32)
        ),
        penalties=Penalties(
            history=plan.edits.bias, repetition=ones, presence=ones, frequency=ones
        ),
    )
    yield SamplingPlan(draw=plan.draw, edits=edits)
    for width in widths:
        yield replace(full_plan(rows, vocab_size, width), edits=None)
