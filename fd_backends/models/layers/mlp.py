"""`GatedMLP`: the gated feed-forward layer, such as SwiGLU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import Activation, ModelError, Tensor
from fd_backends.models.layers.base import Device, Layer, weights_of
from fd_backends.models.layers.linear import Linear
from fd_backends.models.weights import Section, WeightSpec

_SILU: Final = Activation(function="silu")


def require_silu(config: Any) -> None:
    """Refuse a config whose MLPs have another activation."""
    if config.hidden_act not in ("silu", "swish"):
        raise ModelError(f"hidden_act={config.hidden_act!r} is not supported; only silu is")


@dataclass(frozen=True, kw_only=True, slots=True)
class GatedMLP(Layer):
    """`down(activation(gate(x)) * up(x))`. Each rank holds its share of the inner width."""

    hidden_size: int
    intermediate_size: int
    activation: Activation = _SILU
    mlp_bias: bool = False
    fused_gate_up: bool = False
    """Whether the checkpoint has one `gate_up_proj`, in place of `gate_proj` and `up_proj`."""
    module: str = "mlp"
    gate_up_module: str = "gate_up_proj"
    down_module: str = "down_proj"
    size_option: str = "intermediate_size"
    """The config option that sets `intermediate_size`, for error messages."""

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> GatedMLP:
        """The MLP of a transformers config. `options` are the fields that the config lacks.

        A family that gives an `activation` checks for itself that the config names it.
        """
        if "activation" not in options:
            require_silu(config)
        if "intermediate_size" not in options:  # A config may have only its experts' sizes.
            options["intermediate_size"] = config.intermediate_size
        return cls(**{"hidden_size": config.hidden_size} | options)

    def _projections(self) -> tuple[Linear, Linear]:
        inner, at = Section(self.intermediate_size, self.size_option), self.module
        modules = (
            {f"{at}.{self.gate_up_module}": [inner, inner]}
            if self.fused_gate_up
            else {f"{at}.gate_proj": [inner], f"{at}.up_proj": [inner]}
        )
        hidden, bias = self.hidden_size, self.mlp_bias
        return (
            Linear.column_parallel("gate_up", hidden, modules, bias=bias),
            Linear.row_parallel("down", f"{at}.{self.down_module}", inner, hidden, bias=bias),
        )

    def weights(self) -> Iterable[WeightSpec]:
        return weights_of(*self._projections())

    def needed_ops(self) -> Iterable[str]:
        return () if self.activation == _SILU else ("split_columns", "activate", "multiply")

    def bind_unsummed(self, device: Device) -> Callable[[Tensor], Tensor]:
        """Return this rank's part of the result, for a caller that sums over the ranks itself."""
        gate_up, down = (projection.bind_unsummed(device) for projection in self._projections())
        ops = device.ops
        if self.activation == _SILU:
            return lambda x: down(ops.gated_silu(gate_up(x)))
        width = self.intermediate_size // device.rank.size

        def forward(x: Tensor) -> Tensor:
            gate, up = ops.split_columns(gate_up(x), [width, width])
            return down(ops.multiply(ops.activate(gate, self.activation), up))

        return forward

    def bind(self, device: Device) -> Callable[[Tensor], Tensor]:
        return device.summed(self.bind_unsummed(device))
