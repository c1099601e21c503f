"""The definitions of the ops with a recurrent state. Each advances it one row at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fd_backends.contract import DeltaRuleOptions, Floats, Ints, StateSlots


class StatePlan(NamedTuple):
    """The arguments of `plan_states`."""

    query_starts: Ints
    slots: StateSlots


def _scan(
    states: Floats, plan: StatePlan, advance: Callable[[Floats, int], tuple[Any, Any]]
) -> Floats:
    """Call `advance(state, row)` for each row in turn. It returns the new state and a result."""
    results = []
    for read, rows in zip(plan.slots.read, itertools.pairwise(plan.query_starts), strict=True):
        state = states[read].copy() if read >= 0 else np.zeros(states.shape[1:], np.float32)
        for row in range(*rows):
            state, result = advance(state, row)
            results.append(result.ravel())
            if (slot := plan.slots.write[row]) >= 0:
                states[slot] = state
    return np.stack(results)


def causal_conv(x: Floats, weight: Floats, states: Floats, plan: StatePlan) -> Floats:
    """Convolve each column with its earlier values, without the activation."""
    taps = weight.reshape(-1, x.shape[1])

    def advance(earlier: Floats, row: int) -> tuple[Any, Any]:
        window = np.concatenate([earlier, x[row, None]])
        return window[1:], (window * taps).sum(axis=0)

    return _scan(states, plan, advance)


def gated_delta_rule(
    qkv: Floats, gates: Floats, states: Floats, plan: StatePlan, options: DeltaRuleOptions
) -> Floats:
    """Decay each head's matrix, correct what it says of the row's key, and ask it the query."""
    heads, key_dim, value_dim = options.state_shape
    width = options.num_key_heads * key_dim

    def unit_heads(x: Floats) -> Any:
        x = x.reshape(len(x), -1, key_dim)
        x = x / np.sqrt((x * x).sum(axis=2, keepdims=True) + np.float32(options.eps))
        return np.repeat(x, heads // options.num_key_heads, axis=1)[..., None]

    queries = unit_heads(qkv[:, :width]) * np.float32(key_dim**-0.5)
    keys = unit_heads(qkv[:, width : 2 * width])
    values = qkv[:, 2 * width :].reshape(len(qkv), heads, 1, value_dim)
    b, a = np.split(gates, 2, axis=1)
    with np.errstate(over="ignore"):
        betas = (1 / (1 + np.exp(-b)))[..., None, None]
    time_steps = np.logaddexp(np.float32(0), a + options.dt_bias.values)
    decays = np.exp(-np.exp(options.a_log.values) * time_steps)[..., None, None]

    def advance(state: Floats, row: int) -> tuple[Any, Any]:
        state = state * decays[row]
        update = betas[row] * (values[row] - (state * keys[row]).sum(axis=1, keepdims=True))
        state = state + keys[row] * update
        return state, (state * queries[row]).sum(axis=1)

    return _scan(states, plan, advance)
