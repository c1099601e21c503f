"""Seeded quantized weights, for the self-tests and the conformance suite."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from fd_backends.contract import GGUF_TYPES, QuantizedFormat, QuantizedRows, QuantizedSource


def random_gguf_rows(
    random: np.random.Generator, format: QuantizedFormat, shape: tuple[int, int], steps: Any
) -> QuantizedRows:
    """Make rows of random bytes in a GGUF type. `steps` is about what one code adds to a weight.

    The minimums put a group's weights around 0, give or take.
    """
    kind = GGUF_TYPES[format.codes]
    size = shape[0], shape[1] // kind.size * kind.num_bytes
    stored = random.integers(256, size=size, dtype=np.uint8)
    scales, has_factors = kind.scales(stored), kind.size > 32
    scales[..., 0] = steps / (64 if has_factors else 1)
    if not kind.zero:
        middle = random.uniform(0.4, 0.6, scales.shape[:-1]) * (1 << kind.bits)
        scales[..., 1] = scales[..., 0] * (middle if has_factors else -middle)
    return QuantizedRows.of_gguf(stored, format.codes)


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
    spread = {"fp8": 100, "mxfp4": 5}.get(format.codes, 1 << (format.bits - 1))
    sizes = 2 ** random.uniform(-3, 1, (rows, groups)) / (spread * math.sqrt(inputs))
    signs = 1 if format.codes == "mxfp4" else random.choice([-1, 1], sizes.shape)
    scales = (sizes * signs).astype(format.scale_format)
    if format.short_scales:
        scales = (scales.view(np.uint16) & np.uint16(0xFFF8)).view(scales.dtype)
    zeros = random.integers(1 << format.bits, size=(rows, groups), dtype=np.uint8)
    if format.is_gguf:
        codes, scales, _ = random_gguf_rows(random, format, (rows, width), sizes * signs)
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
