"""`PackedWeight`: how the portable ops keep a quantized weight, at its own width."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    QUANTIZATION_BLOCK,
    Ints,
    QuantizedFormat,
    QuantizedRows,
    QuantizedSource,
    Tensor,
)
from fd_backends.kernels import WeightFacts
from fd_backends.ops.gguf_planes import split_into_planes

PACKED_CODES: Final = ("mxfp4", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k")
"""The opt-in codes that the portable ops honour. Q4_0 and Q8_0 lose nothing as int4 and int8."""
GGUF_PLANES: Final = ("high_bits", "sub_scales", "minimums", "sub_minimums")
"""The fields of `PackedWeight` that only GGUF's types have."""
HALF_BLOCK: Final = QUANTIZATION_BLOCK // 2
WIDENED_ON_HOST: Final = 1 << 20
WIDENED_ON_DEVICE: Final = 32 << 20
"""How many weights a portable product dequantizes at a time. A host wants them in its cache, and a
device wants few launches."""


class PackedWeight(NamedTuple):
    """A quantized weight's tensors. For experts, each has one more axis in front."""

    codes: Tensor
    """Bytes, [out, width * bits / 8]. Of a block's 32 4-bit codes, the first 16 are the low halves
    of its bytes, and the others the high halves. Codes of 5 or 6 bits have their low four here."""
    scales: Tensor
    """[out, groups]. In torch, MXFP4's are bytes."""
    zeros: Tensor | None
    """Bytes, [out, groups]."""
    places: Tensor | None
    """int32 [in]: the column of each input."""
    columns: Tensor | None
    """int32 [width]: the input of each column, which is `inputs` for padding. It and `places` are
    None where input k has column k."""
    bias: Tensor | None
    format: QuantizedFormat
    inputs: int
    high_bits: Tensor | None = None
    """Bytes, [out, width * (bits - 4) / 8]: the rest of each code, in order from the lowest bit."""
    sub_scales: Tensor | None = None
    """int8 [out, width / 32], or for Q6_K [out, width / 16]. They multiply their group's scale."""
    minimums: Tensor | None = None
    """[out, groups]. They are subtracted from the scaled codes."""
    sub_minimums: Tensor | None = None
    """int8 [out, width / 32]. They multiply their group's minimum."""

    @property
    def width(self) -> int:
        """How many columns it has, padding included."""
        return int(self.scales.shape[-1] * self.format.group_size)

    @property
    def facts(self) -> WeightFacts:
        """What a kernel's limits are compared with."""
        return WeightFacts(
            shape=(*self.scales.shape[:-1], self.inputs),
            biased=self.bias is not None,
            format=self.format,
            act_order=self.places is not None,
        )


def slices(count: int, weights_each: int, max_weights: int) -> Iterator[slice]:
    """Cut some rows or experts into runs that hold at most so many weights, or else just one."""
    step = max(1, max_weights // weights_each)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))


def pack(source: QuantizedSource, convert: Callable[[NDArray[Any]], Tensor]) -> PackedWeight:
    """Read a weight, and have `convert` put each of its arrays on the device."""
    format, rows, row = source.format, math.prod(source.shape[:-1]), 0
    arrays: dict[str, NDArray[Any]] = {}
    for chunk in source.chunks():
        own = slice(row, row := row + len(chunk.codes))
        for name, plane in _planes(chunk, format).items():
            if name not in arrays:
                arrays[name] = np.empty((rows, plane.shape[1]), plane.dtype)
            arrays[name][own] = plane
    tensors = {name: convert(one.reshape(*source.shape[:-1], -1)) for name, one in arrays.items()}
    return PackedWeight(
        **{"zeros": None} | tensors,
        places=None if source.places is None else convert(source.places),
        columns=None
        if source.places is None
        else convert(input_of_columns(source.places, source.width)),
        bias=None if source.bias is None else convert(source.bias),
        format=format,
        inputs=source.shape[-1],
    )


def _planes(rows: QuantizedRows, format: QuantizedFormat) -> dict[str, NDArray[Any]]:
    """What some rows add to each of a `PackedWeight`'s fields."""
    if format.is_gguf:
        planes = split_into_planes(rows.codes, format.codes)
    else:
        planes = {
            "codes": rows.codes,
            "scales": rows.scales.astype(format.scale_format, copy=False),
        }
        planes |= {} if rows.zeros is None else {"zeros": rows.zeros}
    return planes | ({} if format.bits == 8 else {"codes": _two_to_a_byte(planes["codes"])})


def input_of_columns(places: Ints, width: int) -> Ints:
    """Return `PackedWeight.columns` for these places."""
    inputs = places.shape[-1]
    columns = np.full((*places.shape[:-1], width), inputs, np.int32)
    np.put_along_axis(columns, places, np.arange(inputs, dtype=np.int32), axis=-1)
    return columns


def _two_to_a_byte(codes: NDArray[np.uint8]) -> NDArray[np.uint8]:
    halves = codes.reshape(len(codes), -1, 2, HALF_BLOCK)
    return np.asarray(halves[:, :, 0] | halves[:, :, 1] * np.uint8(16)).reshape(len(codes), -1)
