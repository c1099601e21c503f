"""Root-mean-square norms: of the residual stream, of each head, and across the ranks' heads."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import NormOptions, Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import Section, TensorSpec, WeightSpec


@dataclass(frozen=True, slots=True)
class RMSNorm(Layer):
    """A root-mean-square norm, of which every rank holds the whole weight.

    Its forward pass takes `x` and a residual or None, and returns the normalised sum and the sum.
    """

    name: str
    module: str
    size: int
    rms_norm_eps: float
    offset: float = 0.0
    """Added to the weight, in float32."""

    @property
    def _general(self) -> GroupedRMSNorm:
        """The same norm from the general ops, since `add_rms_norm` takes no offset."""
        return GroupedRMSNorm(self.name, self.module, self.size, self.rms_norm_eps, self.offset)

    def weights(self) -> Iterable[WeightSpec]:
        if self.offset:
            return self._general.weights()
        return [WeightSpec(self.name, "norm", (TensorSpec(self.module, (self.size,)),))]

    def needed_ops(self) -> Iterable[str]:
        return ["add_weighted", *self._general.needed_ops()] if self.offset else ()

    def bind(self, device: Device) -> Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]:
        ops, weight, eps = device.ops, device.weight(self.name), self.rms_norm_eps
        if not self.offset:
            return lambda x, residual: ops.add_rms_norm(x, residual, weight, eps)
        norm = self._general.bind(device)

        def forward(x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
            total = device.add(x, residual)
            return norm(total), total

        return forward


@dataclass(frozen=True, slots=True)
class GroupedRMSNorm(Layer):
    """A norm of each `size` consecutive columns, such as each head. All groups share the weight.

    Its forward pass takes one tensor and returns one.
    """

    name: str
    module: str | None
    """With None, it has no weight."""
    size: int
    rms_norm_eps: float
    offset: float = 0.0
    """Added to the weight, in float32."""

    def weights(self) -> Iterable[WeightSpec]:
        if self.module is not None:
            yield WeightSpec(self.name, "parameter", (TensorSpec(self.module, (self.size,)),))

    def needed_ops(self) -> Iterable[str]:
        return "load_parameter", "grouped_rms_norm"

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        ops, weight = device.ops, None if self.module is None else device.weight(self.name)
        options = NormOptions(group_size=self.size, eps=self.rms_norm_eps, offset=self.offset)
        return lambda x: ops.grouped_rms_norm(x, weight, options)


@dataclass(frozen=True, slots=True)
class ShardedRMSNorm(Layer):
    """One norm over all of some columns that the ranks share out, such as all query heads.

    Its forward pass takes and returns a rank's own columns. In between, ranks gather them all.
    """

    name: str
    module: str
    columns: Section
    rms_norm_eps: float

    def sublayers(self) -> Iterable[Layer]:
        return [GroupedRMSNorm(self.name, self.module, self.columns.size, self.rms_norm_eps)]

    def needed_ops(self) -> Iterable[str]:
        return *Layer.needed_ops(self), "split_columns", "concat_columns"

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        [whole] = self.sublayers()
        ops, rank, norm = device.ops, device.rank, whole.bind(device)
        if rank.size == 1:
            return norm
        width = self.columns.count_per_rank(rank.size) * self.columns.unit
        copies = rank.size * width // self.columns.size  # So many ranks hold the same key head.

        def forward(x: Tensor) -> Tensor:
            shares = ops.split_columns(ops.all_gather(x), [width] * rank.size)[::copies]
            normed = norm(ops.concat_columns(shares))
            return ops.split_columns(normed, [width] * len(shares))[rank.index // copies]

        return forward
