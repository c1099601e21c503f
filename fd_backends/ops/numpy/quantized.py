"""The definition of the ops on quantized weights."""

from __future__ import annotations

from typing import Any

import numpy as np

from fd_backends.contract import QUANTIZATION_BLOCK, Floats, Ints, QuantizedRows
from fd_backends.ops.packed_weights import HALF_BLOCK, WIDENED_ON_HOST, PackedWeight, slices


def one_expert(weight: PackedWeight, number: int) -> PackedWeight:
    """Select one expert's matrix."""
    fields = ("codes", "scales", "zeros", "places", "columns", "bias")
    own = {name: array[number] for name in fields if (array := getattr(weight, name)) is not None}
    return weight._replace(**own)


def _columns(weight: PackedWeight) -> Any:
    return slice(weight.inputs) if weight.places is None else weight.places


def _dequantize(weight: PackedWeight, rows: slice | Ints) -> Floats:
    """The weights in all columns of some rows, padding included."""
    codes = weight.codes[rows]
    if weight.format.bits == 4:
        blocks = codes.reshape(len(codes), -1, HALF_BLOCK)
        codes = np.concatenate([blocks & 15, blocks >> 4], axis=2).reshape(len(codes), -1)
    zeros = None if weight.zeros is None else weight.zeros[rows]
    return QuantizedRows(codes, weight.scales[rows], zeros).dequantize(weight.format)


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
