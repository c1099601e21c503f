"""`Router`: the layer that chooses each token's experts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from fd_backends.contract import ModelError, RouterOptions, Tensor
from fd_backends.contract.opt_in import options_set_in
from fd_backends.models.layers.base import Device, Layer
from fd_backends.models.weights import Location, TensorSpec, WeightSpec


@dataclass(frozen=True, kw_only=True, slots=True)
class Router(Layer):
    """Gives each row's expert ids and their weights. Every rank holds all of it.

    With `options.bias_on_logits`, its module has a `bias`.
    """

    hidden_size: int
    num_experts: int
    options: RouterOptions
    modules: tuple[str, ...] = ("mlp.gate",)
    """The names that checkpoints have for its module."""
    correction_bias: tuple[Location, ...] = ()
    """If it has a bias that only affects the choice, where checkpoints keep that."""
    name: str = "router"
    expert_scales: tuple[Location, ...] = ()
    """If a vector multiplies each expert's weight, where checkpoints keep that."""

    def __post_init__(self) -> None:
        experts, groups, kept = self.num_experts, self.options.num_groups, self.options.top_groups
        if not 1 <= kept <= groups or experts % groups or (kept < groups and experts < 2 * groups):
            raise ModelError(
                f"config.json asks for the best {kept} of {groups} groups of experts, which "
                f"{experts} experts cannot form; groups are equal, with two experts or more"
            )
        if self.correction_bias and self.options.bias_on_logits:
            raise ModelError("a router has a correction bias or a bias on its logits, not both")
        candidates = experts // groups * kept
        if not 1 <= self.options.top_k <= candidates:
            raise ModelError(
                f"config.json sends each token to {self.options.top_k} experts, "
                f"but it can choose from {candidates}"
            )

    def weights(self) -> Iterable[WeightSpec]:
        shape, bias_at = (self.num_experts, self.hidden_size), self.correction_bias
        if self.options.bias_on_logits:
            bias_at = tuple(Location(f"{module}.bias", shape[:1]) for module in self.modules)
        tensor = TensorSpec(
            self.modules[0],
            shape,
            stored_at=tuple(Location(f"{module}.weight", shape) for module in self.modules),
            bias_at=bias_at,
        )
        yield WeightSpec(self.name, "router", (tensor,), bias=bool(bias_at))
        if self.expert_scales:
            scales = TensorSpec(f"{tensor.module}.scales", shape[:1], stored_at=self.expert_scales)
            yield WeightSpec(f"{self.name}_expert_scales", "parameter", (scales,))

    def needed_ops(self) -> Iterable[str]:
        yield from ("load_router", "select_experts", *options_set_in(self.options))
        if self.expert_scales:
            yield from ("load_parameter", "expert_scales")

    def bind(self, device: Device) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        ops, weight, options = device.ops, device.weight(self.name), self.options
        if self.expert_scales:
            scales = device.weight(f"{self.name}_expert_scales")
            options = dataclasses.replace(options, expert_scales=scales)
        device.require_options(options)
        return lambda x: ops.select_experts(x, weight, options)
