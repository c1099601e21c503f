"""Measuring a device's bandwidth and FLOP/s, with `linear` at the shapes that suit it best."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, Final, Literal

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from fd_backends.contract import Ops, Weight, WeightSource
from fd_backends.workbench.results import Ceilings
from fd_backends.workbench.timing import seconds_of

_CHUNK_ROWS: Final = 128
_STREAMED_WIDTH: Final = 4096
_MAX_STREAMED_BYTES: Final = 512 << 20  # Several times any processor's caches.
_ENOUGH_SECONDS: Final = 0.05  # The shapes stop growing once a product takes this long.
_REPEATS: Final = 5


def measure_ceilings(ops: Ops, dtype: str, wait: Callable[[], None]) -> Ceilings:
    """Measure the best bandwidth and FLOP/s that the device reaches in `linear`.

    One row by a very large weight gives the bandwidth, and square matrices the FLOP/s.
    """
    room, value_bytes = ops.free_memory().num_bytes // 4, np.dtype(dtype).itemsize
    bandwidth = flops = 0.0
    for num_bytes in (_MAX_STREAMED_BYTES >> shift for shift in (8, 6, 4, 2, 0)):
        if bandwidth and num_bytes > room:
            break
        outputs = num_bytes // (value_bytes * _STREAMED_WIDTH)
        seconds = _product_seconds(ops, dtype, wait, 1, _STREAMED_WIDTH, outputs)
        bandwidth = num_bytes / seconds  # The largest counts: smaller ones may stay in a cache.
        if seconds > _ENOUGH_SECONDS:
            break
    for side in (256, 512, 1024, 2048, 4096, 8192):
        if flops and 4 * value_bytes * side**2 > room:
            break
        seconds = _product_seconds(ops, dtype, wait, side, side, side)
        flops = max(flops, 2 * side**3 / seconds)
        if seconds > _ENOUGH_SECONDS:
            break
    ops.release_memory()
    return Ceilings(bandwidth, flops)


def _product_seconds(
    ops: Ops, dtype: str, wait: Callable[[], None], rows: int, inputs: int, outputs: int
) -> float:
    [ids] = ops.upload([np.arange(rows, dtype=np.int32) % _CHUNK_ROWS])
    x = ops.embed(ids, _weight(ops, "embedding", dtype, _CHUNK_ROWS, inputs))
    product = partial(ops.linear, x, _weight(ops, "linear", dtype, outputs, inputs))
    seconds_of(product, wait)  # The first call may compile.
    return min(seconds_of(product, wait) for _ in range(_REPEATS))


def _weight(
    ops: Ops, role: Literal["linear", "embedding"], dtype: str, rows: int, columns: int
) -> Weight:
    """Its values are random, since a chip multiplies zeros with less power, and so faster."""
    chunk: Any = np.random.default_rng(0).normal(0, 0.1, (_CHUNK_ROWS, columns)).astype(dtype)
    return ops.load_weight(
        WeightSource(
            name=role,
            role=role,
            shape=(rows, columns),
            format=dtype,
            chunks=lambda: itertools.repeat(chunk, rows // _CHUNK_ROWS),
        )
    )
