"""Putting a quantized weight on the device as `weight_only_linear` reads it.

Paddle's `weight_quantize` would round the weights again, so the layouts are made here. The kernel
has no zero points and no scattered groups, and wants whole tiles. `KernelWeight` adds all three.
"""

from __future__ import annotations

import math
from typing import Any, Final, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import QuantizedFormat, QuantizedSource, Tensor
from fd_backends.kernels import WeightFacts
from fd_backends.ops.packed_weights import PackedWeight, input_of_columns
from fd_backends.ops.paddle.fused.weight_only.kernel import Mode, WeightOnlyKernel
from fd_backends.ops.paddle.portable.quantized import PackedProducts

TILE: Final = 64
MAX_WEIGHTS: Final = 2**31 - 1
"""The kernels count a matrix's weights in int32."""


class KernelWeight(NamedTuple):
    """A matrix for `weight_only_linear`, whose sides are padded to whole tiles.

    Experts form one matrix, in which each is padded by itself. They follow each other along its
    outputs, or along its inputs.
    """

    codes: Tensor
    """int8 [out * bits / 8, in], in the chip's layout."""
    scales: Tensor
    """[groups, out], or [out] where a group is a whole row."""
    offsets: Tensor | None
    """[groups, out]: what the zero points add to each weight of a group. It may be float32."""
    signs: Tensor | None
    """[out]: the scales' signs, for a kernel that takes none."""
    columns: Tensor | None
    """int32 [in], or [E, in]: as in `PackedWeight`."""
    bias: Tensor | None
    format: QuantizedFormat
    group_size: int
    """As Paddle gives it: -1 stands for a whole row."""
    arch: int | None
    shape: tuple[int, ...]
    """That of the weight which it stands for, without padding."""
    experts_along: Literal["outputs", "inputs"]
    table: PackedWeight | None
    """A tied embedding's second copy, from which rows can be looked up."""

    @property
    def facts(self) -> WeightFacts:
        """What a kernel's limits are compared with."""
        return WeightFacts(
            shape=self.shape,
            biased=self.bias is not None,
            format=self.format,
            act_order=self.columns is not None,
        )


def padded(size: int) -> int:
    """Round a side of a matrix up to whole tiles."""
    return size + -size % TILE


def fits(source: QuantizedSource, group_size: int) -> bool:
    """Tell whether a weight's scales can be given to the kernel in groups of this size."""
    if source.num_groups == 1:
        return not group_size or not padded(source.width) % group_size
    return bool(group_size) and not source.format.group_size % group_size


def can_join_inputs(source: QuantizedSource) -> bool:
    """Tell whether experts should follow each other along the inputs, which sums their results."""
    weights = math.prod(source.shape[:-2]) * padded(source.shape[-2]) * padded(source.width)
    return source.is_down and source.places is None and weights <= MAX_WEIGHTS


def interleaved_outputs(kernel: WeightOnlyKernel, bits: int) -> int:
    """How many consecutive outputs share a run of bytes."""
    return 16 // bits if kernel.layout == "cutlass" else 1


def _arranged(codes: NDArray[np.uint8], kernel: WeightOnlyKernel, bits: int) -> NDArray[np.uint8]:
    """A matrix [out, in] as the kernel's bytes, in one row for each run of interleaved outputs.

    CUTLASS interleaves 2 or 4 outputs in runs of 64 inputs. Within those, it orders the inputs
    first as a matrix instruction's threads take them, and then each word's even ones first.
    """
    together = pairs = interleaved_outputs(kernel, bits)  # And the pairs in a word.
    if kernel.layout == "plain":
        stored = codes ^ np.uint8(1 << (bits - 1))  # Two's complement.
    else:
        runs = codes.reshape(len(codes) // together, together, -1, 8 // pairs, pairs, 4, 2)
        stored = runs.transpose(0, 2, 1, 3, 5, 6, 4).reshape(len(runs), -1)
    return stored[:, 0::2] | stored[:, 1::2] * np.uint8(16) if bits == 4 else stored


def load(
    source: QuantizedSource, kernel: WeightOnlyKernel, mode: Mode, products: PackedProducts
) -> KernelWeight:
    """Put a weight on the device, for a mode that it `fits`."""
    format, count, outputs = source.format, math.prod(source.shape[:-2]), source.shape[-2]
    width, more_rows = padded(source.width), (0, -outputs % TILE)
    groups = width // (mode.group_size or width)
    along_inputs = bool(mode.group_size) and can_join_inputs(source)
    codes, scales, zeros = zip(*source.chunks(), strict=True)

    def by_expert(pieces: Any) -> NDArray[Any]:
        return np.concatenate(pieces).reshape(count, outputs, -1)

    def by_group(values: NDArray[Any]) -> NDArray[Any]:
        """[E, out, the weight's groups] -> [the kernel's groups, out], for the whole matrix."""
        whole = np.pad(values, ((0, 0), more_rows, (0, 0)), "edge")
        each = np.repeat(whole, groups // source.num_groups, axis=2)
        if along_inputs:
            return each.swapaxes(1, 2).reshape(count * groups, -1)
        return each.reshape(-1, groups).T

    padding = more_rows, (0, width - source.width)
    arranged = [
        _arranged(np.pad(one, padding, constant_values=format.zero), kernel, format.bits)
        for one in by_expert(codes)
    ]
    stored = np.concatenate(arranged, axis=1 if along_inputs else 0).view(np.int8)
    steps, offsets, signs = by_group(by_expert(scales).astype(np.float32)), None, None
    if format.has_zeros:
        if not kernel.float32_scales:  # The offsets must cancel what the kernel really adds.
            steps = steps.astype(products.dtype).astype(np.float32)
        offsets = by_group(format.zero - by_expert(zeros).astype(np.float32)) * steps
    if not mode.scales.signed and (steps < 0).any():
        signs, steps = np.where(steps[0] < 0, -1, 1), np.abs(steps)
    steps = (steps if mode.group_size else steps[0]) * np.float32(mode.scales.factor)
    columns = None if source.places is None else input_of_columns(source.places, width)

    def in_dtype(array: NDArray[Any] | None) -> Tensor | None:
        return None if array is None else products.in_dtype(array)

    # A group of outliers can sum to more than float16 holds. In experts, the errors of three
    # products compound, which is too much for bfloat16 too.
    narrow = ("float16", "bfloat16") if source.role == "experts" else ("float16",)
    load_offsets = products.to_device if products.dtype in narrow else products.in_dtype
    return KernelWeight(
        codes=products.to_device(stored.reshape(-1, width * count if along_inputs else width)),
        scales=products.to_device(steps) if kernel.float32_scales else products.in_dtype(steps),
        offsets=None if offsets is None else load_offsets(offsets),
        signs=in_dtype(signs),
        columns=None if columns is None else products.to_device(columns),
        bias=in_dtype(source.bias),
        format=format,
        group_size=mode.group_size or -1,
        arch=mode.arch,
        shape=source.shape,
        experts_along="inputs" if along_inputs else "outputs",
        table=products.load(source) if source.role == "tied_embedding" else None,
    )
