"""The one source of randomness in sampling. docs/sampling.md gives its test vectors."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fd_backends.contract import Floats


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    x = x + np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def uniforms(seeds: ArrayLike, indices: ArrayLike, positions: ArrayLike) -> Floats:
    """Return the random number in [0, 1) for each (seed, sample index, output position)."""
    seed, index, position = (np.array(part, np.uint64) for part in (seeds, indices, positions))
    bits = _mix(_mix(_mix(seed) ^ index) ^ position)
    return (bits >> np.uint64(40)).astype(np.float32) * np.float32(2**-24)
