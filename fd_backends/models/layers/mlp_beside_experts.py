"""`MLPBesideExperts`: Gemma 4's pair of a dense MLP and experts, each with norms of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import NormOptions, Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.layers.experts import MixtureOfExperts
from fd_backends.models.layers.mlp import GatedMLP
from fd_backends.models.layers.norm import RMSNorm
from fd_backends.models.weights import Location, TensorSpec, WeightSpec


@dataclass(frozen=True, slots=True)
class MLPBesideExperts(Layer):
    """The sum of both branches. Its forward pass takes the MLP's input, and the residual stream.

    The experts and their router each read the residual stream through another norm.
    """

    mlp: GatedMLP
    experts: MixtureOfExperts
    rms_norm_eps: float

    def sublayers(self) -> Iterable[Layer]:
        norms = {
            "dense_output_norm": "post_feedforward_layernorm_1",
            "sparse_norm": "pre_feedforward_layernorm_2",
            "sparse_output_norm": "post_feedforward_layernorm_2",
        }
        size, eps = self.mlp.hidden_size, self.rms_norm_eps
        return self.mlp, self.experts, *(RMSNorm(*names, size, eps) for names in norms.items())

    def weights(self) -> Iterable[WeightSpec]:
        yield from Layer.weights(self)
        shape = (hidden := self.mlp.hidden_size,)
        at = Location("router.scale", shape, transform=lambda scale: scale * hidden**-0.5)
        yield WeightSpec("router_norm", "parameter", (TensorSpec(at.name, shape, stored_at=(at,)),))

    def needed_ops(self) -> Iterable[str]:
        return *Layer.needed_ops(self), "load_parameter", "grouped_rms_norm", "add_weighted"

    def bind(self, device: Device) -> Callable[[Tensor, Tensor], Tensor]:
        mlp, experts, after_mlp, before, after = (one.bind(device) for one in self.sublayers())
        ops, gains = device.ops, device.weight("router_norm")
        options = NormOptions(group_size=self.mlp.hidden_size, eps=self.rms_norm_eps)

        def forward(x: Tensor, residual: Tensor) -> Tensor:
            routed_by = ops.grouped_rms_norm(residual, gains, options)
            sparse = experts(before(residual, None)[0], routed_by)
            return device.add(after_mlp(mlp(x), None)[0], after(sparse, None)[0])

        return forward
