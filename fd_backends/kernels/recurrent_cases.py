"""Small runs of the ops of recurrent layers. The table of ops names them as their cases."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, Final

import numpy as np

from fd_backends.contract import DeltaRuleOptions, NormOptions, Ops, StateSlots, Tensor
from fd_backends.kernels.case_inputs import CaseInputs, ints
from fd_backends.kernels.op_costs import FinishedCall, Work

_SLOTS: Final = 7
_MAX_LENGTH: Final = 133  # Past two chunks of 64, for a kernel that works in chunks.


def _steps(ops: Ops, make: CaseInputs) -> Iterator[tuple[int, Any]]:
    """Yield the rows and the plan of steps that use slots in every way. Later ones read them back.

    Each sequence is its length, the slot that it reads, and the slot that each of some rows writes.
    """
    rows = min(make.rows, _MAX_LENGTH) + 2
    sequences: list[tuple[int, int, dict[int, int]]]
    steps: tuple[list[tuple[int, int, dict[int, int]]], ...] = (
        # A prompt with a snapshot in its middle, and one that is shorter than a convolution.
        [(rows, -1, {rows // 2: 3, rows - 1: 0}), (1, -1, {0: 5})],
        # Drafts with a state each, a row that writes nothing, and two readers of the snapshot.
        [(3, 0, {0: 0, 1: 6, 2: 1}), (1, 5, {}), (2, 3, {1: 2}), (1, 3, {0: 4})],
        # Decoding in place, with a padding row, and a new sequence in a slot that held a state.
        [(1, 1, {0: 1}), (1, -1, {}), (1, 5, {0: 5}), (1, 6, {}), (1, -1, {0: 3})],
        [(1, slot, {}) for slot in range(_SLOTS)],
    )
    for sequences in steps:
        lengths, read, writes = zip(*sequences, strict=True)
        write = [
            own.get(row, -1) for n, own in zip(lengths, writes, strict=True) for row in range(n)
        ]
        slots = StateSlots(read=ints(read), write=ints(write))
        yield len(write), ops.plan_states(ints(np.cumsum([0, *lengths])), slots)


def causal_conv(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Four taps, and two."""
    for taps in (4, 2):
        weight = make.weight("parameter", taps * make.width)
        states = ops.allocate_states((taps - 1, make.width), _SLOTS)
        for step, (rows, plan) in enumerate(_steps(ops, make)):
            yield ops.causal_conv(make.activations(9 * step, rows=rows), weight, states, plan)


def gated_delta_rule(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Two key heads with two value heads each. They are 128 wide if the width is that or more."""
    is_narrow = make.width < 128
    key_dim = next(iter(make.limits.head_dims)) if make.limits.head_dims else min(make.width, 128)
    value_dim = key_dim + 3 if is_narrow and not make.limits.head_dims else key_dim
    options = DeltaRuleOptions(
        num_key_heads=2,
        num_value_heads=4,
        key_dim=key_dim,
        value_dim=value_dim,
        # From a head that forgets next to nothing to one that forgets all.
        a_log=make.parameter([-6, -2, 0, 4]),
        dt_bias=make.parameter([0.5, -1, -2, 25]),
    )
    states = ops.allocate_states(options.state_shape, _SLOTS)
    for step, (rows, plan) in enumerate(_steps(ops, make)):
        qkv = make.activations(9 * step, rows=rows, width=4 * (key_dim + value_dim))
        gates = make.activations(step, rows=rows, width=8)
        yield ops.gated_delta_rule(qkv, gates, states, plan, options)


def gated_rms_norm(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Three groups with a shared weight, and with their own and an offset."""
    size = make.width
    x, gate = make.activations(width=3 * size), make.activations(5, width=3 * size)
    for values, offset in ((size, 0.0), (3 * size, 1.0)):
        options = NormOptions(group_size=size, eps=0.1, offset=offset)
        yield ops.gated_rms_norm(x, gate, make.weight("parameter", values), options)


def delta_rule_cost(call: FinishedCall) -> tuple[Work, str]:
    """Count one read and one write of each sequence's state, and 7 operations a value and row."""
    heads, key_dim, value_dim = shape = call.args[-1].state_shape
    values = sum(call.host(tensor).size for tensor in (*call.inputs, *call.results))
    moved = call.value_bytes * values + 8 * len(call.layout.seq_lens) * math.prod(shape)
    continued = int((call.layout.positions[call.layout.query_starts[:-1]] > 0).sum())
    flops = 7 * len(call.layout.positions) * math.prod(shape)
    work = Work(moved, flops, cold_bytes=4 * continued * math.prod(shape))
    return work, f"{heads} heads of {key_dim} x {value_dim}"
