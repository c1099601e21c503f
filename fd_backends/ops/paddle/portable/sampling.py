"""Sampling in Paddle, on the logits' device and for all rows at once.

Only `top_k` and `top_p` wait for the device, in `cut_offs`. Paddle has one stream, so the step
would wait for its tokens a moment later anyway.

It keeps to kernels that every device has. So ids and counts are float32, which is exact up to 16
million, and a mask is unpacked by looking its bytes up, with no bit shift.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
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
from fd_backends.contract.ops import Upload
from fd_backends.ops.paddle.portable.constants import Constants
from fd_backends.ops.paddle.portable.cut_offs import (
    CHUNK,
    MAX_TOP_K,
    CutOffs,
    Rows,
    find_cut_offs,
    in_chunks,
)

# A token this far below the top has no weight. On the CPU, Paddle clamps the exponent, so a banned
# token would otherwise have some.
_MIN_GAP: Final = -80
_LOWEST: Final = float(np.finfo(np.float32).min)
_BITS: Final = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")


def _fill(x: Tensor, where: Tensor, value: float) -> Tensor:
    return paddle.where(where.expand(x.shape), paddle.full_like(x, value), x)


def _keep(x: Tensor, where: Tensor, otherwise: float) -> Tensor:
    return paddle.where(where.expand(x.shape), x, paddle.full_like(x, otherwise))


def _exp(gaps: Tensor) -> Tensor:
    return _fill(gaps.exp(), gaps < _MIN_GAP, 0)


def _count(flags: Tensor) -> Tensor:
    return flags.astype("float32").sum(1, keepdim=True)


def _take(x: Tensor, columns: Tensor) -> Tensor:
    return paddle.take_along_axis(x, columns.astype("int32"), 1, broadcast=False)


def _whole_chunks(x: Tensor, padding: float) -> Tensor:
    if not (missing := -x.shape[1] % CHUNK):
        return x
    return paddle.concat([x, paddle.full([x.shape[0], missing], padding, "float32")], axis=1)


def _sum(weights: Tensor) -> Tensor:
    return in_chunks(_whole_chunks(weights, 0)).sum(2).sum(1, keepdim=True)


def _top_values(x: Tensor, k: int) -> Tensor:
    if k <= MAX_TOP_K:
        return paddle.topk(x, k)[0]
    return paddle.sort(x, axis=1, descending=True)[:, :k]


def _is_top(x: Tensor, top_values: Tensor, counts: Tensor) -> Tensor:
    """Which tokens are the top `counts` [R, 1] of their row. Kernels order ties as they like."""
    edge = _take(top_values, counts - 1)
    above, tied = x > edge, x == edge
    return above.logical_or(
        tied.logical_and(tied.astype("float32").cumsum(1) <= counts - _count(above))
    )


def _result_of_scores(width: int) -> NDArray[np.int32]:
    ids = np.arange(width)
    return np.concatenate([[ALL_BANNED], ids, ids[::-1], [NOT_FINITE]]).astype(np.int32)


class Sampler:
    """Implements the three sampling ops in Paddle, and keeps their constants on the device."""

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._constants = Constants(upload)
        self._sorts_all = False

    @contextlib.contextmanager
    def sorting_every_row(self) -> Iterator[None]:
        """Have `top_k` and `top_p` take their most memory, whatever the logits, to measure it."""
        self._sorts_all = True
        try:
            yield
        finally:
            self._sorts_all = False

    def _constant(self, key: object, make: Callable[[], NDArray[Any]]) -> Tensor:
        return self._constants.get(key, lambda: make().astype(np.float32))

    def _number(self, value: float) -> Tensor:
        """A Python number as an operand would launch an operator of its own."""
        return self._constant(("number", value), lambda: np.full((1, 1), value))

    def _column(self, array: NDArray[Any]) -> Tensor:
        return self._upload([array[:, None].astype(np.float32)])[0]

    def _ids(self, x: Tensor) -> Tensor:
        return self._constant(x.shape[1], lambda: np.arange(x.shape[1])).expand(x.shape)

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

    def _rows(self, logits: Tensor, settings: DrawSettings) -> Rows:
        """Apply the temperatures and `min_p`."""
        limit, is_greedy = settings.vocab_limit, settings.temperatures == 0
        x = logits if limit >= logits.shape[1] else logits[:, :limit]
        x = _whole_chunks(x / self._column(settings.temperatures + is_greedy), -math.inf)
        is_finite = (x < self._number(math.inf)).all(1, keepdim=True)
        top = x.max(1, keepdim=True).clip(min=_LOWEST)  # Even where every token is banned.
        weights = (x - top).exp()
        if settings.min_p.any():
            is_rare = weights < self._column(settings.min_p)
            x, weights = _fill(x, is_rare, -math.inf), _fill(weights, is_rare, 0)
        return Rows(x, top, weights, is_finite)

    def _within(self, x: Tensor, cut_offs: CutOffs) -> Tensor:
        edge, last_id = map(self._column, cut_offs)
        ids = self._constant(x.shape[1], lambda: np.arange(x.shape[1]))
        return (x > edge).logical_or((x == edge).logical_and(ids <= last_id))

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Filter each row of logits and draw its token, as `Ops.draw` does."""
        rows, is_greedy = self._rows(logits, settings), settings.temperatures == 0
        has_top_k = (settings.top_k > 0) & (settings.top_k < settings.vocab_limit)
        cut_offs = None
        if ((has_top_k | (settings.top_p < 1)) & ~is_greedy).any():
            cut_offs, tops = find_cut_offs(rows, settings, self._upload, sorts_all=self._sorts_all)
            floors = np.maximum(tops + np.float32(_MIN_GAP), np.float32(_LOWEST))
            is_lower = cut_offs.logits < floors
            last_ids = np.where(is_lower, np.inf, cut_offs.last_ids)
            alive = self._within(
                rows.logits, CutOffs(np.where(is_lower, floors, cut_offs.logits), last_ids)
            )
        else:  # A greedy row keeps its best tokens, and draws the first.
            alive = rows.logits >= rows.top + self._column(np.where(is_greedy, 0, _MIN_GAP))
        uniforms = None if is_greedy.all() else settings.uniforms * ~is_greedy
        ids = self._drawn(rows, alive.astype("float32"), uniforms)
        if not keep_processed:
            return ids, None
        x = rows.logits
        if cut_offs:
            x = _keep(x, self._within(x, cut_offs), -math.inf)
        elif is_greedy.any():
            is_other = self._ids(x) != ids.astype("float32").unsqueeze(1)
            greedy = (self._column(is_greedy) > 0).expand(x.shape)
            x = _fill(x, greedy.logical_and(is_other), -math.inf)
        if (missing := logits.shape[1] - x.shape[1]) > 0:
            x = paddle.concat([x, paddle.full([x.shape[0], missing], -math.inf, "float32")], axis=1)
        return ids, x[:, : logits.shape[1]] if missing < 0 else x

    def _drawn(self, rows: Rows, alive: Tensor, uniforms: NDArray[Any] | None) -> Tensor:
        """The first live token whose running mass passes its row's share, or else the last one.

        Not every argmax prefers the first of equals. So each token gets a score that no other has,
        the wanted one the highest, and a table turns that score into the result.
        """
        width = alive.shape[1]
        unpassed = self._constant(("unpassed", width), lambda: 1 + np.arange(width))
        if uniforms is None:  # Every token passes.
            scores = self._constant(("passed", width), lambda: 2 * width - np.arange(width))
        else:
            within = in_chunks(rows.weights * alive).cumsum(2)
            totals = within[:, :, -1]
            ends = totals.cumsum(1)
            mass = (within + (ends - totals).unsqueeze(2)).flatten(1)
            passed = mass > self._column(uniforms) * ends[:, -1:]
            gain = self._constant(("gain", width), lambda: 2 * width - 1 - 2 * np.arange(width))
            scores = passed.astype("float32") * gain + unpassed
        best = (scores * alive).max(1, keepdim=True)
        best = paddle.where(rows.is_finite, best, paddle.full_like(best, 2 * width + 1))
        results = self._constants.get(("results", width), lambda: _result_of_scores(width))
        return paddle.index_select(results, best.flatten().astype("int32"))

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
