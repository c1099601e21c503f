"""What each chip's `weight_only_linear` takes, and a quantized weight in the layout that it reads.

Paddle's `weight_quantize` would round the weights again, so the layouts are made here.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import QuantizedFormat, QuantizedSource, Tensor
from fd_backends.ops.packed_weights import PackedWeight
from fd_backends.ops.paddle.portable.quantized import PackedProducts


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
