"""`RMSNorm`, which also adds to the residual stream."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import TensorSpec, WeightSpec


@dataclass(frozen=True, slots=True)
class RMSNorm(Layer):
    """A root-mean-square norm, of which every rank holds the whole weight.

    Its forward pass takes `x` and a residual or None, and returns the normalised sum and the sum.
    """

    name: str
    module: str
    size: int
    rms_norm_eps: float

    def weights(self) -> Iterable[WeightSpec]:
        return [WeightSpec(self.name, "norm", (TensorSpec(self.module, (self.size,)),))]

    def bind(self, device: Device) -> Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]:
        ops, weight, eps = device.ops, device.weight(self.name), self.rms_norm_eps
        return lambda x, residual: ops.add_rms_norm(x, residual, weight, eps)
