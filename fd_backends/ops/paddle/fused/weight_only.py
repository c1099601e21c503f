"""Quantized products through `weight_only_linear`: what each chip's takes, and in which layout.

Paddle's `weight_quantize` would round the weights again, so the layouts are made here.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import QuantizedFormat, QuantizedSource, Tensor, Weight
from fd_backends.ops.packed_weights import PackedWeight
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.portable.quantized import PackedProducts

logger = logging.getLogger(__name__)


class KernelWeight(NamedTuple):
    """A weight for `weight_only_linear`."""

    codes: Tensor
    """int8 [out * bits / 8, in], in the chip's layout."""
    scales: Tensor
    """[groups, out], or [out] where a group is a whole row."""
    bias: Tensor | None
    format: QuantizedFormat
    group_size: int
    """As Paddle gives it: -1 stands for a whole row."""
    table: PackedWeight | None
    """A tied embedding's second copy, from which rows can be looked up."""


@dataclass(frozen=True, kw_only=True, slots=True)
class WeightOnlyKernel:
    """Describes one chip's `weight_only_linear`. None has zero points, FP8 or scattered groups."""

    codes: tuple[str, ...] = ("int8", "int4")
    dtypes: tuple[str, ...] = ("bfloat16", "float16")
    group_sizes: tuple[int, ...]
    """Those that it takes, the largest first, with 0 for a whole row. Weights are rounded in the
    last."""
    layout: Literal["plain", "cutlass"] = "plain"
    """A plain weight is signed codes in the order [out, in], with the low half of a byte first."""
    float32_scales: bool = False

    def group_size_for(self, source: QuantizedSource) -> int | None:
        """Return the group size in which it can run a weight, or None if it cannot."""
        format = source.format
        if (
            source.role not in ("linear", "tied_embedding")
            or format.codes not in self.codes
            or format.has_zeros
            or source.places is not None
            or source.width != source.shape[1]
            or any(size % 64 for size in source.shape)
        ):
            return None
        fitting = (n for n in self.group_sizes if format.group_size % (n or source.width) == 0)
        return next(fitting, None)

    def load(self, source: QuantizedSource, size: int, products: PackedProducts) -> KernelWeight:
        """Put a weight on the device, for the group size that `group_size_for` gave."""
        format = source.format
        codes, scales, _ = zip(*source.chunks(), strict=True)
        stored = self.arrange(np.concatenate(codes), format.bits)
        if self.layout == "plain":
            stored = stored ^ np.uint8(format.zero)  # Two's complement.
        if format.bits == 4:
            stored = stored[:, 0::2] | stored[:, 1::2] * np.uint8(16)
        wide = np.concatenate(scales).astype(np.float32)
        wide = np.repeat(wide, format.group_size // size, axis=1).T if size else wide[:, 0]
        return KernelWeight(
            codes=products.to_device(stored.view(np.int8).reshape(-1, source.width)),
            scales=products.to_device(wide) if self.float32_scales else products.in_dtype(wide),
            bias=None if source.bias is None else products.in_dtype(source.bias),
            format=format,
            group_size=size or -1,
            table=products.load(source) if source.role == "tied_embedding" else None,
        )

    def arrange(self, matrix: NDArray[Any], bits: int) -> NDArray[Any]:
        """Put the entries of a matrix [out, in] in the order in which the kernel reads them.

        CUTLASS interleaves 2 or 4 outputs in runs of 64 inputs. Within those, it orders the inputs
        first as a matrix instruction's threads take them, and then each word's even ones first.
        """
        if self.layout == "plain":
            return matrix
        together = pairs = 16 // bits  # The outputs in a run, and the pairs in a word.
        runs = matrix.reshape(len(matrix) // together, together, -1, 8 // pairs, pairs, 4, 2)
        return runs.transpose(0, 2, 1, 3, 5, 6, 4).reshape(matrix.shape)


class WeightOnlyProducts:
    """Gives each weight that the chip's kernel can take that kernel's layout, and multiplies by it.

    Any other weight stays packed, for the portable product.
    """

    def __init__(self, calls: ChipCalls, packed: PackedProducts) -> None:
        self._calls = calls
        self._packed = packed
        self._has_warned = False

    def load(self, source: QuantizedSource, kernel: WeightOnlyKernel | None) -> Weight:
        """Put a weight on the current device. `kernel` is None if none is in use for its codes."""
        if kernel and (size := kernel.group_size_for(source)) is not None:
            return kernel.load(source, size, self._packed)
        # A self-test's weights have no name.
        if source.name and source.role != "embedding" and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "weight_only_linear cannot take weights such as %s (%s, %s) here. They stay "
                "packed, and each step dequantizes them, which is slow",
                source.name,
                source.shape,
                source.format,
            )
        return self._packed.load(source)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Do the work of `Ops.quantized_embed`, for a weight in either layout."""
        table: Weight = weight.table if isinstance(weight, KernelWeight) else weight
        return self._packed.embed(ids, table)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        """Do the work of `Ops.quantized_linear`, or return `NotImplemented` for a packed weight."""
        if not isinstance(weight, KernelWeight):
            return NotImplemented
        out = self._calls.weight_only_linear(
            x,
            weight.codes,
            weight_scale=weight.scales,
            weight_dtype=weight.format.codes,
            group_size=weight.group_size,
        )
        # The kernel gets no bias: XPU's reads a bfloat16 one as float32.
        return out if weight.bias is None else out + weight.bias
