"""Sampling in Paddle, on the logits' device and for all rows at once. Nothing here waits for it."""

from __future__ import annotations

import math
from typing import Any, Final

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import (
    ALL_BANNED,
    NOT_FINITE,
    DrawSettings,
    LogitEdits,
    LogprobQuery,
    Scores,
    Tensor,
)

_CHUNK: Final = (
    256  # Masses are summed in chunks and then over them, so that float32 doesn't drift.
)
# Some devices have no bit shifts, so a mask is unpacked by looking its bytes up.
_BITS: Final = np.unpackbits(
    np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little"
).astype(np.float32)


def _beside(x: Tensor, array: NDArray[Any]) -> Tensor:
    return paddle.to_tensor(array, place=x.place)


def _column(x: Tensor, array: NDArray[Any]) -> Tensor:
    return _beside(x, array[:, None])


def fill(x: Tensor, where: Tensor, value: float) -> Tensor:
    return paddle.where(where.expand(x.shape), paddle.full_like(x, value), x)


def _exp(gaps: Tensor) -> Tensor:
    """On the CPU, Paddle clamps the exponent, which would give a banned token some weight."""
    return fill(gaps.exp(), gaps < -80, 0)


def _count(flags: Tensor) -> Tensor:
    return flags.astype("int32").sum(1, keepdim=True).astype("int32")


def _every_id(x: Tensor) -> Tensor:
    return paddle.arange(x.shape[1], dtype="int32").expand(x.shape)


def _first(flags: Tensor) -> Tensor:
    """[R, 1]. The lowest id that is flagged; past the last if none is."""
    return fill(_every_id(flags), flags.logical_not(), flags.shape[1]).min(1, keepdim=True)


def _take(x: Tensor, columns: Tensor) -> Tensor:
    return paddle.take_along_axis(x, columns, 1, broadcast=False)


def _chunks(weights: Tensor) -> Tensor:
    if missing := -weights.shape[1] % _CHUNK:
        weights = paddle.concat([weights, paddle.zeros([weights.shape[0], missing])], axis=1)
    return weights.reshape([0, -1, _CHUNK])


def _sum(weights: Tensor) -> Tensor:
    return _chunks(weights).sum(2).sum(1, keepdim=True)


def _running_sum(weights: Tensor) -> Tensor:
    within = _chunks(weights).cumsum(2)
    totals = within[:, :, -1]
    before = paddle.concat([paddle.zeros_like(totals[:, :1]), totals.cumsum(1)], axis=1)[:, :-1]
    return (within + before.unsqueeze(2)).flatten(1)[:, : weights.shape[1]]


def edit_logits(logits: Tensor, edits: LogitEdits) -> Tensor:
    out, width = logits.clone(), logits.shape[1]
    if edits.replacements is not None:
        paddle.index_put_(
            out, (_beside(out, edits.replacements.rows),), _beside(out, edits.replacements.logits)
        )
    flat = out.flatten()
    if (penalties := edits.penalties) is not None and len(penalties.history.ids):
        rows = penalties.history.row_indices()
        at = _beside(out, rows.astype(np.int64) * width + penalties.history.ids)
        x, counts = paddle.index_select(flat, at), _beside(out, penalties.history.values)
        repetition, presence, frequency = (
            _beside(out, values[rows])
            for values in (penalties.repetition, penalties.presence, penalties.frequency)
        )
        x = paddle.where(x > 0, x / repetition, x * repetition)
        paddle.index_put_(
            flat, (at,), paddle.where(counts > 0, x - (frequency * counts + presence), x)
        )
    if edits.bias is not None and len(edits.bias.ids):
        at = _beside(out, edits.bias.row_indices().astype(np.int64) * width + edits.bias.ids)
        paddle.index_put_(
            flat, (at,), paddle.index_select(flat, at) + _beside(out, edits.bias.values)
        )
    out = flat.reshape(logits.shape)
    if (masks := edits.masks) is not None:
        masked, bytes_ = _beside(out, masks.rows), _beside(out, masks.words.view(np.uint8).ravel())
        bits = paddle.index_select(_beside(out, _BITS), bytes_.astype("int32")).reshape(
            [len(masks.rows), -1]
        )
        paddle.index_put_(
            out, (masked,), fill(paddle.index_select(out, masked), bits[:, :width] == 0, -math.inf)
        )
    return out


def _is_top(x: Tensor, edge: Tensor, counts: Tensor) -> Tensor:
    """The top `counts` [R, 1] of each row, the last of which has the value `edge`."""
    above, tied = x > edge, x == edge
    return above.logical_or(
        tied.logical_and(tied.astype("int32").cumsum(1).astype("int32") <= counts - _count(above))
    )


def _in_nucleus(x: Tensor, top: Tensor, top_p: Tensor) -> Tensor:
    """Bisection finds the edge without a sort, and without a size that the host would wait for."""
    weights = _exp(x - top)
    goal = top_p * _sum(weights)
    # A million tokens 32 nats below the top hold less mass than a float32 can add to 1.
    low, high = top - 32, top
    for _ in range(32):
        middle = (low + high) / 2
        enough = _sum(fill(weights, x <= middle, 0)) >= goal
        low, high = paddle.where(enough, middle, low), paddle.where(enough, high, middle)
    edge = fill(x, x > high, -math.inf).max(1, keepdim=True)
    edge = paddle.where(goal > 0, edge, top)
    ties = ((goal - _sum(fill(weights, x <= edge, 0))) / (edge - top).exp()).ceil()
    ties = fill(ties, (ties >= 1).logical_not(), 1).clip(max=x.shape[1]).astype("int32")
    return _is_top(x, edge, _count(x > edge) + ties)


def _filter(x: Tensor, top: Tensor, settings: DrawSettings) -> Tensor:
    if settings.min_p.any():
        x = fill(x, _exp(x - top) < _column(x, settings.min_p), -math.inf)
    if (top_k := settings.top_k * (settings.top_k < x.shape[1])).any():
        k = _column(x, top_k.clip(min=1))
        kept = _is_top(x, _take(paddle.topk(x, int(top_k.max()))[0], k - 1), k)
        x = fill(x, kept.logical_not().logical_and(_column(x, top_k > 0)), -math.inf)
    if (settings.top_p < 1).any():
        kept = _in_nucleus(x, top, _column(x, settings.top_p))
        x = fill(x, kept.logical_not().logical_and(_column(x, settings.top_p < 1)), -math.inf)
    return x


def draw(
    logits: Tensor, settings: DrawSettings, keep_processed: bool
) -> tuple[Tensor, Tensor | None]:
    is_greedy = settings.temperatures == 0
    x = logits[:, : settings.vocab_limit] / _column(logits, settings.temperatures + is_greedy)
    broken = _count((x < math.inf).logical_not()) > 0
    x = fill(x, broken, 0)
    top, greedy = x.max(1, keepdim=True), _column(x, is_greedy)
    ids, empty = _first(x == top), top == -math.inf
    if not is_greedy.all():
        top = fill(top, empty, 0)
        x = _filter(x, top, settings)
        weights = _exp(x - top)
        mass, alive = _running_sum(weights), weights > 0
        first = _first(alive.logical_and(mass > _column(x, settings.uniforms) * mass[:, -1:]))
        last_alive = fill(_every_id(x), alive.logical_not(), 0).max(1, keepdim=True)
        ids = paddle.where(greedy, ids, paddle.minimum(first, last_alive))
    processed = None
    if keep_processed:
        processed = fill(x, greedy.logical_and(_every_id(x) != ids), -math.inf)
        if padding := logits.shape[1] - x.shape[1]:
            processed = paddle.concat(
                [processed, paddle.full([x.shape[0], padding], -math.inf)], axis=1
            )
    return fill(fill(ids, empty, ALL_BANNED), broken, NOT_FINITE).flatten(), processed


def _top_ids(x: Tensor, k: int) -> Tensor:
    """`topk` orders ties as it likes, so the ids are found from its values."""
    edge = paddle.topk(x, k)[0][:, -1:]
    kept = _is_top(x, edge, paddle.full(edge.shape, k, "int32"))
    by_id = paddle.topk(fill(_every_id(x), kept.logical_not(), x.shape[1] - 1), k, largest=False)[0]
    return _take(by_id, paddle.argsort(-_take(x, by_id), axis=1, stable=True))


def logprobs(logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
    x = logits if (query.temperatures == 1).all() else logits / _column(logits, query.temperatures)
    token, top = ids.clip(min=0).unsqueeze(1), x.max(1, keepdim=True)
    gaps = x - top
    weights = _exp(gaps)
    total, own = _sum(weights), _take(x, token)
    top_ids = _top_ids(x, query.width) if query.width else paddle.empty([x.shape[0], 0], "int32")
    values = paddle.concat([own, _take(x, top_ids)], axis=1) if query.width else own
    values = paddle.where(
        _column(x, query.normalize).expand(values.shape), values - top - total.log(), values
    )
    ahead = (x > own).logical_or((x == own).logical_and(_every_id(x) < token))
    entropy = (
        total.log() - _sum(weights * fill(gaps, weights == 0, 0)) / total if query.entropy else own
    )
    return Scores(
        values[:, 0], (_count(ahead) + 1).flatten(), top_ids, values[:, 1:], entropy.flatten()
    )
