"""`Stack`: one projection of all experts, behind one interface whatever its weights' format."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal

import paddle

from fd_backends.contract import Tensor, Weight

Gather = Callable[..., Tensor]
"""`paddle.gather` or `paddle.index_select`, whichever suits the device."""


def leading(tensor: Tensor, first: int, end: int) -> Tensor:
    """Return `tensor[first:end]` in the same memory, which indexing does not on every device."""
    return tensor._slice(first, end)


class Stack(ABC):
    """Multiplies by the matrices [E, out, in] of one projection. The products add no bias."""

    count: int
    bias: Tensor | None = None
    """[E, out]"""
    copy_cost: float = 3
    """How many times as many bytes an expert's product moves if `take` first copies it."""
    joins: Literal["outputs", "inputs"] | None = None
    """Set if `joined` takes all experts as one matrix: [E * out, in], or [out, E * in]."""

    @abstractmethod
    def take(self, experts: Tensor) -> Stack:
        """Copy some experts, whose ids are on the device, into a new stack."""

    @abstractmethod
    def one(self, x: Tensor, expert: int) -> Tensor:
        """Multiply by one expert: [T, in] -> [T, out]."""

    def each(self, tiles: Tensor) -> Tensor:
        """Multiply each tile by the expert of its index: [E, T, in] -> [E, T, out]."""
        return paddle.stack([self.one(x, at) for at, x in enumerate(paddle.unbind(tiles))])

    def grouped(self, x: Tensor, sizes: Sequence[int], experts: Tensor) -> Tensor:
        """Multiply consecutive rows by each expert in turn. An expert without rows is not read.

        `sizes` has each expert's number of rows, and `experts` each row's expert.
        """
        in_use = [expert for expert, size in enumerate(sizes) if size]
        parts = paddle.split(x, [sizes[expert] for expert in in_use])
        return paddle.concat([*map(self.one, parts, in_use)])

    def joined(self, x: Tensor) -> Tensor:
        """Multiply by all experts in one product.

        With joined outputs, [T, in] -> [T * E, out]. With joined inputs, the experts' results are
        summed: [T * E, in] -> [T, out].
        """
        raise NotImplementedError


class FloatStack(Stack):
    """Float experts. `gemm` is Paddle's `batched_gemm`, where the chip has it."""

    def __init__(
        self, weight: Weight, gather: Gather, gemm: Callable[..., Tensor] | None = None
    ) -> None:
        self._weight, self._gather, self._gemm = weight, gather, gemm
        self.count, self.bias = weight.values.shape[0], weight.bias

    def take(self, experts: Tensor) -> Stack:
        values = self._gather(self._weight.values, experts)
        return FloatStack(self._weight._replace(values=values, bias=None), self._gather)

    def one(self, x: Tensor, expert: int) -> Tensor:
        matrix = leading(self._weight.values, expert, expert + 1).squeeze(0)
        return paddle.matmul(x, matrix, transpose_y=True)

    def each(self, tiles: Tensor) -> Tensor:
        return paddle.matmul(tiles, self._weight.values, transpose_y=True)

    def grouped(self, x: Tensor, sizes: Sequence[int], experts: Tensor) -> Tensor:
        if self._gemm is None:
            return super().grouped(x, sizes, experts)
        return self._gemm(x, self._weight.values, [*sizes], trans_rhs=True)
