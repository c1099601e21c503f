"""The definition of paged attention, one sequence and one head at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from fd_backends.contract import AttentionOptions, BatchLayout, Bools, Floats, Ints
from fd_backends.ops.numpy.cache_types import widened


def _runs_of_rows(layout: BatchLayout) -> Iterator[tuple[int, slice]]:
    """Each sequence's rows, a few at a time, so that memory doesn't grow as a prompt's square."""
    for sequence, (first, end) in enumerate(itertools.pairwise(layout.query_starts)):
        for start in range(first, end, 256):
            yield sequence, slice(start, min(start + 256, end))


def split_qkv(qkv: Floats, options: AttentionOptions) -> tuple[Floats, Floats]:
    """Return each row's query heads, and its keys and values in the layout of a slot.

    In latent attention, each query head has its latent query behind it.
    """
    counts = options.num_heads, options.num_kv_heads, options.num_kv_heads, options.num_heads
    columns = np.split(qkv, np.cumsum(options.qkv_widths)[:-1], axis=1)
    queries, keys, values, *latent = (
        part.reshape(len(qkv), count, -1) for part, count in zip(columns, counts, strict=False)
    )
    if latent:
        return np.concatenate([queries, *latent], axis=2), np.concatenate([keys, values], axis=2)
    return queries, np.concatenate([keys, values], axis=1)


def keys_and_values(context: Floats, kv_head: int, options: AttentionOptions) -> list[Floats]:
    """Return one head's keys and values from some slots. A latent value is a part of its key."""
    keys = context[:, kv_head]
    if options.latent_dim:
        return [keys, keys[:, options.head_dim :]]
    return [keys, context[:, options.num_kv_heads + kv_head]]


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
    """Attend the queries of `split_qkv` over a cache that already holds the step's keys."""
    block_size, group = cache.shape[1], options.num_heads // options.num_kv_heads
    out = np.empty((*queries.shape[:2], options.value_dim), queries.dtype)
    for sequence, rows in _runs_of_rows(layout):
        past = np.arange(length := layout.positions[rows][-1] + 1)
        stored = cache[layout.block_tables[sequence, past // block_size], past % block_size]
        context = widened(stored, options)
        distance = layout.positions[rows, None] - past
        seen = (distance >= 0) & (distance < (options.sliding_window or length))
        for head in range(options.num_heads):
            keys, values = keys_and_values(context, head // group, options)
            scores = queries[rows, head] @ keys.T * np.float32(options.scale)
            weights, total = softmax_terms(scores, seen, options, head)
            out[rows, head] = weights @ values / total
    return out
