"""Turning a step's chunks into the `StepBatch` that a runner gets."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np

from fd_backends.contract import BatchLayout, CarriedTokens, Ints, ScoreSpan, StateSlots, StepBatch
from fd_backends.engine.scheduling.step import Chunk
from fd_backends.sampling.plan import make_query


def ints(values: Iterable[int]) -> Ints:
    """Make the int32 array that the contract wants."""
    return np.fromiter(values, np.int32)


def scored_chunks(chunks: list[Chunk]) -> list[tuple[int, int]]:
    """Each chunk with a row whose next prompt token lacks its score, and that row's position."""
    return [
        (number, first)
        for number, chunk in enumerate(chunks)
        if (scores := chunk.sequence.prompt_scores)
        and not scores.complete
        and (first := max(chunk.start, scores.filled - 1))
        < min(chunk.end, len(chunk.sequence.prompt) - 1)
    ]


def _span(chunk: Chunk, first: int, chunk_row: int) -> ScoreSpan:
    assert chunk.sequence.prompt_scores is not None
    targets = ints(chunk.sequence.prompt[first + 1 : chunk.end + 1])
    query = make_query([chunk.sequence.prompt_scores.query] * len(targets))
    return ScoreSpan(first_row=chunk_row + first - chunk.start, targets=targets, query=query)


def lay_out(
    firsts: Ints, ends: Ints, num_written: Ints, blocks: list[array[int]], block_size: int
) -> BatchLayout:
    """Place each sequence's positions from `firsts` to `ends` in one flat batch, and in its blocks.

    Positions before `num_written` are in the cache already, and are not written again.
    """
    starts = np.zeros(len(blocks) + 1, np.int32)
    np.cumsum(ends - firsts, out=starts[1:])
    widths = ints(map(len, blocks))
    tables = np.zeros((len(blocks), widths.max()), np.int32)
    tables[np.arange(tables.shape[1]) < widths[:, None]] = np.frombuffer(b"".join(blocks), np.int32)
    owners = np.repeat(np.arange(len(blocks)), ends - firsts)
    positions = np.arange(len(owners), dtype=np.int32) + (ends - starts[1:])[owners]
    slots = tables[owners, positions // block_size] * block_size + positions % block_size
    slots[positions < num_written[owners]] = -1
    return BatchLayout(
        positions=positions,
        slot_mapping=slots,
        query_starts=starts,
        seq_lens=ends,
        block_tables=tables,
    )


def build_batch(
    chunks: list[Chunk], scored: list[tuple[int, int]], block_size: int, states: StateSlots | None
) -> StepBatch:
    """Lay the chunks out as one flat batch, column by column, with no Python call for each row."""
    sequences = [chunk.sequence for chunk in chunks]
    firsts, ends = ints([c.start for c in chunks]), ints([c.end for c in chunks])
    drafts = [chunk.drafts for chunk in chunks]
    allocations = [chunk.allocation for chunk in chunks]
    lengths = ends + ints(map(len, drafts)) if any(drafts) else ends
    written = ints([one.num_written for one in allocations])
    layout, *other_layouts = [
        lay_out(firsts, lengths, written, [one.tables[group] for one in allocations], block_size)
        for group in range(len(allocations[0].tables))
    ]
    starts, known = layout.query_starts, ints([sequence.length for sequence in sequences])
    tokens = np.zeros(starts[-1], np.int32)
    for number in np.flatnonzero(firsts < known).tolist():
        part = sequences[number].tokens(chunks[number].start, chunks[number].end)
        part += drafts[number]
        row = starts.item(number)
        tokens[row : row + len(part)] = part

    last_rows, carries = starts[:-1] + (ends - firsts - 1), ends > known
    sample_rows = last_rows[np.fromiter([chunk.samples for chunk in chunks], bool)]
    if any(drafts):
        is_draft = layout.positions >= np.repeat(ends, np.diff(starts))
        sample_rows = np.union1d(sample_rows, np.flatnonzero(is_draft)).astype(np.int32)
    sources = ints([chunk.source_row for chunk in chunks])[carries]
    return StepBatch(
        token_ids=tokens,
        layout=layout,
        other_layouts=tuple(other_layouts),
        states=states,
        sample_rows=sample_rows,
        score_spans=tuple(_span(chunks[n], first, starts.item(n)) for n, first in scored),
        carried=CarriedTokens(rows=last_rows[carries], sources=sources) if len(sources) else None,
    )
