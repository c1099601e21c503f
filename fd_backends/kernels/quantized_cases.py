"""Seeded quantized weights, for the self-tests and the conformance suite."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from fd_backends.contract import QuantizedFormat, QuantizedRows, QuantizedSource


def random_quantized(
    role: Any,
    shape: tuple[int, ...],
    format: QuantizedFormat,
    *,
    scattered: bool = False,
    biased: bool = False,
) -> QuantizedSource:
    """Make a weight that uses every code, and whose scales differ in sign and by a factor of 16.

    Its products with standard normal rows are near 1. With `scattered`, its inputs are shuffled
    among its columns, of which one more group is padding.
    """
    random, (*_, outputs, inputs) = np.random.default_rng(shape), shape
    rows, groups = math.prod(shape[:-1]), -(-inputs // format.group_size) + scattered
    width = groups * format.group_size
    codes = random.integers(1 << format.bits, size=(rows, width), dtype=np.uint8)
    if format.codes == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # Those two stand for NaN.
    spread = {"fp8": 100, "mxfp4": 5}.get(format.codes, format.zero)
    sizes = 2 ** random.uniform(-3, 1, (rows, groups)) / (spread * math.sqrt(inputs))
    signs = 1 if format.codes == "mxfp4" else random.choice([-1, 1], sizes.shape)
    scales = (sizes * signs).astype(format.scale_format)
    if format.short_scales:
        scales = (scales.view(np.uint16) & np.uint16(0xFFF8)).view(scales.dtype)
    zeros = random.integers(1 << format.bits, size=(rows, groups), dtype=np.uint8)
    orders = [random.permutation(width)[:inputs] for _ in range(rows // outputs * scattered)]
    cuts = [0, outputs // 3, outputs] if outputs > 2 else [0, outputs]
    pieces = [
        QuantizedRows(codes[own], scales[own], zeros[own] if format.has_zeros else None)
        for first in range(0, rows, outputs)
        for own in (slice(first + a, first + b) for a, b in itertools.pairwise(cuts))
    ]
    return QuantizedSource(
        name="",
        role=role,
        shape=shape,
        format=format,
        num_groups=groups,
        chunks=pieces.__iter__,
        places=np.array(orders, np.int32).reshape(*shape[:-2], inputs) if scattered else None,
        bias=random.standard_normal(shape[:-1], np.float32) if biased else None,
    )
