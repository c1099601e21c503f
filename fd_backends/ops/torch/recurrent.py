"""How torch spells the calls of the portable recurrent ops."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fd_backends.ops.recurrent import RecurrentOps
from fd_backends.ops.torch.settings import lossy_matmul_setting


class TorchRecurrentOps(RecurrentOps):
    """`RecurrentOps` on torch tensors."""

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)

    def put(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        x[rows] = values

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        return x.split_with_sizes([*sizes], axis)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat([*parts], axis)

    def with_zero_row(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(1, *x.shape[1:])])

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.permute(*axes)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        if lossy_matmul_setting(a.device, torch.float32):
            return (a.double() @ b.double()).float()
        return a @ b

    def softplus(self, x: Tensor) -> Tensor:
        return functional.softplus(x)
