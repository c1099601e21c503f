"""`Router`: the layer that chooses each token's experts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import ModelError, RouterOptions, Tensor
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import Location, TensorSpec, WeightSpec


@dataclass(frozen=True, kw_only=True, slots=True)
class Router(Layer):
    """Gives each row's expert ids and their weights. Every rank holds all of it."""

    hidden_size: int
    num_experts: int
    options: RouterOptions
    modules: tuple[str, ...] = ("mlp.gate",)
    """The names that checkpoints have for its module."""
    correction_bias: tuple[Location, ...] = ()
    """If it has a bias that only affects the choice, where checkpoints keep that."""
    name: str = "router"

    def __post_init__(self) -> None:
        experts, groups, kept = self.num_experts, self.options.num_groups, self.options.top_groups
        if not 1 <= kept <= groups or experts % groups or (kept < groups and experts < 2 * groups):
            raise ModelError(
                f"config.json asks for the best {kept} of {groups} groups of experts, which "
                f"{experts} experts cannot form; groups are equal, with two experts or more"
            )
        candidates = experts // groups * kept
        if not 1 <= self.options.top_k <= candidates:
            raise ModelError(
                f"config.json sends each token to {self.options.top_k} experts, "
                f"but it can choose from {candidates}"
            )

    def weights(self) -> Iterable[WeightSpec]:
        shape = self.num_experts, self.hidden_size
        tensor = TensorSpec(
            self.modules[0],
            shape,
            stored_at=tuple(Location(f"{module}.weight", shape) for module in self.modules),
            bias_at=self.correction_bias,
        )
        return [WeightSpec(self.name, "router", (tensor,), bias=bool(self.correction_bias))]

    def needed_ops(self) -> Iterable[str]:
        return "load_router", "select_experts"

    def bind(self, device: Device) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        ops, weight, options = device.ops, device.weight(self.name), self.options
        return lambda x: ops.select_experts(x, weight, options)
