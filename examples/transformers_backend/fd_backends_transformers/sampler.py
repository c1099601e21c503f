"""Sampling, straight from the contract's docstrings. It favours brevity: it sorts whole rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from fd_backends import contract


def entries(sparse: contract.SparseRows, row: int) -> tuple[contract.Ints, contract.Floats]:
    """Return the token ids and the values of one row."""
    own = slice(sparse.offsets[row], sparse.offsets[row + 1])
    return sparse.ids[own], sparse.values[own]


def edit(raw: contract.Floats, edits: contract.LogitEdits) -> contract.Floats:
    """Return a copy of the logits with the edits applied."""
    logits = raw.copy()
    if edits.replacements:
        logits[edits.replacements.rows] = edits.replacements.logits
    for r, row in enumerate(logits):
        if p := edits.penalties:
            ids, counts = entries(p.history, r)
            row[ids] = np.where(
                row[ids] > 0, row[ids] / p.repetition[r], row[ids] * p.repetition[r]
            )
            row[ids] -= p.frequency[r] * counts + p.presence[r] * (counts > 0)
        if edits.bias:
            ids, values = entries(edits.bias, r)
            row[ids] += values
    if edits.masks:
        tokens = np.arange(logits.shape[1])
        for r, words in zip(edits.masks.rows, edits.masks.words, strict=True):
            logits[r, (words[tokens // 32] >> tokens % 32) & 1 == 0] = -np.inf
    return logits


def draw(row: contract.Floats, settings: contract.DrawSettings, r: int) -> int:
    """Draw the token of row `r`, and leave the processed logits in `row`."""
    row[settings.vocab_limit :] = -np.inf
    row /= settings.temperatures[r] or 1
    if not np.isfinite(row.max()):
        return contract.ALL_BANNED if row.max() == -np.inf else contract.NOT_FINITE
    order = np.argsort(-row, kind="stable")
    weights = np.exp(row[order].astype(np.float64) - row.max())
    most = 1 if settings.temperatures[r] == 0 else settings.top_k[r] or len(row)
    mass = np.cumsum(weights[weights >= settings.min_p[r]][:most])
    kept = (
        len(mass)
        if settings.top_p[r] == 1
        else 1 + np.searchsorted(mass, settings.top_p[r] * mass[-1])
    )
    row[order[kept:]] = -np.inf
    mass = np.cumsum(np.exp(row.astype(np.float64) - row.max()))
    return int(np.searchsorted(mass, settings.uniforms[r] * mass[-1], side="right"))


def score(
    rows: Iterable[contract.Floats], ids: contract.Ints, query: contract.LogprobQuery
) -> contract.Scores[Any]:
    """Answer a logprob query about one given token in each row of logits."""
    kinds, count = (np.float32, np.int32, np.int32, np.float32, np.float32), len(ids)
    shapes = (count, count, (count, query.width), (count, query.width), count)
    out = contract.Scores[Any](*(np.zeros(s, kind) for s, kind in zip(shapes, kinds, strict=True)))
    for r, (row, token, k) in enumerate(zip(rows, ids, query.top_k, strict=True)):
        if token < 0 or k < 0:
            continue
        x = row.astype(np.float64) / query.temperatures[r]
        logs = x - x.max() - np.log(np.exp(x - x.max()).sum())
        values = logs if query.normalize[r] else x
        out.logprobs[r] = values[token]
        out.ranks[r] = 1 + (x > x[token]).sum() + (x[:token] == x[token]).sum()
        if k:
            out.top_ids[r, :k] = np.argsort(-x, kind="stable")[:k]
            out.top_logprobs[r, :k] = values[out.top_ids[r, :k]]
        if query.entropy:
            out.entropy[r] = -np.exp(logs) @ np.where(x > -np.inf, logs, 0)
    return out
