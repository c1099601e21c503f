"""The definition of sampling, one row at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    ALL_BANNED,
    NOT_FINITE,
    DrawSettings,
    Floats,
    Ints,
    LogitEdits,
    LogprobQuery,
    Scores,
)
from fd_backends.contract.sampling import blank_scores


def edit_logits(logits: Floats, edits: LogitEdits) -> Floats:
    """Return a copy of the logits with the edits applied, as `Ops.edit_logits` does."""
    out = logits.copy()
    if edits.replacements is not None:
        out[edits.replacements.rows] = edits.replacements.logits
    if (penalties := edits.penalties) is not None:
        rows, ids, counts = (
            penalties.history.row_indices(),
            penalties.history.ids,
            penalties.history.values,
        )
        x, repetition = out[rows, ids], penalties.repetition[rows]
        x = np.where(x > 0, x / repetition, x * repetition)
        out[rows, ids] = np.where(
            counts > 0, x - (penalties.frequency[rows] * counts + penalties.presence[rows]), x
        )
    if edits.bias is not None:
        out[edits.bias.row_indices(), edits.bias.ids] += edits.bias.values
    if edits.masks is not None:
        allowed = np.unpackbits(
            edits.masks.words.view(np.uint8), axis=1, count=out.shape[1], bitorder="little"
        )
        out[edits.masks.rows] = np.where(allowed, out[edits.masks.rows], -np.inf)
    return out


def _in_order(x: Floats, ids: NDArray[np.intp]) -> NDArray[np.intp]:
    return ids[np.argsort(-x[ids], kind="stable")]


def _top(x: Floats, k: int) -> NDArray[np.intp]:
    return _in_order(x, np.flatnonzero(x >= np.partition(x, -k)[-k]))[:k]


def _only(x: Floats, ids: Any) -> Floats:
    out = np.full_like(x, -np.inf)
    out[ids] = x[ids]
    return out


def _weights(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max())
    return weights


def _filter(x: Floats, min_p: float, top_k: int, top_p: float) -> Floats:
    if min_p > 0:
        x = _only(x, _weights(x) >= min_p)
    if 0 < top_k < len(x):
        x = _only(x, _top(x, top_k))
    if top_p < 1:
        weights = _weights(x)
        total = weights.sum(dtype=np.float64)
        # Lighter tokens than this hold less than 1 - p together, so none of them is needed.
        ids = _in_order(x, np.flatnonzero(weights >= min(1, (1 - top_p) * total / len(x))))
        x = _only(
            x, ids[: np.searchsorted(np.cumsum(weights[ids], dtype=np.float64), top_p * total) + 1]
        )
    return x


def draw(
    logits: Floats, settings: DrawSettings, keep_processed: bool
) -> tuple[Ints, Floats | None]:
    """Filter each row of logits and draw its token, as `Ops.draw` does."""
    ids = np.empty(len(logits), np.int32)
    processed = np.full_like(logits, -np.inf)
    for row, temperature in enumerate(settings.temperatures):
        with np.errstate(over="ignore"):
            x = logits[row, : settings.vocab_limit] / (temperature or np.float32(1))
        if not np.isfinite(top := x.max()):
            ids[row] = ALL_BANNED if top == -np.inf else NOT_FINITE
            continue
        if temperature == 0:
            x = _only(x, x.argmax())
        else:
            x = _filter(
                x, float(settings.min_p[row]), int(settings.top_k[row]), float(settings.top_p[row])
            )
        mass = np.cumsum(_weights(x), dtype=np.float64)
        ids[row] = np.searchsorted(mass, settings.uniforms[row] * mass[-1], side="right")
        processed[row, : len(x)] = x
    return ids, processed if keep_processed else None


def logprobs(logits: Floats, ids: Ints, query: LogprobQuery) -> Scores[NDArray[Any]]:
    """Score one given token in each row of logits, as `Ops.logprobs` does."""
    scores = blank_scores(len(logits), query.width)
    for row in np.flatnonzero((query.top_k >= 0) & (ids >= 0)):
        x, token, k = logits[row] / query.temperatures[row], ids[row], int(query.top_k[row])
        if not np.isfinite(x.max()):
            scores.logprobs[row] = scores.entropy[row] = np.nan
            continue
        log_softmax = x - x.max() - np.float32(np.log(_weights(x).sum(dtype=np.float64)))
        values = log_softmax if query.normalize[row] else x
        scores.logprobs[row] = values[token]
        scores.ranks[row] = (
            1 + np.count_nonzero(x[:token] >= x[token]) + np.count_nonzero(x[token:] > x[token])
        )
        if k:
            top = scores.top_ids[row, :k] = _top(x, k)
            scores.top_logprobs[row, :k] = values[top]
        if query.entropy:
            possible = log_softmax[x > -np.inf]
            scores.entropy[row] = 0 - (np.exp(possible) * possible).sum(dtype=np.float64)
    return scores
