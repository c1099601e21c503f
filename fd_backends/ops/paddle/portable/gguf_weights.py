"""Dequantizing GGUF's types on a Paddle device, with tables in place of bit shifts."""

from __future__ import annotations

from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import QuantizedFormat, Tensor
from fd_backends.ops.packed_weights import HALF_BLOCK, PackedWeight
from fd_backends.ops.paddle.portable.expert_stacks import Gather


def signed_bytes(packed: NDArray[np.uint8]) -> NDArray[np.int8]:
    """Return codes or their high bits as the device is to hold them: each byte less 128."""
    return (packed ^ np.uint8(128)).view(np.int8)


class GgufReader:
    """Computes the formula of `fd_backends.ops.gguf_planes` in float32."""

    def __init__(self, place: Any, gather: Gather) -> None:
        self._place, self._gather = place, gather
        self._tables: dict[int, Tensor] = {}
        """For each width, [256, 8 / width]: the fields of every byte."""

    def prepare(self, format: QuantizedFormat) -> None:
        """Upload a format's tables. That cannot wait for a step, which a graph may be capturing."""
        for bits in {4, format.bits - 4} - {0, *self._tables}:
            fields = np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1
            self._tables[bits] = paddle.to_tensor(fields.astype(np.float32), place=self._place)

    def dequantize(self, weight: PackedWeight) -> Tensor:
        """Return [..., out, width], padding included."""
        format, shape = weight.format, [*weight.scales.shape[:-1], weight.width]
        low = self._fields(weight.codes, 4).reshape([-1, HALF_BLOCK, 2]).transpose([0, 2, 1])
        codes = low.reshape(shape) - format.zero
        if weight.high_bits is not None:
            codes = codes + self._fields(weight.high_bits, format.bits - 4).reshape(shape) * 16
        scales = _times(weight.scales, weight.sub_scales)
        values = codes.reshape([scales.shape[0], -1]) * scales
        if weight.minimums is not None:
            values = values - _times(weight.minimums, weight.sub_minimums)
        return values.reshape(shape)

    def _fields(self, packed: Tensor, bits: int) -> Tensor:
        return self._gather(self._tables[bits], packed.astype("int32").flatten() + 128)


def _times(numbers: Tensor, factors: Tensor | None) -> Tensor:
    """Each group's number times each of its factors, as one column."""
    column = numbers.astype("float32").reshape([-1, 1])
    if factors is None:
        return column
    return (column * factors.astype("float32").reshape([column.shape[0], -1])).reshape([-1, 1])
