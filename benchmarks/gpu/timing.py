"""Timing a piece of work on the GPU."""

from __future__ import annotations

import timeit
from collections.abc import Callable

import triton.testing

from benchmarks.gpu.workloads import Workload


def best_seconds(work: Workload, run: Callable[[], object]) -> float:
    """Return the shortest of many runs by the GPU's clock, each with a cold L2 cache.

    A rehearsal runs only once.
    """
    if work.emulated:
        return timeit.timeit(run, number=1)
    return float(triton.testing.do_bench(run, warmup=10, rep=30, return_mode="min")) / 1000
