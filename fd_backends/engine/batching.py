"""Turning a step's chunks into the `StepBatch` that a runner gets."""

from __future__ import annotations

import numpy as np

from fd_backends.contract import BatchLayout, CarriedTokens, Ints, ScoreSpan, StepBatch
from fd_backends.engine.scheduler import Chunk
from fd_backends.sampling.plan import make_query


def _ints(values: list[int]) -> Ints:
    return np.array(values, np.int32)


def first_scored_row(chunk: Chunk) -> int | None:
    """The position of the chunk's first row whose next prompt token still lacks its score."""
    sequence = chunk.sequence
    if not sequence.scores:
        return None
    first = max(chunk.start, sequence.scores.filled - 1)
    return first if first < min(chunk.end, len(sequence.sampler.prompt) - 1) else None


def build_batch(chunks: list[Chunk], block_size: int) -> StepBatch:
    tokens: list[int] = []
    starts, sample_rows, carried_rows, sources, spans = [0], [], [], [], []
    tables = np.zeros((len(chunks), max(len(chunk.sequence.blocks) for chunk in chunks)), np.int32)
    for number, chunk in enumerate(chunks):
        sequence = chunk.sequence
        if (first := first_scored_row(chunk)) is not None:
            assert sequence.scores is not None
            targets = _ints(list(sequence.sampler.prompt[first + 1 : chunk.end + 1]))
            query = make_query([sequence.scores.question] * len(targets))
            spans.append(
                ScoreSpan(first_row=len(tokens) + first - chunk.start, targets=targets, query=query)
            )
        tokens += sequence.tokens(chunk.start, chunk.end)
        if chunk.end > sequence.length:
            carried_rows.append(len(tokens))
            sources.append(sequence.pending_row)
            tokens.append(0)
        if chunk.draws:
            sample_rows.append(len(tokens) - 1)
        starts.append(len(tokens))
        tables[number, : len(sequence.blocks)] = sequence.blocks

    query_starts, seq_lens = _ints(starts), _ints([chunk.end for chunk in chunks])
    owners = np.repeat(np.arange(len(chunks)), np.diff(query_starts))
    positions = np.arange(len(tokens), dtype=np.int32) + (seq_lens - query_starts[1:])[owners]
    slots = tables[owners, positions // block_size] * block_size + positions % block_size
    slots[positions < _ints([chunk.first_unwritten for chunk in chunks])[owners]] = -1
    return StepBatch(
        token_ids=_ints(tokens),
        layout=BatchLayout(
            positions=positions,
            slot_mapping=slots,
            query_starts=query_starts,
            seq_lens=seq_lens,
            block_tables=tables,
        ),
        sample_rows=_ints(sample_rows),
        score_spans=tuple(spans),
        carried=CarriedTokens(rows=_ints(carried_rows), sources=_ints(sources))
        if sources
        else None,
    )
