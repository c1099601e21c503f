"""`GatedDeltaNet`: linear attention, which keeps a recurrent state and no keys or values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from numpy.typing import NDArray

from fd_backends.contract import DeltaRuleOptions, ModelError, NormOptions, States, Tensor
from fd_backends.models.layers.base import Device, Layer, StateSpec, Step, weights_of
from fd_backends.models.layers.linear import Linear
from fd_backends.models.layers.mlp import require_silu
from fd_backends.models.weights import Location, Section, TensorSpec, WeightSpec

_OPTIONS: Final = {
    "num_key_heads": "linear_num_key_heads",
    "num_value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_taps": "linear_conv_kernel_dim",
}


def _tap(number: int, weight: NDArray[Any]) -> NDArray[Any]:
    return weight[:, 0, number]


@dataclass(frozen=True, kw_only=True, slots=True)
class GatedDeltaNet(Layer):
    """A short convolution, the gated delta rule and a gated norm, between two projections.

    Each rank holds its share of the key heads, with the value heads that they serve.
    """

    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_taps: int
    rms_norm_eps: float
    grouped_by_key_head: bool = False
    """Whether the checkpoint has `in_proj_qkvz` and `in_proj_ba`, which keep each key head's rows
    together, in place of `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`."""
    module: str = "linear_attn"

    def __post_init__(self) -> None:
        for field, option in _OPTIONS.items():
            if (size := getattr(self, field)) < (least := 2 if field == "conv_taps" else 1):
                raise ModelError(f"config.json sets {option}={size}, which must be {least} or more")
        if self.num_value_heads % self.num_key_heads:
            raise ModelError(
                f"linear_num_value_heads={self.num_value_heads} is no multiple of "
                f"linear_num_key_heads={self.num_key_heads}"
            )

    @classmethod
    def from_config(cls, config: Any, **options: Any) -> GatedDeltaNet:
        """The layer of a transformers config. `options` are the fields that differ by family."""
        require_silu(config)
        sizes = {field: getattr(config, option) for field, option in _OPTIONS.items()}
        return cls(
            hidden_size=config.hidden_size, rms_norm_eps=config.rms_norm_eps, **sizes | options
        )

    def _sections(self) -> tuple[Section, Section, Section]:
        """The rows of the queries or keys, of the values, and of one number for each value head."""
        served = self.num_value_heads // self.num_key_heads
        heads = functools.partial(Section, self.num_key_heads, "linear_num_key_heads")
        return heads(self.key_dim), heads(served * self.value_dim), heads(served)

    def _projections(self) -> tuple[Linear, Linear, Linear]:
        (keys, values, numbers), at, hidden = self._sections(), self.module, self.hidden_size
        if self.grouped_by_key_head:
            qkvz = {f"{at}.in_proj_qkvz": [keys, keys, values, values]}
            ba = {f"{at}.in_proj_ba": [numbers, numbers]}
        else:
            qkvz = {f"{at}.in_proj_qkv": [keys, keys, values], f"{at}.in_proj_z": [values]}
            ba = {f"{at}.in_proj_b": [numbers], f"{at}.in_proj_a": [numbers]}
        mixed = [*qkvz, *ba] if self.grouped_by_key_head else []
        gates = Linear.column_parallel("gates", hidden, ba, interleaved=mixed)
        return (
            Linear.column_parallel("qkvz", hidden, qkvz, interleaved=mixed),
            # It is tiny, and an error in a decay compounds over a whole sequence.
            Linear(dataclasses.replace(gates.weight, quantizable=False)),
            Linear.row_parallel("output", f"{at}.out_proj", values, hidden),
        )

    def weights(self) -> Iterable[WeightSpec]:
        (keys, values, numbers), at = self._sections(), self.module
        yield from weights_of(*self._projections())

        channels, taps = 2 * keys.size + values.size, []
        for tap in range(self.conv_taps):
            stored = Location(
                f"{at}.conv1d.weight",
                (channels, 1, self.conv_taps),
                transform=functools.partial(_tap, tap),
            )
            sections = keys, keys, values
            taps.append(TensorSpec(f"{at}.conv1d.{tap}", (channels,), 0, sections, (stored,)))
        yield WeightSpec("conv", "parameter", tuple(taps))

        for name in ("A_log", "dt_bias"):
            stored = Location(f"{at}.{name}", (numbers.size,))
            tensor = TensorSpec(stored.name, stored.shape, 0, (numbers,), (stored,))
            yield WeightSpec(name.lower(), "parameter", (tensor,))
        yield WeightSpec("gated_norm", "parameter", (TensorSpec(f"{at}.norm", (self.value_dim,)),))

    def needed_ops(self) -> Iterable[str]:
        yield from ("allocate_states", "plan_states", "causal_conv", "gated_delta_rule")
        yield from ("gated_rms_norm", "load_parameter", "split_columns")

    def state_spec(self, ranks: int) -> StateSpec:
        keys, values, heads = (one.size // ranks for one in self._sections())
        convolution = self.conv_taps - 1, 2 * keys + values
        return StateSpec(shapes=(convolution, (heads, self.key_dim, self.value_dim)))

    def bind(self, device: Device) -> Callable[[Tensor, tuple[States, States], Step], Tensor]:
        ops, ranks = device.ops, device.rank.size
        project, gates, output = (one.bind(device) for one in self._projections())
        keys, values, heads = (one.size // ranks for one in self._sections())
        taps, gains = device.weight("conv"), device.weight("gated_norm")
        norm = NormOptions(group_size=self.value_dim, eps=self.rms_norm_eps)
        rule = DeltaRuleOptions(
            num_key_heads=self.num_key_heads // ranks,
            num_value_heads=heads,
            key_dim=self.key_dim,
            value_dim=self.value_dim,
            a_log=device.weight("a_log"),
            dt_bias=device.weight("dt_bias"),
        )

        def forward(x: Tensor, states: tuple[States, States], step: Step) -> Tensor:
            qkv, z = ops.split_columns(project(x), [2 * keys + values, values])
            qkv = ops.causal_conv(qkv, taps, states[0], step.plan)
            mixed = ops.gated_delta_rule(qkv, gates(x), states[1], step.plan, rule)
            return output(ops.gated_rms_norm(mixed, z, gains, norm))

        return forward
