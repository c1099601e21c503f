"""Choosing, by timing them on the device, among Paddle's ways to write rows of the cache.

Depending on the build, each may copy the whole cache, wait for the device, or run on the CPU.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Final

import numpy as np
import paddle

from fd_backends.contract import BackendUnavailableError, Tensor
from fd_backends.ops import PaddleOps

logger = logging.getLogger(__name__)

CacheWrite = Callable[[Tensor, Tensor, Tensor], object]
"""Does `cache[slots] = rows`, in place."""

WRITES: Final[dict[str, CacheWrite]] = {
    "index_put": lambda cache, slots, rows: paddle.index_put_(cache, (slots,), rows),
    "index_elementwise_put_with_tensor": lambda cache, slots, rows: cache.__setitem__(slots, rows),
    "scatter": lambda cache, slots, rows: paddle.scatter_(cache, slots, rows),
}
"""By the name of the kernel that each launches."""

_ROW: Final = (8, 128)
_SLOTS: Final = 1 << 16  # 128 MiB in 16 bits, so that a write which copies the cache stands out.
_ROUNDS: Final = 3


def fastest_write(ops: PaddleOps, has_kernel: Callable[[str], bool], *, small: bool) -> CacheWrite:
    """Time the build's ways to write the cache, and return the fastest that is right.

    `small` times them on a small cache, which suits an emulation.
    """
    seconds, causes = {}, []
    for name in filter(has_kernel, WRITES):
        try:
            seconds[name] = _seconds(ops, WRITES[name], 256 if small else _SLOTS)
        except Exception as error:  # Paddle reports a missing type with many kinds of exception.
            causes.append(f"{name}: {' '.join(str(error).split()):.150}")
    if not seconds:
        raise BackendUnavailableError(f"no kernel of this build can write the cache: {causes}")
    best = min(seconds, key=seconds.__getitem__)
    logger.info("%s writes the cache; seconds a write: %s; unusable: %s", best, seconds, causes)
    return WRITES[best]


def _seconds(ops: PaddleOps, write: CacheWrite, size: int) -> float:
    cache = paddle.zeros([size, *_ROW], ops.dtype)
    places = np.arange(size - 1, 0, -(size // 16), dtype=np.int32)
    values = np.arange(1, 1 + len(places), dtype=np.float32)[:, None, None] * np.ones(
        _ROW, np.float32
    )
    slots, looked_at, rows = ops.upload([places, np.append(places, np.int32(0)), values])
    rows, times = rows.astype(ops.dtype), []
    for _ in range(1 + _ROUNDS):
        start = time.perf_counter()
        write(cache, slots, rows)
        [found] = ops.download([paddle.index_select(cache, looked_at)])()  # It waits for the write.
        times.append(time.perf_counter() - start)
    if found[-1].any() or not np.array_equal(found[:-1], values):
        raise ValueError("it wrote other values")
    return min(times[1:])
