"""`MixtureOfExperts`: many gated MLPs, of which a router chooses a few for each token."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fd_backends.contract import ModelError, Tensor
from fd_backends.models.layers.base import Device, Layer, weights_of
from fd_backends.models.layers.mlp import GatedMLP, require_silu
from fd_backends.models.layers.router import Router
from fd_backends.models.weights import Location, Section, TensorSpec, WeightSpec


@dataclass(frozen=True, kw_only=True, slots=True)
class MixtureOfExperts(Layer):
    """The weighted sum of each token's experts, plus a shared expert if the model has one.

    Each rank holds its share of every expert's inner width, so all ranks have equal work whatever
    the router chooses. A checkpoint may store the experts one by one, or fused.
    """

    router: Router
    intermediate_size: int
    """The inner width of one expert."""
    size_option: str = "moe_intermediate_size"
    """The config option that sets `intermediate_size`."""
    shared_expert: GatedMLP | None = None
    """An MLP that every token passes through."""
    shared_gate: Router | None = None
    """A router over that one expert, which gives its weight. Without one, the weight is 1."""
    module: str = "mlp.experts"
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    """The modules within `module.N`, where the experts are stored one by one."""
    fused_tensors: tuple[tuple[str, str], ...] = (
        ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    )
    """Each pair of names under which they may be fused, as [E, 2I, hidden] and [E, hidden, I]."""

    def __post_init__(self) -> None:
        if self.intermediate_size < 1:
            raise ModelError(
                f"config.json sets {self.size_option}={self.intermediate_size}, "
                "which must be positive"
            )

    @classmethod
    def from_config(cls, config: Any, router: Router, **options: Any) -> MixtureOfExperts:
        """The experts of a transformers config. `options` are the fields that differ by family."""
        require_silu(config)
        size = getattr(config, options.get("size_option", "moe_intermediate_size"))
        return cls(router=router, intermediate_size=size, **options)

    def _tensors(self, expert: int) -> Iterator[TensorSpec]:
        """One expert's gate, up and down projections."""
        count, hidden = self.router.num_experts, self.router.hidden_size
        inner = Section(self.intermediate_size, self.size_option)
        gate_up = (inner.size, hidden), 0, (count, 2 * inner.size, hidden)
        down = (hidden, inner.size), 1, (count, hidden, inner.size)
        for projection, (shape, axis, fused_shape), first_row in zip(
            self.projections, (gate_up, gate_up, down), (0, inner.size, 0), strict=True
        ):
            module = f"{self.module}.{expert}.{projection}"
            fused = (
                Location(names[axis], fused_shape, expert, first_row)
                for names in self.fused_tensors
            )
            alone = Location(f"{module}.weight", shape)
            yield TensorSpec(module, shape, axis, (inner,), stored_at=(alone, *fused))

    def weights(self) -> Iterable[WeightSpec]:
        count = self.router.num_experts
        experts = [[*self._tensors(expert)] for expert in range(count)]
        gate_up = tuple(tensor for gate, up, _ in experts for tensor in (gate, up))
        down = tuple(down for _, _, down in experts)
        yield from self.router.weights()
        yield WeightSpec("experts_gate_up", "experts", gate_up, num_experts=count, quantizable=True)
        yield WeightSpec("experts_down", "experts", down, num_experts=count, quantizable=True)
        yield from weights_of(self.shared_expert, self.shared_gate)

    def needed_ops(self) -> Iterable[str]:
        yield from Layer.needed_ops(self)
        yield from ("load_experts", "apply_experts", "join_columns")
        if self.shared_expert:
            yield "add_weighted"

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        ops, route, routed = device.ops, self.router.bind(device), device.routed
        gate_up, down = device.weight("experts_gate_up"), device.weight("experts_down")
        is_quantized = device.is_quantized("experts_down")
        apply = ops.apply_quantized_experts if is_quantized else ops.apply_experts
        shared = self.shared_expert and self.shared_expert.bind_unsummed(device)
        gate = self.shared_gate and self.shared_gate.bind(device)

        def forward(x: Tensor) -> Tensor:
            ids, weights = route(x)
            routed.append(ids)
            out = apply(x, ids, weights, gate_up, down)
            return ops.add_weighted(out, shared(x), gate(x)[1] if gate else None) if shared else out

        return device.summed(forward)
