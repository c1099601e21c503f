"""Launching the kernels of recurrent layers, and keeping their plans where a graph finds them."""

from __future__ import annotations

from typing import Final, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fd_backends.contract import DeltaRuleOptions, Ints, NormOptions, StateSlots, StateStager
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.kernels import recurrent as kernels
from fd_backends_gpu.packing import room

_CONV_ROWS: Final = 16
_STATE_VALUES: Final = 2048  # In one warp's registers. Sums within a warp need no barrier.
_NORM_VALUES: Final = 1024


class StatePlan(NamedTuple):
    """The arguments of `plan_states`, on the device."""

    query_starts: Tensor
    read: Tensor
    write: Tensor


def plan_states(
    device: TritonDevice, query_starts: Ints, slots: StateSlots, into: Tensor | None = None
) -> StatePlan:
    """Upload a step's plan in one copy."""
    return StatePlan(*device.upload([query_starts, slots.read, slots.write], into))


def make_state_stager(device: TritonDevice, max_rows: int) -> StateStager:
    """All batch sizes share one buffer, in which the size fixes the place of each array."""
    with torch.inference_mode(False):  # Steps outside that mode must be able to write it.
        buffer = torch.empty(3 * room(max_rows + 1), dtype=torch.int32, device=device.place)
    return lambda query_starts, slots: plan_states(device, query_starts, slots, buffer)


def _program_columns(columns: int, programs: int, low: int, high: int) -> int:
    """The columns of one program. A sequence's rows run in turn, so its columns fill the device."""
    return min(max(low, next_power_of_2(cdiv(columns, programs))), high)


def causal_conv(
    device: TritonDevice, x: Tensor, weight: Tensor, states: Tensor, plan: StatePlan
) -> Tensor:
    """Do what `Ops.causal_conv` does."""
    out, width = torch.empty_like(x), x.shape[1]
    taps, columns = len(weight) // width, _program_columns(width, device.processors, 64, 256)
    device.launch(
        kernels.causal_conv,
        (len(plan.read), cdiv(width, columns)),
        *(x, weight, states, *plan, out),
        WIDTH=width,
        TAPS=taps,
        PADDED_TAPS=next_power_of_2(taps),
        ROWS=max(_CONV_ROWS, next_power_of_2(taps)),
        COLUMNS=columns,
        num_warps=columns // 16,
    )
    return out


def gated_delta_rule(
    device: TritonDevice,
    qkv: Tensor,
    gates: Tensor,
    states: Tensor,
    plan: StatePlan,
    options: DeltaRuleOptions,
) -> Tensor:
    """Do what `Ops.gated_delta_rule` does."""
    heads, key_dim, value_dim = options.state_shape
    out, keys = qkv.new_empty((len(qkv), heads * value_dim)), next_power_of_2(key_dim)
    columns = _program_columns(heads * value_dim, 4 * device.processors, 8, 64)
    device.launch(
        kernels.gated_delta_rule,
        (len(plan.read), heads, cdiv(value_dim, columns)),
        *(qkv, gates, options.a_log.values, options.dt_bias.values, states, *plan, out),
        *(float(options.eps), key_dim**-0.5),
        KEY_HEADS=options.num_key_heads,
        HEADS=heads,
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEYS=keys,
        COLUMNS=columns,
        num_warps=cdiv(columns * keys, _STATE_VALUES),
    )
    return out


def gated_rms_norm(
    device: TritonDevice, x: Tensor, gate: Tensor, weight: Tensor, options: NormOptions
) -> Tensor:
    """Do what `Ops.gated_rms_norm` does."""
    (rows, width), size, out = x.shape, options.group_size, torch.empty_like(x)
    block = next_power_of_2(size)
    groups = max(1, _NORM_VALUES // block)
    device.launch(
        kernels.gated_rms_norm,
        (rows, cdiv(width // size, groups)),
        *(x, gate, weight, out, float(options.eps), float(options.offset)),
        WIDTH=width,
        SIZE=size,
        PERIOD=len(weight),
        GROUPS=groups,
        BLOCK=block,
    )
    return out
