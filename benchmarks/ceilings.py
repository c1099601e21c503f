"""What this machine can do at best: reading memory, and multiplying float32 matrices."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch


def _best_seconds(run: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    return min(once() for _ in range(10))


def bytes_per_second(threads: int, size: int) -> float:
    """Measure the memory bandwidth over `size` bytes.

    It is the better of a plain scan and BLAS's matrix-vector product.
    """
    matrix, vector = np.ones((size // 4096, 1024), np.float32), np.ones(1024, np.float32)
    parts = np.array_split(matrix.view(np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:
        scan = _best_seconds(lambda: list(pool.map(np.max, parts)))
    return matrix.nbytes / min(scan, _best_seconds(lambda: matrix @ vector))


def flops_per_second() -> float:
    """Measure the FLOP/s of large square products, with the better of NumPy's and torch's BLAS."""
    array, tensor = np.ones((2048, 2048), np.float32), torch.ones(2048, 2048)
    return (
        2
        * 2048**3
        / min(_best_seconds(lambda: array @ array), _best_seconds(lambda: tensor @ tensor))
    )
