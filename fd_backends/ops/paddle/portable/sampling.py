"""Sampling in Paddle, on the logits' device and for all rows at once. Nothing here waits for it.

It keeps to kernels that every device has. So ids and counts are float32, which is exact up to 16
million, and a mask is unpacked by looking its bytes up, with no bit shift.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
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
    SparseRows,
    Tensor,
)

_CHUNK: Final = 256  # Masses are summed in chunks and then over them, or float32 would drift.
_MAX_TOP_K: Final = 128  # Top-k kernels are made for small k. Past this, the row is sorted.
_BITS: Final = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


def _fill(x: Tensor, where: Tensor, value: float) -> Tensor:
    return paddle.where(where.expand(x.shape), paddle.full_like(x, value), x)


def _keep(x: Tensor, where: Tensor, otherwise: float) -> Tensor:
    return paddle.where(where.expand(x.shape), x, paddle.full_like(x, otherwise))


def _exp(gaps: Tensor) -> Tensor:
    """On the CPU, Paddle clamps the exponent, which would give a banned token some weight."""
    return _fill(gaps.exp(), gaps < -80, 0)


def _count(flags: Tensor) -> Tensor:
    return flags.astype("float32").sum(1, keepdim=True)


def _take(x: Tensor, columns: Tensor) -> Tensor:
    return paddle.take_along_axis(x, columns.astype("int32"), 1, broadcast=False)


def _chunks(weights: Tensor) -> Tensor:
    if missing := -weights.shape[1] % _CHUNK:
        padding = paddle.zeros([weights.shape[0], missing], "float32")
        weights = paddle.concat([weights, padding], axis=1)
    return weights.reshape([0, -1, _CHUNK])


def _sum(weights: Tensor) -> Tensor:
    return _chunks(weights).sum(2).sum(1, keepdim=True)


def _running_sum(weights: Tensor) -> Tensor:
    within = _chunks(weights).cumsum(2)
    totals = within[:, :, -1]
    before = paddle.concat([paddle.zeros_like(totals[:, :1]), totals.cumsum(1)], axis=1)[:, :-1]
    return (within + before.unsqueeze(2)).flatten(1)[:, : weights.shape[1]]


def _top_values(x: Tensor, k: int) -> Tensor:
    if k <= _MAX_TOP_K:
        return paddle.topk(x, k)[0]
    return paddle.sort(x, axis=1, descending=True)[:, :k]


def _is_top(x: Tensor, top_values: Tensor, counts: Tensor) -> Tensor:
    """Which tokens are the top `counts` [R, 1] of their row. Kernels order ties as they like."""
    edge = _take(top_values, counts - 1)
    above, tied = x > edge, x == edge
    return above.logical_or(
        tied.logical_and(tied.astype("float32").cumsum(1) <= counts - _count(above))
    )


class Sampler:
    """Implements the three sampling ops in Paddle, and keeps their constants on the device."""

    def __init__(self, upload: Callable[[Sequence[NDArray[Any]]], list[Tensor]]) -> None:
        self._upload = upload
        self._constants: dict[object, Tensor] = {}

    def _constant(self, key: object, make: Callable[[], NDArray[Any]]) -> Tensor:
        if key not in self._constants:
            [self._constants[key]] = self._upload([make().astype(np.float32)])
        return self._constants[key]

    def _column(self, array: NDArray[Any]) -> Tensor:
        return self._upload([array[:, None].astype(np.float32)])[0]

    def _ids(self, x: Tensor) -> Tensor:
        return self._constant(x.shape[1], lambda: np.arange(x.shape[1])).expand(x.shape)

    def _first(self, flags: Tensor) -> Tensor:
        """[R, 1]. The lowest id that is flagged; past the last if none is."""
        return _keep(self._ids(flags), flags, flags.shape[1]).min(1, keepdim=True)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        """Return a copy of the logits with the edits applied, as `Ops.edit_logits` does."""
        out, width = logits.clone(), logits.shape[1]
        if replaced := edits.replacements:
            rows, values = self._upload([replaced.rows, replaced.logits])
            paddle.index_put_(out, (rows,), values)
        flat = out.flatten()

        def entries(sparse: SparseRows) -> tuple[Tensor, Tensor, Tensor]:
            places = sparse.row_indices().astype(np.int64) * width + sparse.ids
            at, values = self._upload([places, sparse.values])
            return at, paddle.index_select(flat, at), values

        if (penalties := edits.penalties) and len(penalties.history.ids):
            (at, x, counts), owners = entries(penalties.history), penalties.history.row_indices()
            costs = penalties.frequency[owners], penalties.presence[owners]
            repetition, frequency, presence = self._upload([penalties.repetition[owners], *costs])
            x = paddle.where(x > 0, x / repetition, x * repetition)
            x = paddle.where(counts > 0, x - (frequency * counts + presence), x)
            paddle.index_put_(flat, (at,), x)
        if edits.bias and len(edits.bias.ids):
            at, x, bias = entries(edits.bias)
            paddle.index_put_(flat, (at,), x + bias)
        out = flat.reshape(logits.shape)
        if masks := edits.masks:
            rows, bytes_ = self._upload([masks.rows, masks.words.view(np.uint8).ravel()])
            bits = paddle.index_select(self._constant("bits", _BITS.copy), bytes_.astype("int32"))
            allowed = bits.reshape([len(masks.rows), -1])[:, :width] > 0
            paddle.index_put_(
                out, (rows,), _keep(paddle.index_select(out, rows), allowed, -math.inf)
            )
        return out

    def _filter(self, x: Tensor, top: Tensor, settings: DrawSettings) -> Tensor:
        size = x.shape[1]
        if settings.min_p.any():
            x = _fill(x, _exp(x - top) < self._column(settings.min_p), -math.inf)
        if (top_k := settings.top_k * (settings.top_k < size)).any():
            k = self._column(top_k)
            kept = _is_top(x, _top_values(x, int(top_k.max())), k.clip(min=1))
            x = _keep(x, kept.logical_or((k == 0).expand(x.shape)), -math.inf)
        if (filtered := settings.top_p < 1).any():
            # A row's own top_k bounds its nucleus. Sums in chunks don't depend on the width.
            values = _top_values(x, int(np.where(top_k, top_k, size)[filtered].max()))
            mass, p = _running_sum(_exp(values - top)), self._column(settings.top_p)
            counts = (_count(mass < p * mass[:, -1:]) + 1).clip(max=values.shape[1])
            x = _keep(x, _is_top(x, values, counts).logical_or((p == 1).expand(x.shape)), -math.inf)
        return x

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Filter each row of logits and draw its token, as `Ops.draw` does."""
        is_greedy = settings.temperatures == 0
        x = logits[:, : settings.vocab_limit] / self._column(settings.temperatures + is_greedy)
        broken = _count(x < math.inf) < x.shape[1]
        x = _fill(x, broken, 0)
        top, greedy = x.max(1, keepdim=True), self._column(is_greedy) > 0
        ids, empty = self._first(x == top), top == -math.inf
        if not is_greedy.all():
            top = _fill(top, empty, 0)
            x = self._filter(x, top, settings)
            weights = _exp(x - top)
            mass, alive = _running_sum(weights), weights > 0
            passed = mass > self._column(settings.uniforms) * mass[:, -1:]
            last_alive = _keep(self._ids(x), alive, 0).max(1, keepdim=True)
            drawn = paddle.minimum(self._first(alive.logical_and(passed)), last_alive)
            ids = paddle.where(greedy, ids, drawn)
        processed = None
        if keep_processed:
            others = greedy.expand(x.shape).logical_and(self._ids(x) != ids)
            processed = _fill(x, others, -math.inf)
            if padding := logits.shape[1] - x.shape[1]:
                banned = paddle.full([x.shape[0], padding], -math.inf, "float32")
                processed = paddle.concat([processed, banned], axis=1)
        ids = _fill(_fill(ids, empty, ALL_BANNED), broken, NOT_FINITE)
        return ids.flatten().astype("int32"), processed

    def _top_ids(self, x: Tensor, k: int) -> Tensor:
        kept = _is_top(x, _top_values(x, k), paddle.full([x.shape[0], 1], k, "float32"))
        by_id = -_top_values(_keep(-self._ids(x), kept, 1 - x.shape[1]), k)
        return _take(by_id, paddle.argsort(-_take(x, by_id), axis=1, stable=True))

    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        """Score one given token in each row of logits, as `Ops.logprobs` does."""
        plain, width = (query.temperatures == 1).all(), query.width
        x = logits if plain else logits / self._column(query.temperatures)
        token, top = ids.astype("float32").clip(min=0).unsqueeze(1), x.max(1, keepdim=True)
        gaps = x - top
        weights = _exp(gaps)
        total, own = _sum(weights), _take(x, token)
        top_ids = self._top_ids(x, width) if width else paddle.empty([x.shape[0], 0], "int32")
        values = paddle.concat([own, _take(x, top_ids)], axis=1) if width else own
        normalized = (self._column(query.normalize) > 0).expand(values.shape)
        values = paddle.where(normalized, values - top - total.log(), values)
        ahead = (x > own).logical_or((x == own).logical_and(self._ids(x) < token))
        entropy = own
        if query.entropy:
            entropy = total.log() - _sum(weights * _fill(gaps, weights == 0, 0)) / total
        return Scores(
            logprobs=values[:, 0],
            ranks=(_count(ahead) + 1).flatten().astype("int32"),
            top_ids=top_ids.astype("int32"),
            top_logprobs=values[:, 1:] if width else paddle.empty([x.shape[0], 0], "float32"),
            entropy=entropy.flatten(),
        )
