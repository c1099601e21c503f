"""What this machine can do at best: reading memory, and multiplying float32 matrices."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np


def _best_seconds(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(10))


def bytes_per_second(threads: int, size: int) -> float:
    """The better of a plain scan and BLAS's matrix-vector product, over `size` bytes."""
    matrix, vector = np.ones((size // 4096, 1024), np.float32), np.ones(1024, np.float32)
    parts = np.array_split(matrix.view(np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        scan = _best_seconds(lambda: list(pool.map(np.max, parts)))
    return matrix.nbytes / min(scan, _best_seconds(lambda: matrix @ vector))


def flops_per_second() -> float:
    """BLAS on large square matrices."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / _best_seconds(lambda: matrix @ matrix)
