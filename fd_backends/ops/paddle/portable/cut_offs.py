"""Finding where `top_k` and `top_p` end each row, without sorting every row.

Tokens rank by falling logit, and then by rising id. So both filters come down to one cut-off: the
logit and id of the last token that stays. The host finds it among a row's 128 best tokens. Only a
row that reaches further is sorted, and of it the host sees the mass of each chunk, and one chunk.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import DrawSettings, Floats, Ints, Tensor
from fd_backends.contract.ops import Upload

CHUNK: Final = 256
"""Masses are summed in chunks and then over them, or float32 would drift."""
MAX_TOP_K: Final = 128
"""Top-k kernels are made for small k. Past this, a row is sorted."""

Masses = NDArray[np.float64]


class CutOffs(NamedTuple):
    """A token stays if its logit is above its row's, or equal with an id up to `last_id`."""

    logits: Floats
    last_ids: Floats


class Rows(NamedTuple):
    """A step's logits [R, V] on the device, in whole chunks and after temperature and `min_p`."""

    logits: Tensor
    top: Tensor
    """[R, 1]"""
    weights: Tensor
    """`exp(logits - top)`"""
    is_finite: Tensor
    """[R, 1]: whether a row has neither NaN nor +inf."""


def in_chunks(x: Tensor) -> Tensor:
    """[R, V] -> [R, chunks, CHUNK]"""
    return x.reshape([x.shape[0], -1, CHUNK])


def find_cut_offs(
    rows: Rows, settings: DrawSettings, upload: Upload, *, sorts_all: bool
) -> tuple[CutOffs, Floats]:
    """Return each row's cut-off and its highest logit. It waits for the device.

    A greedy row keeps one token, and one without these filters keeps all. `sorts_all` takes the
    way that needs the most memory.
    """
    width, is_greedy = rows.logits.shape[1], settings.temperatures == 0
    top_k = np.where((settings.top_k > 0) & (settings.top_k < width), settings.top_k, width)
    top_k, top_p = np.where(is_greedy, 1, top_k), np.where(is_greedy, 1, settings.top_p)
    on_device = *paddle.topk(rows.logits, MAX_TOP_K), in_chunks(rows.weights).sum(2), rows.is_finite
    values, ids, chunk_masses, is_finite = (tensor.numpy() for tensor in on_device)
    order = np.lexsort((ids, -values))  # Kernels order ties as they like.
    values, ids = (np.take_along_axis(array, order, 1) for array in (values, ids))
    tops = values[:, 0]
    is_cut = ((top_k < width) | (top_p < 1)) & is_finite[:, 0] & np.isfinite(tops)

    mass = _running_mass(values, tops)
    totals = np.where(
        top_k <= MAX_TOP_K, _at(mass, top_k - 1), chunk_masses.sum(1, dtype=np.float64)
    )
    last = np.where(top_p < 1, _first_reaching(mass, top_p * totals), top_k - 1)
    logits, last_ids = _at(values, last), _at(ids, last).astype(np.float32)
    # An equal token with a lower id may lie outside the best, unless a worse one lies among them.
    has_no_more = values[:, -1] == -np.inf
    knows_total = (top_k <= MAX_TOP_K) | (top_k == width)
    is_found = has_no_more | (knows_total & (logits > values[:, -1]))
    if len(far := np.flatnonzero((is_cut & ~is_found) | sorts_all).astype(np.int32)):
        logits[far], last_ids[far] = _by_sorting(
            rows.logits, far, tops[far], top_k[far], top_p[far], upload
        )
    return CutOffs(np.where(is_cut, logits, np.float32(-np.inf)), last_ids), tops


def _by_sorting(
    x: Tensor, far: Ints, tops: Floats, top_k: Ints, top_p: Floats, upload: Upload
) -> tuple[Floats, Ints]:
    """The cut-offs of the rows `far`."""
    rows, lowest = upload([far, -tops[:, None]])
    # Unlike the public functions, the operator gives both the values and their ids.
    negated, ids = paddle._C_ops.argsort(-paddle.index_select(x, rows), 1, False, True)
    ends = in_chunks((lowest - negated).exp()).sum(2).numpy().cumsum(1, dtype=np.float64)
    starts = np.pad(ends, ((0, 0), (1, 0)))
    fetch = _chunk_reader(negated, ids, upload)
    last, totals = top_k - 1, ends[:, -1]
    if (is_nested := (top_k < x.shape[1]) & (top_p < 1)).any():  # top_p then shares less mass.
        values, _ = fetch(last // CHUNK)
        kept = _at(starts, last // CHUNK) + _at(_running_mass(values, tops), last % CHUNK)
        totals = np.where(is_nested, kept, totals)
    targets = top_p * totals
    chunks = np.minimum(np.where(top_p < 1, _first_reaching(ends, targets), last), last // CHUNK)
    values, chunk_ids = fetch(chunks)
    within = _first_reaching(_running_mass(values, tops), targets - _at(starts, chunks))
    within = np.minimum(np.where(top_p < 1, within, CHUNK), last - chunks * CHUNK)
    return _at(values, within), _at(chunk_ids, within)


def _chunk_reader(
    negated: Tensor, ids: Tensor, upload: Upload
) -> Callable[[NDArray[Any]], tuple[Floats, Ints]]:
    """Make a function that fetches the logits and ids of one chunk of each sorted row."""
    first_chunks = np.arange(ids.shape[0]) * (ids.shape[1] // CHUNK)

    def fetch(chunks: NDArray[Any]) -> tuple[Floats, Ints]:
        [places] = upload([(first_chunks + chunks).astype(np.int32)])
        parts = [paddle.index_select(one.reshape([-1, CHUNK]), places) for one in (negated, ids)]
        return -parts[0].numpy(), parts[1].numpy()

    return fetch


def _running_mass(values: Floats, tops: Floats) -> Masses:
    with np.errstate(invalid="ignore", over="ignore"):  # In rows that cannot be sampled.
        return np.asarray(np.exp(values - tops[:, None]).cumsum(1, dtype=np.float64))


def _first_reaching(mass: Masses, targets: Masses) -> Ints:
    """The first column whose mass reaches its row's target; past the last if none does."""
    return np.asarray((mass < targets[:, None]).sum(1))


def _at(array: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """One entry of each row. A column past the end stands for the last."""
    return np.take_along_axis(array, np.minimum(columns, array.shape[1] - 1)[:, None], 1)[:, 0]
