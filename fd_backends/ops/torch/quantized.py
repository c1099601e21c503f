"""Quantized weights in torch. They stay packed, and a product dequantizes a slice at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from fd_backends.contract import MXFP4
from fd_backends.ops.packed_weights import (
    HALF_BLOCK,
    WIDENED_ON_DEVICE,
    WIDENED_ON_HOST,
    PackedWeight,
    slices,
)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array in its own type. torch knows no NumPy bfloat16, so it travels as bytes."""
    stored = torch.tensor(np.ascontiguousarray(array).view(np.uint8), device=device)
    if array.dtype.name == MXFP4.scale_format:  # Few devices have kernels for that type.
        return stored
    return stored.view(getattr(torch, array.dtype.name))


def _max_widened(x: Tensor) -> int:
    return WIDENED_ON_HOST if x.is_cpu else WIDENED_ON_DEVICE


def _fp4_values(codes: Tensor) -> Tensor:
    """Read each code's sign, exponent and mantissa as a float16's, whose bias is 14 more."""
    bits = codes.short()
    return ((bits & 7) << 9 | (bits & 8) << 12).view(torch.float16).float() * 2**14


def dequantize(weight: PackedWeight, chosen: Tensor | slice) -> Tensor:
    """Return some rows, or some experts, in float32. All columns are there, padding included."""
    codes, format = weight.codes[chosen], weight.format
    if format.codes == "fp8":  # Not every device has torch's FP8 type. float16's bias is 8 more.
        values = ((codes.view(torch.int8).short() << 7) & ~0x4000).view(torch.float16).float() * 256
    elif format.bits < 8:
        blocks = codes.unflatten(-1, (-1, HALF_BLOCK))
        codes = torch.cat([blocks & 15, blocks >> 4], dim=-1).flatten(-2)
        values = _fp4_values(codes) if format.codes == "mxfp4" else codes.float()
    else:
        values = codes.float()
    if format.is_gguf:
        return _scale_gguf(values, weight, chosen)
    zeros = format.zero if weight.zeros is None else weight.zeros[chosen][..., None]
    groups = values.unflatten(-1, (-1, format.group_size)) - zeros
    scales = weight.scales[chosen]
    scales = (scales.int() << 23).view(torch.float32) if format.codes == "mxfp4" else scales.float()
    wide: Tensor = groups * scales[..., None]
    return wide.flatten(-2)


def _scale_gguf(low_bits: Tensor, weight: PackedWeight, chosen: Tensor | slice) -> Tensor:
    """Compute the formula of `fd_backends.ops.gguf_planes`."""

    def times(numbers: Tensor, factors: Tensor | None) -> Tensor:
        column = numbers[chosen].float().reshape(-1, 1)
        if factors is None:
            return column
        return (column * factors[chosen].reshape(len(column), -1)).reshape(-1, 1)

    codes, bits = low_bits - weight.format.zero, weight.format.bits - 4
    if weight.high_bits is not None:
        high = weight.high_bits[chosen]
        fields = [high >> at & (1 << bits) - 1 for at in range(0, 8, bits)]
        codes += torch.stack(fields, dim=-1).flatten(-2) * 16
    scales = times(weight.scales, weight.sub_scales)
    values = codes.reshape(len(scales), -1) * scales
    if weight.minimums is not None:
        values -= times(weight.minimums, weight.sub_minimums)
    return values.reshape(codes.shape)


def embed(ids: Tensor, weight: PackedWeight) -> Tensor:
    """Return the rows of some tokens, in float32."""
    rows = dequantize(weight, ids)
    return rows[:, : weight.inputs] if weight.places is None else rows[:, weight.places]


def _placed(x: Tensor, weight: PackedWeight, columns: Tensor | None) -> Tensor:
    """Put each input in its column, and 0 in the padding."""
    if columns is None:
        return functional.pad(x, (0, weight.width - weight.inputs))
    return functional.pad(x, (0, 1)).take_along_dim(columns.long().unsqueeze(-2), dim=-1)


def linear(x: Tensor, weight: PackedWeight) -> Tensor:
    """Multiply in the type of x."""
    x = _placed(x, weight, weight.columns)
    rows = slices(len(weight.codes), weight.width, _max_widened(x))
    out = torch.cat([functional.linear(x, dequantize(weight, own).to(x.dtype)) for own in rows], 1)
    return out if weight.bias is None else out + weight.bias


def tile_product(tiles: Tensor, owners: Tensor, weight: PackedWeight) -> Tensor:
    """Multiply each tile of [tiles, height, in] by the expert that owns it."""
    tiles = _placed(tiles, weight, None if weight.columns is None else weight.columns[owners])
    runs = slices(len(tiles), weight.codes.shape[1] * weight.width, _max_widened(tiles))
    return torch.cat([tiles[at] @ dequantize(weight, owners[at]).to(tiles.dtype).mT for at in runs])
