"""Paged attention. Shapes are fixed, but its loops run only as far as a step's sequences reach."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fd_backends.contract import AttentionOptions, BatchLayout

KEYS_AT_ONCE = 64
NOWHERE = 2**31 - 1  # JAX drops a write past an array's end, but counts -1 from that end.

einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)
"""A product that accumulates in float32, and never takes a GPU's shortcut of TF32."""


class Plan(NamedTuple):
    """A step as rounds of tiles. A tile is some consecutive rows of one sequence."""

    slots: Any
    block_tables: Any
    sequences: Any
    """[rounds, tiles, 1]"""
    rows: Any
    """[rounds, tiles, height]"""
    positions: Any
    num_rounds: Any
    """How many rounds are in use."""


def make_plan(layout: BatchLayout) -> Plan:
    """Cut a step into tiles, on the host. The plan's shapes follow from the layout's shapes."""
    starts, num_rows = layout.query_starts, len(layout.positions)
    tiles, height = (min(num_rows, 8), 1) if num_rows < len(starts) else (1, min(num_rows, 64))
    sequence = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
    firsts = np.flatnonzero((np.arange(num_rows) - starts[sequence]) % height == 0)
    num_rounds = -(-len(firsts) // tiles)
    firsts = np.pad(firsts, (0, -len(firsts) % tiles), mode="edge")
    capacity = -(-min(num_rows, num_rows // height + len(starts)) // tiles)
    firsts = np.resize(firsts, (capacity, tiles, 1))
    # A short tile repeats its last row, and a short round its last tile.
    rows = np.minimum(firsts + np.arange(height), starts[sequence[firsts] + 1] - 1)
    slots = np.where(layout.slot_mapping < 0, NOWHERE, layout.slot_mapping)
    fields = slots, layout.block_tables, sequence[firsts], rows, layout.positions[rows], num_rounds
    return Plan(*(np.array(field, np.uint32) for field in fields))


@partial(jax.jit, static_argnames="options", donate_argnames="cache")
def attend(qkv: Array, cache: Array, plan: Plan, options: AttentionOptions) -> tuple[Array, Array]:
    """Return the result and the new cache, which is [blocks, block_size, 2 * kv_heads, dim]."""
    size, window = cache.shape[1], options.sliding_window or NOWHERE
    queries, fresh = jnp.split(qkv.reshape(len(qkv), -1, options.head_dim), [options.num_heads], 1)
    queries = queries.reshape(len(qkv), options.num_kv_heads, -1, options.head_dim)
    slots = cache.reshape(-1, *cache.shape[2:])
    slots = slots.at[plan.slots].set(fresh.view(cache.dtype), mode="drop")

    def run_round(number: Array, results: Array) -> Array:
        rows, positions = plan.rows[number], plan.positions[number]
        tile = queries[rows].astype(jnp.float32).swapaxes(1, 2)

        def add_keys(chunk: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            """Take one step of the online softmax."""
            out, largest, total = state
            past = chunk * KEYS_AT_ONCE + np.arange(KEYS_AT_ONCE, dtype=np.uint32)
            read = jnp.minimum(past, positions[:, -1:])  # Later slots may hold NaN.
            read = plan.block_tables[plan.sequences[number], read // size] * size + read % size
            stored = slots[read].view(qkv.dtype).astype(jnp.float32)
            keys, values = jnp.split(stored, 2, axis=2)
            scores = einsum("thrgd,tkhd->thrgk", tile, keys) * options.scale
            if options.soft_cap:
                scores = options.soft_cap * jnp.tanh(scores / options.soft_cap)
            distance = positions[:, None, :, None, None] - past  # Huge for a later position.
            scores = jnp.where(distance < window, scores, -jnp.inf)
            new_largest = jnp.maximum(largest, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - new_largest), jnp.exp(largest - new_largest)
            out = out * decay + einsum("thrgk,tkhd->thrgd", weights, values)
            return out, new_largest, total * decay + weights.sum(-1, keepdims=True)

        first: Any = np.uint32(0)
        if options.sliding_window:
            first = (jnp.maximum(positions.min(), window) - window) // KEYS_AT_ONCE
        zeros = jnp.zeros_like(tile)
        state = zeros, zeros[..., :1] - 1e38, zeros[..., :1]
        end = positions.max() // KEYS_AT_ONCE + 1
        out, _, total = jax.lax.fori_loop(first, end, add_keys, state)
        return results.at[rows].set((out / total).swapaxes(1, 2))

    out = jax.lax.fori_loop(np.uint32(0), plan.num_rounds, run_round, jnp.zeros(queries.shape))
    return out.reshape(len(qkv), -1).astype(qkv.dtype), slots.reshape(cache.shape)
