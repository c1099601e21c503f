"""The definition of the ops on quantized weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from fd_backends.contract import QUANTIZATION_BLOCK, Floats, Ints, QuantizedRows
from fd_backends.ops.packed_weights import (
    GGUF_PLANES,
    HALF_BLOCK,
    WIDENED_ON_HOST,
    PackedWeight,
    slices,
)


def one_expert(weight: PackedWeight, number: int) -> PackedWeight:
    """Select one expert's matrix."""
    fields = ("codes", "scales", "zeros", "places", "columns", "bias", *GGUF_PLANES)
    own = {name: array[number] for name in fields if (array := getattr(weight, name)) is not None}
    return weight._replace(**own)


def _columns(weight: PackedWeight) -> Any:
    return slice(weight.inputs) if weight.places is None else weight.places


def _dequantize(weight: PackedWeight, rows: slice | Ints) -> Floats:
    """The weights in all columns of some rows, padding included."""
    codes = weight.codes[rows]
    if weight.format.bits < 8:
        blocks = codes.reshape(len(codes), -1, HALF_BLOCK)
        codes = np.concatenate([blocks & 15, blocks >> 4], axis=2).reshape(len(codes), -1)
    if weight.format.is_gguf:
        return _dequantize_gguf(weight, rows, codes)
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return QuantizedRows(codes, weight.scales[rows], zeros).dequantize(weight.format)


def _dequantize_gguf(weight: PackedWeight, rows: slice | Ints, low_bits: Any) -> Floats:
    def times(numbers: Any, factors: Any) -> Any:
        """Each group's number times each of its factors, as one column."""
        column = numbers[rows].astype(np.float32).reshape(-1, 1)
        if factors is None:
            return column
        return (column * factors[rows].reshape(len(column), -1)).reshape(-1, 1)

    codes, bits = low_bits, weight.format.bits - 4
    if weight.high_bits is not None:
        fields = [weight.high_bits[rows] >> at & (1 << bits) - 1 for at in range(0, 8, bits)]
        codes = codes | np.stack(fields, axis=-1).reshape(codes.shape) << 4
    scales = times(weight.scales, weight.sub_scales)
    values = (codes.reshape(len(scales), -1).astype(np.float32) - weight.format.zero) * scales
    if weight.minimums is not None:
        values -= times(weight.minimums, weight.sub_minimums)
    return np.asarray(values).reshape(codes.shape)


def embed(ids: Ints, weight: PackedWeight) -> Floats:
    """Dequantize the rows of some tokens."""
    return np.ascontiguousarray(_dequantize(weight, ids)[:, _columns(weight)])


def round_activations(x: Floats) -> Floats:
    """Round each block of x to multiples of 1/127 of its largest magnitude."""
    blocks = x.reshape(-1, QUANTIZATION_BLOCK)
    peaks = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), np.float32(1e-30))
    with np.errstate(invalid="ignore"):
        return np.asarray(np.rint(blocks * (127 / peaks)) * (peaks / 127)).reshape(x.shape)


def linear(x: Floats, weight: PackedWeight) -> Floats:
    """Multiply by the dequantized weight, of which only a slice exists at a time."""
    placed = np.zeros((len(x), weight.width), np.float32)
    placed[:, _columns(weight)] = x
    if weight.format.int8_activations:
        placed = round_activations(placed)
    parts = [
        placed @ _dequantize(weight, rows).T
        for rows in slices(len(weight.codes), weight.width, WIDENED_ON_HOST)
    ]
    out = np.concatenate(parts, axis=1)
    return out if weight.bias is None else out + weight.bias
