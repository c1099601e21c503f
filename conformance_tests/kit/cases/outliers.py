"""Activations with outliers as large as real models have, for products that could overflow."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.cases.ops import noise


def massive_rows(rows: int, width: int, peak: float) -> dict[str, NDArray[Any]]:
    """By its description, each way in which every other row is far larger than the rest."""
    channels, block = noise(rows, width), noise(rows, width)
    channels[::2, [5, width // 2 + 1, width - 1]] = peak, -peak / 4, peak / 16
    block[::2, 32:64] = peak / 4 * (1 + block[::2, 32:64] / 8)
    return {
        f"with three values of up to {peak:g}": channels,
        f"with 32 neighbours near {peak / 4:g}": block,
    }


def rows_with_a_large_inner_value(rows: int, gate_up: NDArray[Any], peak: float) -> NDArray[Any]:
    """Every other row has one outlier, which takes an inner value of these experts to `peak`."""
    gate, up = np.split(gate_up[:, :, 5].astype(np.float32), 2, axis=1)
    x = noise(rows, gate_up.shape[2])
    x[::2, 5] = math.sqrt(peak / np.abs(gate.clip(min=0) * up).max())
    return x
