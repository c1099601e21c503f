"""Timing work on a device that may run behind the host."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Final, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_MIN_SECONDS: Final = 0.002  # Shorter work is repeated, so that waiting for it counts for little.


def seconds_of(run: Callable[[], object], wait: Callable[[], None], repeats: int = 1) -> float:
    """Measure the mean time of `run`, until the device has finished."""
    start = time.perf_counter()
    for _ in range(repeats):
        run()
    wait()
    return (time.perf_counter() - start) / repeats


def median_seconds(
    runs: Mapping[_Key, Callable[[], object]], wait: Callable[[], None], rounds: int
) -> dict[_Key, float]:
    """Measure the median time of each run.

    The runs take turns, so that none finds its weights in the processor's caches.
    """
    repeats = {key: math.ceil(_MIN_SECONDS / seconds_of(run, wait)) for key, run in runs.items()}
    times = [
        {key: seconds_of(run, wait, repeats[key]) for key, run in runs.items()}
        for _ in range(rounds)
    ]
    return {key: statistics.median(one[key] for one in times) for key in runs}
