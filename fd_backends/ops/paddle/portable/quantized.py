"""Quantized weights in Paddle. They stay packed, and a product dequantizes a slice at a time.

XPU3 has no bit shifts and cannot gather bytes. So codes are kept in int32 words, from which
division takes them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import (
    QUANTIZATION_BLOCK,
    QuantizedFormat,
    QuantizedSource,
    Tensor,
    UnsupportedError,
)
from fd_backends.ops.packed_weights import (
    WIDENED_ON_DEVICE,
    WIDENED_ON_HOST,
    PackedWeight,
    pack,
    slices,
)

# What a word is divided by for the low and then the high half of each of its four bytes.
_DIVISORS: Final = (np.array([[1], [16]]) * 256 ** np.arange(4)).astype(np.int32)[:, None]
_FP8: Final = QuantizedFormat(codes="fp8", group_size=QUANTIZATION_BLOCK)


class PackedProducts:
    """Loads quantized weights for one device and dtype, and computes with them."""

    def __init__(self, place: Any, dtype: Any) -> None:
        self._place, self._dtype = place, dtype
        on_host = isinstance(place, paddle.CPUPlace)
        self._max_widened = WIDENED_ON_HOST if on_host else WIDENED_ON_DEVICE
        self._divisors = {4: self.to_device(_DIVISORS), 8: self.to_device(_DIVISORS[:1])}
        self._fp8_values = self.to_device(_FP8.code_values())
        words = np.array([0x80000001, 0xFEDCBA98, 0x7FFFFFFF], np.uint32)
        codes = self._codes(self.to_device(words.view(np.int32).reshape(-1, 1, 1, 1)), 8)
        if not np.array_equal(codes.numpy().ravel(), words.view(np.uint8)):
            raise UnsupportedError(
                "this device's int32 floor_divide or remainder is not exact for negative numbers, "
                "so packed weights cannot be read on it"
            )

    def _codes(self, words: Tensor, bits: int) -> Tensor:
        return words // self._divisors[bits] % (1 << bits)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copy an array in its own type. Paddle takes uint16 for bfloat16."""
        plain = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        return paddle.to_tensor(np.ascontiguousarray(plain), place=self._place)

    def in_dtype(self, array: NDArray[Any]) -> Tensor:
        """Copy an array in the type that the ops compute in."""
        return self.to_device(array.astype(np.float32)).astype(self._dtype)

    def load(self, source: QuantizedSource) -> PackedWeight:
        """Zero points take the type of the scales, which is float32 on Paddle's CPU."""
        own = pack(source, np.asarray)
        is_narrow = self._dtype in ("bfloat16", "float16")
        kind = source.format.scale_format if is_narrow else "float32"
        arrays = {
            "codes": own.codes.view(np.int32),
            "scales": own.scales.astype(kind),
            "zeros": None if own.zeros is None else own.zeros.astype(kind),
            "places": own.places,
            "columns": own.columns,
        }
        tensors = {name: self.to_device(one) for name, one in arrays.items() if one is not None}
        return own._replace(**tensors, bias=None if own.bias is None else self.in_dtype(own.bias))

    def _dequantize(self, weight: PackedWeight, take: Callable[[Tensor], Tensor]) -> Tensor:
        """All columns of the rows or experts that `take` selects, in the ops' dtype."""
        format, words = weight.format, take(weight.codes)
        blocks = words.reshape([-1, 1, QUANTIZATION_BLOCK * format.bits // 32, 1])
        codes = self._codes(blocks, format.bits)
        if format.codes == "fp8":
            values = paddle.index_select(self._fp8_values, codes.flatten())
        else:
            values = codes.astype("float32")

        def per_group(tensor: Tensor) -> Tensor:
            return take(tensor).astype("float32").reshape([-1, 1])

        zeros = float(format.zero) if weight.zeros is None else per_group(weight.zeros)
        groups = (values.reshape([-1, format.group_size]) - zeros) * per_group(weight.scales)
        return groups.reshape([*words.shape[:-1], weight.width]).astype(self._dtype)

    def _selected(self, weight: PackedWeight, ids: Tensor) -> Tensor:
        return self._dequantize(weight, lambda tensor: paddle.index_select(tensor, ids))

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        """Do the work of `Ops.quantized_embed`."""
        rows = self._selected(weight, ids)
        if weight.places is not None:
            return _gather_columns(rows, weight.places)
        return rows if weight.width == weight.inputs else rows[:, : weight.inputs]

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Do the work of `Ops.quantized_linear`."""
        x, parts = _placed(x, weight, weight.columns), []
        for rows in slices(weight.codes.shape[0], weight.width, self._max_widened):
            values = self._dequantize(weight, lambda tensor: tensor[rows])  # noqa: B023
            parts.append(paddle.matmul(x, values, transpose_y=True))
        out = parts[0] if len(parts) == 1 else paddle.concat(parts, axis=1)
        return out if weight.bias is None else out + weight.bias

    def tile_product(self, tiles: Tensor, owners: Tensor, weight: PackedWeight) -> Tensor:
        """Multiply each tile of [tiles, height, in] by the expert that owns it."""
        count, height, _ = tiles.shape
        columns = weight.columns
        if columns is not None:
            own = paddle.index_select(columns, owners).unsqueeze(1)
            columns = own.expand([count, height, weight.width]).flatten(0, 1)
        tiles = _placed(tiles.flatten(0, 1), weight, columns).reshape([count, height, -1])
        parts = [
            paddle.matmul(tiles[at], self._selected(weight, owners[at]), transpose_y=True)
            for at in slices(count, weight.codes.shape[1] * weight.width, self._max_widened)
        ]
        return parts[0] if len(parts) == 1 else paddle.concat(parts)


def _gather_columns(x: Tensor, columns: Tensor) -> Tensor:
    """Take the same columns from every row, or with a matrix of them each row's own."""
    each = columns if columns.ndim == 2 else columns.unsqueeze(0).expand([x.shape[0], -1])
    return paddle.index_sample(x, each)


def _placed(x: Tensor, weight: PackedWeight, columns: Tensor | None) -> Tensor:
    """Put each input in its column, and 0 in the padding."""
    if padding := weight.width - weight.inputs:
        x = paddle.concat([x, paddle.zeros([x.shape[0], padding], x.dtype)], axis=1)
    return x if columns is None else _gather_columns(x, columns)
