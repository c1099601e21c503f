"""`MixtureOfExperts`: many gated MLPs, of which a router chooses a few for each token."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from fd_backends.contract import PLAIN_EXPERTS, ExpertOptions, ModelError, Tensor
from fd_backends.contract.opt_in import options_set_in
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
    """Each pair of names under which they may be fused, as [E, 2I, hidden] and [E, hidden, I].
    Their biases then have `_bias` behind those names."""
    options: ExpertOptions = PLAIN_EXPERTS
    """Their activation, and whether they have biases."""
    fused_by_input: bool = False
    """Whether they are fused as gpt-oss's are: [E, in, out], with gate and up alternating."""

    def __post_init__(self) -> None:
        if self.intermediate_size < 1:
            raise ModelError(
                f"config.json sets {self.size_option}={self.intermediate_size}, "
                "which must be positive"
            )

    @classmethod
    def from_config(cls, config: Any, router: Router, **options: Any) -> MixtureOfExperts:
        """The experts of a transformers config. `options` are the fields that differ by family.

        A family that gives another `gate_activation` checks for itself that the config names it.
        """
        if options.get("options", PLAIN_EXPERTS).gate_activation == "silu":
            require_silu(config)
        size = getattr(config, options.get("size_option", "moe_intermediate_size"))
        return cls(router=router, intermediate_size=size, **options)

    def _tensors(self, expert: int) -> Iterator[TensorSpec]:
        """One expert's gate, up and down projections."""
        count, hidden = self.router.num_experts, self.router.hidden_size
        inner, by_input = Section(self.intermediate_size, self.size_option), self.fused_by_input
        # Its own shape, the axis that ranks share, and the rows of the fused matrix.
        gate_up = (inner.size, hidden), 0, 2 * inner.size
        down = (hidden, inner.size), 1, hidden
        first_rows = 0, 1 if by_input else inner.size, 0
        for projection, (shape, axis, rows), first_row in zip(
            self.projections, (gate_up, gate_up, down), first_rows, strict=True
        ):
            module = f"{self.module}.{expert}.{projection}"
            step = 2 if by_input and axis == 0 else 1
            fused = (count, shape[1], rows) if by_input else (count, rows, shape[1])
            names = [pair[axis] for pair in self.fused_tensors]
            stored_at = [Location(f"{module}.weight", shape)]
            stored_at += (
                Location(name, fused, expert, first_row, by_input, row_step=step) for name in names
            )
            bias_at = []
            if self.options.expert_bias:
                bias_at = [Location(f"{module}.bias", shape[:1])]
                bias_at += (
                    Location(f"{name}_bias", (count, rows), expert, first_row, row_step=step)
                    for name in names
                )
            yield TensorSpec(module, shape, axis, (inner,), tuple(stored_at), tuple(bias_at))

    def weights(self) -> Iterable[WeightSpec]:
        count = self.router.num_experts
        experts = [[*self._tensors(expert)] for expert in range(count)]
        gate_up = tuple(tensor for gate, up, _ in experts for tensor in (gate, up))
        down = tuple(down for _, _, down in experts)
        yield from self.router.weights()
        for name, tensors in (("experts_gate_up", gate_up), ("experts_down", down)):
            bias = self.options.expert_bias
            yield WeightSpec(name, "experts", tensors, bias, num_experts=count, quantizable=True)
        yield from weights_of(self.shared_expert, self.shared_gate)

    def needed_ops(self) -> Iterable[str]:
        yield from Layer.needed_ops(self)
        yield from ("load_experts", "apply_experts", "join_columns", *options_set_in(self.options))
        if self.shared_expert:
            yield "add_weighted"

    def bind(self, device: Device) -> Callable[..., Tensor]:
        """Its forward pass takes x and, if the router reads other activations, those too."""
        device.require_options(self.options)
        given = () if self.options == PLAIN_EXPERTS else (self.options,)
        ops, route, routed = device.ops, self.router.bind(device), device.routed
        gate_up, down = device.weight("experts_gate_up"), device.weight("experts_down")
        is_quantized = device.is_quantized("experts_down")
        apply = ops.apply_quantized_experts if is_quantized else ops.apply_experts
        shared = self.shared_expert and self.shared_expert.bind_unsummed(device)
        gate = self.shared_gate and self.shared_gate.bind(device)
        is_sharded = device.rank.size > 1

        def forward(x: Tensor, router_input: Tensor | None = None) -> Tensor:
            ids, weights = route(x if router_input is None else router_input)
            routed.append(ids)
            out = apply(x, ids, weights, gate_up, down, *given)
            if shared:
                out = ops.add_weighted(out, shared(x), gate(x)[1] if gate else None)
            return ops.all_reduce(out) if is_sharded else out

        return forward
