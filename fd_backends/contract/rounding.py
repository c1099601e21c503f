"""The definition of `Ops.round_weights`. Every step is one float32 operation, in a fixed order."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract.arrays import Floats, Ints
from fd_backends.contract.quantization import QuantizedFormat, QuantizedRows
from fd_backends.support.host import usable_cpus

_VALUES_IN_CACHE: Final = 1 << 17
_EXPONENT_BITS: Final = 0x7F800000
_MIN_SCALE: Final = 27 << 23  # The bits of 2^-100, whose inverse is far from overflowing.


class ScaleSearch(NamedTuple):
    """Which scales are tried for a group. The one with the least weighted squared error wins.

    The search starts from the scale that gives the group's largest weight the lowest code, which
    is the one farthest from zero. That scale is negative if the weight is positive. A weight's
    error counts `(weight / largest) ** 6 + 1 / 8` times, because models depend most on their
    largest weights. At 4 bits, the least plain error gave SmolLM2-1.7B a third more KL divergence.
    """

    dropped_bits: int
    """How many of a float32's low bits are 0 in a scale. The first scale is cut off there."""
    candidates: int
    """How many consecutive scales of that precision are tried."""

    @classmethod
    def of(cls, format: QuantizedFormat) -> ScaleSearch:
        """The search for one format."""
        return cls(19, 2) if format.short_scales else cls(16, 8)


def round_weights(values: NDArray[Any], format: QuantizedFormat) -> QuantizedRows:
    """Round a matrix's rows, a few at a time on each of the host's cores."""
    step = max(1, _VALUES_IN_CACHE // values.shape[1])
    pieces = [values[row : row + step] for row in range(0, len(values), step)]
    with ThreadPoolExecutor(min(len(pieces), usable_cpus())) as threads:
        codes, scales = zip(*threads.map(lambda piece: _round(piece, format), pieces), strict=True)
    return QuantizedRows(np.concatenate(codes), np.concatenate(scales))


def _round(values: NDArray[Any], format: QuantizedFormat) -> tuple[NDArray[Any], NDArray[Any]]:
    rows, search = len(values), ScaleSearch.of(format)
    padded = np.pad(values.astype(np.float32), ((0, 0), (0, -values.shape[1] % format.group_size)))
    # Each group becomes a column, so that NumPy sums it in order, and many groups at once.
    weights = np.ascontiguousarray(padded.reshape(-1, format.group_size).T)
    with np.errstate(all="ignore"):
        highest, lowest = weights.max(axis=0), weights.min(axis=0)
        peaks = np.maximum(abs(highest), abs(lowest))
        squares = np.square(weights * (1 / np.maximum(peaks, np.float32(1e-30))))
        importance = squares * squares * squares + np.float32(0.125)
        first = (peaks / np.float32(format.zero)).view(np.int32)
        floor = _min_scales(first.reshape(rows, -1), format).ravel()
        steps = np.arange(search.candidates, dtype=np.int32)[:, None]
        tried = ((first >> search.dropped_bits) + steps) << search.dropped_bits
        scales = np.maximum(tried, floor).view(np.float32)
        scales = np.where(highest > -lowest, -scales, scales)
        errors = [_squared_error(weights, importance, scale, format.zero) for scale in scales]
        best = np.take_along_axis(scales, np.argmin(errors, axis=0)[None], axis=0)[0]
        codes = (_nearest_codes(weights * (1 / best), format.zero) + format.zero).astype(np.uint8)
        best[~np.isfinite(peaks)] = np.nan
        return codes.T.copy().reshape(rows, -1), best.reshape(rows, -1).astype(ml_dtypes.bfloat16)


def _min_scales(first: Ints, format: QuantizedFormat) -> Ints:
    """The bits of the least scale that each group may have, given those of the starting scales."""
    if not format.short_scales:
        return np.full_like(first, _MIN_SCALE)
    search = ScaleSearch.of(format)
    highest = first.max(axis=1, keepdims=True) + ((search.candidates - 1) << search.dropped_bits)
    floor = np.maximum((highest & _EXPONENT_BITS) - (7 << 23), _MIN_SCALE)
    return np.broadcast_to(floor, first.shape)


def _nearest_codes(units: Floats, zero: int) -> Floats:
    """The codes, less that of 0, nearest to weights that are given in units of their scales."""
    clipped = np.clip(units, -zero, zero - 1)
    return np.rint(clipped, out=clipped)


def _squared_error(weights: Floats, importance: Floats, scales: Floats, zero: int) -> Floats:
    misses: Floats = weights * np.reciprocal(scales)
    misses -= _nearest_codes(misses, zero)
    misses *= misses
    misses *= importance
    return np.asarray(misses.sum(axis=0) * scales * scales)
