"""The definition of paged attention, one sequence and one head at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from fd_backends.contract import AttentionOptions, BatchLayout, Bools, Floats, Ints


def _runs_of_rows(layout: BatchLayout) -> Iterator[tuple[int, slice]]:
    """Each sequence's rows, a few at a time, so that memory doesn't grow as a prompt's square."""
    for sequence, (first, end) in enumerate(itertools.pairwise(layout.query_starts)):
        for start in range(first, end, 256):
            yield sequence, slice(start, min(start + 256, end))


def softmax_terms(
    scores: Floats, seen: Bools, options: AttentionOptions, heads: int | Ints
) -> tuple[Floats, Floats]:
    """Return the softmax's numerators and its denominator, over the last axis of scaled scores.

    `heads` is the scores' query head, or one for each place along their last axis but one.
    """
    if (cap := options.soft_cap) is not None:
        scores = np.float32(cap) * np.tanh(scores / np.float32(cap))
    scores = np.where(seen, scores, -np.inf)
    sink = np.float32(-np.inf) if options.sinks is None else options.sinks.values[heads, None]
    largest = np.maximum(scores.max(axis=-1, keepdims=True), sink)
    weights = np.exp(scores - largest)
    return weights, weights.sum(axis=-1, keepdims=True) + np.exp(sink - largest)


def attend_densely(
    queries: Floats, cache: Floats, layout: BatchLayout, options: AttentionOptions
) -> Floats:
    """Attend queries [T, heads, head_dim] over a cache that already holds the step's keys."""
    block_size, group = cache.shape[1], options.num_heads // options.num_kv_heads
    out = np.empty_like(queries)
    for sequence, rows in _runs_of_rows(layout):
        past = np.arange(length := layout.positions[rows][-1] + 1)
        context = cache[layout.block_tables[sequence, past // block_size], past % block_size]
        distance = layout.positions[rows, None] - past
        seen = (distance >= 0) & (distance < (options.sliding_window or length))
        for head in range(options.num_heads):
            keys = context[:, head // group]
            values = context[:, options.num_kv_heads + head // group]
            scores = queries[rows, head] @ keys.T * np.float32(options.scale)
            weights, total = softmax_terms(scores, seen, options, head)
            out[rows, head] = weights @ values / total
    return out
