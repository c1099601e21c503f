"""Quantized weights that no kernel takes. They stay packed, and are widened a slice at a time.

Codes become floats of the ops' own type in one pass, with no float32 copy. Zero points never touch
them: a product 1 / group_size as large corrects the result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import MXFP4, QUANTIZATION_BLOCK, QuantizedSource, Tensor
from fd_backends.ops.packed_weights import (
    GGUF_PLANES,
    HALF_BLOCK,
    WIDENED_ON_DEVICE,
    WIDENED_ON_HOST,
    PackedWeight,
    pack,
    slices,
)
from fd_backends.ops.paddle.portable.code_readers import CodeReader, CodeReaders
from fd_backends.ops.paddle.portable.expert_stacks import Gather, Stack, leading
from fd_backends.ops.paddle.portable.gguf_weights import GgufReader, signed_bytes


class TransposedWeight(PackedWeight):
    """A `PackedWeight` whose codes are [width, out * bits / 8], with the outputs in order.

    Each group's codes then form a matrix. A few rows can be multiplied by those, and the results
    scaled, which saves the pass that scales every weight.
    """

    __slots__ = ()


class PackedProducts:
    """Loads quantized weights for one device and dtype, and computes with them.

    With `own_layout`, codes lie as this class reads them most cheaply. Otherwise they are the bytes
    that `PackedWeight` describes, viewed as int32, for a subclass's own kernel to read too.
    """

    def __init__(
        self, place: Any, dtype: Any, gather: Gather, *, own_layout: bool, casts_fp8: bool
    ) -> None:
        self.gather = gather
        self.place, self.dtype, self._own_layout = place, dtype, own_layout
        on_host = isinstance(place, paddle.CPUPlace)
        self._max_widened = WIDENED_ON_HOST if on_host else WIDENED_ON_DEVICE
        # The CPU has no such kernel, and a plugin's device may borrow the CPU's kernels.
        self._gathers_float16 = not (on_host or isinstance(place, paddle.CustomPlace))
        self._readers = CodeReaders(place, dtype, gather, casts_fp8=casts_fp8)
        self._gguf = GgufReader(place, gather)

    def to_device(self, array: NDArray[Any]) -> Tensor:
        """Copy an array in its own type. Paddle takes uint16 for bfloat16."""
        plain = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
        return paddle.to_tensor(np.ascontiguousarray(plain), place=self.place)

    def in_dtype(self, array: NDArray[Any]) -> Tensor:
        """Copy an array in the type that the ops compute in."""
        return self.to_device(array.astype(np.float32)).astype(self.dtype)

    def _reader(self, weight: PackedWeight) -> CodeReader:
        return self._readers.of(weight.format, int32_words=not self._own_layout)

    def load(self, source: QuantizedSource) -> PackedWeight:
        """Scales keep their own type, whatever the ops compute in, and zero points take it too."""
        own = pack(source, np.asarray)
        if own.format.is_gguf:
            return self._load_gguf(own)
        reader, is_product = self._reader(own), source.role in ("linear", "experts")
        if self._own_layout and reader.by_table and is_product and not source.shape[-2] % 4:
            own = TransposedWeight(*own._replace(codes=_transposed(own.codes, own.format.bits)))
        kind = source.format.scale_format
        if kind == MXFP4.scale_format:  # Paddle lacks that type, and XPU3 cannot gather bytes.
            kind = "bfloat16"
        arrays = {
            "codes": reader.words(own.codes),
            "scales": own.scales.astype(np.float32).astype(kind),
            "zeros": None if own.zeros is None else own.zeros.astype(kind),
            "places": own.places,
            "columns": own.columns,
        }
        tensors = {name: self.to_device(one) for name, one in arrays.items() if one is not None}
        return own._replace(**tensors, bias=None if own.bias is None else self.in_dtype(own.bias))

    def _load_gguf(self, own: PackedWeight) -> PackedWeight:
        self._gguf.prepare(own.format)
        tensors = {}
        for name in ("codes", "scales", "places", "columns", *GGUF_PLANES):
            if (array := getattr(own, name)) is None:
                continue
            tensors[name] = self.to_device(
                signed_bytes(array) if array.dtype == np.uint8 else array
            )
        return own._replace(**tensors, bias=None if own.bias is None else self.in_dtype(own.bias))

    def embed(self, ids: Tensor, weight: PackedWeight) -> Tensor:
        """Do the work of `Ops.quantized_embed`. The few rows are dequantized in float32."""
        own = self.taken(weight, ids)
        rows = self._gguf.dequantize(own) if own.format.is_gguf else self._dequantize(own)
        rows = rows.astype(self.dtype)
        if weight.places is not None:
            return self.gather(rows, weight.places, 1)
        return rows if weight.width == weight.inputs else rows[:, : weight.inputs]

    def _dequantize(self, own: PackedWeight) -> Tensor:
        format, reader = own.format, self._reader(own)
        values = reader.read(own.codes).astype("float32")
        if format.bits == 4:
            values = values.reshape([-1, HALF_BLOCK, 2]).transpose([0, 2, 1])
        groups = values.reshape([*own.scales.shape, -1]) * reader.unit
        if own.zeros is not None:
            groups = groups - (own.zeros.astype("float32") - format.zero).unsqueeze(2)
        return (groups * own.scales.astype("float32").unsqueeze(2)).flatten(1)

    def taken(self, weight: PackedWeight, ids: Tensor) -> PackedWeight:
        """Copy some rows of a matrix, or some experts of a stack."""

        def take(one: Tensor) -> Tensor:
            if one.dtype == paddle.float16 and not self._gathers_float16:
                rows = paddle.nn.functional.embedding(ids, one.flatten(1))
                return rows.reshape([-1, *one.shape[1:]])
            # `index_select` takes no narrow integers, and on XPU3 `gather` may take nothing else.
            is_narrow = one.dtype in (paddle.int8, paddle.int16)
            return (paddle.gather if is_narrow else self.gather)(one, ids)

        return _part(weight, take)

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """Do the work of `Ops.quantized_linear`."""
        x = placed(x, weight.width, weight.columns, self.gather)
        outputs, groups = weight.scales.shape
        if isinstance(weight, TransposedWeight):
            runs = [*slices(groups, outputs * weight.format.group_size, self._max_widened)]
            if len(runs) == 1:
                out = self._product(x, weight)
            else:
                parts = [self._over_groups(x, weight, run) for run in runs]
                out = _with_zero_points(paddle.stack(parts).sum(0), x, weight)
        else:
            runs = [*slices(outputs, weight.width, self._max_widened)]
            out = _joined([self._product(x, _run_of(weight, run)) for run in runs], axis=1)
        return out if weight.bias is None else out + weight.bias

    def _over_groups(self, x: Tensor, weight: PackedWeight, run: slice) -> Tensor:
        """The product with a run of the inputs, without its zero points."""
        first, end = (weight.format.group_size * bound for bound in (run.start, run.stop))
        own = weight._replace(
            codes=leading(weight.codes, first, end),
            scales=weight.scales[:, run],
            zeros=None,
        )
        return self._product(x[:, first:end], own)

    def each(self, tiles: Tensor, weight: PackedWeight) -> Tensor:
        """Multiply each tile by the expert of its index: [E, T, in] -> [E, T, out]."""
        (count, height, _), width = tiles.shape, weight.width
        rows = placed(tiles.flatten(0, 1), width, None, self.gather)
        if weight.columns is not None:
            columns = weight.columns.unsqueeze(1).expand([count, height, width])
            rows = paddle.index_sample(rows, columns.flatten(0, 1))
        tiles = rows.reshape([count, height, width])
        parts = [
            self._product(
                tiles if run.stop - run.start == count else tiles[run], _run_of(weight, run)
            )
            for run in slices(count, weight.scales.shape[1] * width, self._max_widened)
        ]
        return _joined(parts, axis=0)

    def _product(self, x: Tensor, weight: PackedWeight) -> Tensor:
        """[..., T, width] -> [..., T, out], where the leading axis is that of a stack's experts."""
        if weight.format.is_gguf:
            return paddle.matmul(x, self._gguf.dequantize(weight).astype(x.dtype), transpose_y=True)
        format, reader = weight.format, self._reader(weight)
        (*stack, outputs, groups), rows, size = weight.scales.shape, x.shape[-2], format.group_size
        values, scales = reader.read(weight.codes), weight.scales
        scales = (scales if reader.unit == 1 else _wide(scales) * reader.unit).astype(x.dtype)
        if not isinstance(weight, TransposedWeight):
            scaled = values.reshape([*stack, outputs, groups, size]) * scales.unsqueeze(-1)
            ordered = x
            if format.bits == 4:  # The inputs take the order in which a block's codes are read.
                halves = x.reshape([-1, 2, HALF_BLOCK]).transpose([0, 2, 1])
                ordered = halves.reshape(x.shape)
            out = paddle.matmul(ordered, scaled.flatten(-2), transpose_y=True)
        else:
            values = values.reshape([*stack, groups, size, outputs])
            scales = _swapped(scales, -2).unsqueeze(-2)
            if 2 * rows <= size:  # Each group's results then take fewer bytes than its weights.
                by_group = _swapped(x.reshape([*stack, rows, groups, size]), -3)
                out = (paddle.matmul(by_group, values) * scales).sum(-3)
            else:
                out = paddle.matmul(x, (values * scales).flatten(-3, -2))
        return _with_zero_points(out, x, weight)


class PackedStack(Stack):
    """Quantized experts that no kernel takes."""

    copy_cost = 1.25  # Widening the codes moves several times the bytes that copying them does.

    def __init__(self, weight: PackedWeight, products: PackedProducts) -> None:
        self._weight, self._products = weight, products
        self.count, self.bias = weight.scales.shape[0], weight.bias

    def take(self, experts: Tensor) -> Stack:
        return PackedStack(self._products.taken(self._weight, experts), self._products)

    def one(self, x: Tensor, expert: int) -> Tensor:
        own = _run_of(self._weight, slice(expert, expert + 1))
        return self._products.each(x.unsqueeze(0), own).squeeze(0)

    def each(self, tiles: Tensor) -> Tensor:
        return self._products.each(tiles, self._weight)


def placed(x: Tensor, width: int, columns: Tensor | None, gather: Gather) -> Tensor:
    """Put each input of x [T, in] in its column, and 0 in the padding."""
    if padding := width - x.shape[1]:
        x = paddle.concat([x, paddle.zeros([x.shape[0], padding], x.dtype)], axis=1)
    return x if columns is None else gather(x, columns, 1)


def with_offsets(out: Tensor, x: Tensor, offsets: Tensor) -> Tensor:
    """Correct x's product for offsets [groups, out] to each weight of a group, in their type."""
    is_wider = offsets.dtype != x.dtype
    groups = (x.astype(offsets.dtype) if is_wider else x).reshape(
        [*x.shape[:-1], offsets.shape[-2], -1]
    )
    correction = paddle.matmul(groups.sum(-1), offsets)
    return (
        (out.astype(offsets.dtype) + correction).astype(x.dtype) if is_wider else out + correction
    )


def _with_zero_points(out: Tensor, x: Tensor, weight: PackedWeight) -> Tensor:
    if weight.zeros is None:
        return out
    # With the scales rounded as for the codes' product, so that the two products cancel.
    steps = _wide(weight.scales.astype(x.dtype))
    offsets = (weight.format.zero - weight.zeros.astype(steps.dtype)) * steps
    return with_offsets(out, x, _swapped(offsets, -2))


def _transposed(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """A `PackedWeight`'s codes as those of a `TransposedWeight`."""
    if bits == 8:
        return codes.swapaxes(-1, -2)
    blocks = codes.reshape(*codes.shape[:-1], -1, QUANTIZATION_BLOCK // 2)
    even, odd = blocks[..., 0::2, :, :], blocks[..., 1::2, :, :]
    halves = np.concatenate([even & 15 | odd << 4, even >> 4 | odd & 240], axis=-1)
    return np.asarray(halves.reshape(*halves.shape[:-2], -1).swapaxes(-1, -2), np.uint8)


def _part(weight: PackedWeight, select: Callable[[Tensor], Tensor]) -> PackedWeight:
    """Select along the leading axis: a matrix's rows, or a stack's experts."""
    names = ["codes", "scales", "zeros", *GGUF_PLANES, *["columns"] * (weight.scales.ndim == 3)]
    own = {name: select(one) for name in names if (one := getattr(weight, name)) is not None}
    return weight._replace(**own)


def _run_of(weight: PackedWeight, run: slice) -> PackedWeight:
    if weight.codes.dtype == paddle.int32:  # Paddle would misplace the view of a slice.
        weight = weight._replace(codes=weight.codes.view("int16"))
    return _part(weight, lambda tensor: leading(tensor, run.start, run.stop))


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else paddle.concat(parts, axis=axis)


def _wide(x: Tensor) -> Tensor:
    return x.astype("float32") if x.element_size() < 4 else x


def _swapped(x: Tensor, axis: int) -> Tensor:
    """Swap an axis, counted from the end, with the next one."""
    order = [*range(x.ndim)]
    order[axis], order[axis + 1] = order[axis + 1], order[axis]
    return x.transpose(order)
