"""Multiplying by the weights that a chip's `weight_only_linear` takes: matrices, and experts."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import paddle

from fd_backends.contract import Floats, QuantizedSource, Tensor
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.ops.paddle.fused.weight_only import layout
from fd_backends.ops.paddle.fused.weight_only.kernel import Mode, WeightOnlyKernel
from fd_backends.ops.paddle.fused.weight_only.layout import KernelWeight, padded
from fd_backends.ops.paddle.portable.expert_stacks import Stack, leading
from fd_backends.ops.paddle.portable.quantized import PackedProducts, placed, with_offsets


class WeightOnlyProducts:
    """Loads weights for one chip's kernel, and calls it."""

    def __init__(self, kernel: WeightOnlyKernel, calls: ChipCalls, packed: PackedProducts) -> None:
        self.kernel, self.gather = kernel, packed.gather
        self._calls, self._packed = calls, packed

    def load(self, source: QuantizedSource, mode: Mode) -> KernelWeight:
        """Put a weight on the current device."""
        return layout.load(source, self.kernel, mode, self._packed)

    def on_host_arrays(self, x: Floats, source: QuantizedSource, mode: Mode) -> Floats:
        """Load a weight and multiply by it, for the trial of a mode."""
        out = self.linear(self._packed.in_dtype(x), self.load(source, mode))
        result: Floats = out.astype("float32").numpy()
        return result

    def linear(self, x: Tensor, weight: KernelWeight) -> Tensor:
        """Do the work of `Ops.quantized_linear`."""
        x = placed(x, weight.codes.shape[1], weight.columns, self.gather)
        out = _unpadded(self.product(x, weight), weight)
        # The kernel gets no bias: XPU's reads a bfloat16 one as float32.
        return out if weight.bias is None else out + weight.bias

    def product(self, x: Tensor, weight: KernelWeight) -> Tensor:
        """Multiply by the whole matrix, padding included."""
        out = self._calls.weight_only_linear(
            x,
            weight.codes,
            weight_scale=weight.scales,
            weight_dtype=weight.format.codes,
            arch=weight.arch,
            group_size=weight.group_size,
        )
        if weight.signs is not None:
            out = out * weight.signs
        return out if weight.offsets is None else with_offsets(out, x, weight.offsets)


def _unpadded(out: Tensor, weight: KernelWeight) -> Tensor:
    return out if out.shape[1] == weight.shape[-2] else out[:, : weight.shape[-2]]


class KernelStack(Stack):
    """Quantized experts as one matrix of the kernel's. `product` multiplies by such a matrix."""

    def __init__(
        self,
        weight: KernelWeight,
        products: WeightOnlyProducts,
        product: Callable[[Tensor, KernelWeight], Tensor],
    ) -> None:
        self._weight, self._products, self._product = weight, products, product
        self.count, self.bias = weight.shape[0], weight.bias
        along_inputs = weight.experts_along == "inputs"
        self._width = weight.codes.shape[1] // (self.count if along_inputs else 1)
        self._outputs = padded(weight.shape[1])
        if (
            weight.columns is None
            and self.count * self._outputs * self._width <= layout.MAX_WEIGHTS
        ):
            self.joins = weight.experts_along

    def _part(self, count: int, select: Callable[[Tensor], Tensor]) -> KernelWeight:
        """The matrix of some experts. `select` takes them from the middle axis of three."""
        weight, experts = self._weight, self.count

        def part(tensor: Tensor | None, before: int, *shape: int) -> Tensor | None:
            if tensor is None:
                return None
            return select(tensor.reshape([before, experts, -1])).reshape(shape)

        def by_group(tensor: Tensor | None) -> Tensor | None:
            if weight.experts_along == "inputs":
                return part(tensor, 1, -1, self._outputs)
            groups = [] if tensor is None else tensor.shape[:-1]
            return part(tensor, groups[0] if groups else 1, *groups, -1)

        if weight.experts_along == "inputs":
            together = layout.interleaved_outputs(self._products.kernel, weight.format.bits)
            codes = part(weight.codes, self._outputs // together, -1, count * self._width)
        else:
            codes = part(weight.codes, 1, -1, self._width)
        return weight._replace(
            codes=codes,
            scales=by_group(weight.scales),
            offsets=by_group(weight.offsets),
            signs=by_group(weight.signs),
            columns=part(weight.columns, 1, count, -1),
            bias=None,
            shape=(count, *weight.shape[1:]),
        )

    def take(self, experts: Tensor) -> Stack:
        def select(tensor: Tensor) -> Tensor:
            gather = paddle.gather if tensor.dtype == paddle.int8 else self._products.gather
            if tensor.shape[0] == 1:  # Only along the first axis does a thread move several values.
                return gather(tensor.squeeze(0), experts)
            return gather(tensor, experts, 1)

        return KernelStack(self._part(experts.shape[0], select), self._products, self._product)

    def one(self, x: Tensor, expert: int) -> Tensor:
        def select(tensor: Tensor) -> Tensor:
            if tensor.shape[0] == 1:
                return leading(tensor.squeeze(0), expert, expert + 1)
            return tensor[:, expert]

        own = self._part(1, select)
        columns = None if own.columns is None else own.columns.flatten()
        x = placed(x, self._width, columns, self._products.gather)
        return _unpadded(self._product(x, own), own)

    def grouped(self, x: Tensor, sizes: Sequence[int], experts: Tensor) -> Tensor:
        weight, products = self._weight, self._products
        if weight.signs is None or weight.offsets is not None:
            return super().grouped(x, sizes, experts)
        # The signs then take two operators in all, and not one for each expert.
        unsigned = KernelStack(weight._replace(signs=None), products, self._product)
        signs = products.gather(weight.signs.reshape([self.count, -1]), experts)
        return unsigned.grouped(x, sizes, experts) * _unpadded(signs, weight)

    def joined(self, x: Tensor) -> Tensor:
        weight = self._weight
        x = placed(x, self._width, None, self._products.gather).reshape([-1, weight.codes.shape[1]])
        return _unpadded(self._product(x, weight).reshape([-1, self._outputs]), weight)
