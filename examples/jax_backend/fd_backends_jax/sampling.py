"""Sampling. Each function is compiled once for a shape, and all settings are its inputs."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fd_backends.contract import ALL_BANNED, NOT_FINITE, LogitEdits, Scores


def edit_logits(logits: Array, edits: LogitEdits) -> Array:
    """Apply each kind of edit in a program of its own, so that their combinations need none."""
    if replaced := edits.replacements:
        logits = _replace(logits, replaced.rows, replaced.logits)
    if penalties := edits.penalties:
        seen, factors = penalties.history, (penalties.presence, penalties.frequency)
        places = seen.row_indices(), seen.ids
        logits = _penalize(logits, places, seen.values, penalties.repetition, *factors)
    if bias := edits.bias:
        logits = _add(logits, (bias.row_indices(), bias.ids), bias.values)
    if masks := edits.masks:
        logits = _mask(logits, masks.rows, masks.words)
    return logits


@jax.jit
def _replace(logits: Array, rows: Array, values: Array) -> Array:
    return logits.at[rows].set(values)


@jax.jit
def _penalize(logits: Array, places: tuple[Array, Array], counts: Array, *factors: Array) -> Array:
    repetition, presence, frequency = (factor[places[0]] for factor in factors)
    x = logits[places]
    x = jnp.where(x > 0, x / repetition, x * repetition)
    return logits.at[places].set(jnp.where(counts > 0, x - (frequency * counts + presence), x))


@jax.jit
def _add(logits: Array, places: tuple[Array, Array], values: Array) -> Array:
    return logits.at[places].add(values)


@jax.jit
def _mask(logits: Array, rows: Array, words: Array) -> Array:
    bits = (words[:, :, None] >> jnp.arange(32) & 1).reshape(len(rows), -1)
    return logits.at[rows].set(jnp.where(bits[:, : logits.shape[1]], logits[rows], -jnp.inf))


def _keep_top(x: Array, weights: Array, target: Array) -> Array:
    """Keep each row's fewest top tokens whose weights reach its target. Bisection beats a sort."""
    bits = x.view(jnp.int32)
    keys = jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # Integers in the order of the floats.

    def total(chosen: Array) -> Array:
        return jnp.where(chosen, weights, 0).sum(1, keepdims=True)

    def raise_edge(step: Array, edge: Array) -> Array:
        higher = edge + (1 << 31 - step)
        return jnp.where(total(keys >= higher) >= target, higher, edge)

    edge = jax.lax.fori_loop(0, 32, raise_edge, jnp.full(target.shape, -(2**31), jnp.int32))
    before = total(keys > edge) + (jnp.cumsum(keys == edge, 1) - 1) * weights  # Ties go by id.
    return jnp.where((keys > edge) | (keys == edge) & (before < target), x, -jnp.inf)


@jax.jit
def draw(logits: Array, vocab_limit: int, *settings: Array) -> tuple[Array, Array]:
    """Return each row's token, and the logits that it was drawn from."""
    temperature, min_p, top_k, top_p, uniform = (column[:, None] for column in settings)
    ids, sampled = jnp.arange(logits.shape[1]), temperature > 0
    x = jnp.where(ids < vocab_limit, logits / jnp.where(sampled, temperature, 1), -jnp.inf)
    top = jnp.where(jnp.isnan(x), jnp.inf, x).max(1, keepdims=True)
    best = jnp.where(x == top, ids, len(ids)).min(1, keepdims=True)

    def apply_filters(x: Array) -> Array:
        x = jnp.where(jnp.exp(x - top) >= min_p, x, -jnp.inf)
        x = jnp.where(top_k > 0, _keep_top(x, jnp.ones_like(x), top_k), x)
        weights = jnp.exp(x - top)
        mass = jnp.maximum(top_p * weights.sum(1, keepdims=True), 1)  # The top token weighs 1.
        return jnp.where(top_p < 1, _keep_top(x, weights, mass), x)

    filtered = sampled & ((min_p > 0) | (top_k > 0) | (top_p < 1))
    x = jax.lax.cond(filtered.any(), apply_filters, lambda x: x, x)
    x = jnp.where(sampled | (ids == best), x, -jnp.inf)
    mass = jnp.cumsum(weights := jnp.exp(x - top), 1)
    last = jnp.where(weights > 0, ids, 0).max(1, keepdims=True)
    drawn = jnp.where((weights > 0) & (mass > uniform * mass[:, -1:]), ids, last).min(1)
    failure = jnp.where(top[:, 0] == -jnp.inf, ALL_BANNED, NOT_FINITE)
    return jnp.where(jnp.isfinite(top[:, 0]), drawn, failure), x


@partial(jax.jit, static_argnames="width")
def logprobs(
    logits: Array, ids: Array, temperatures: Array, normalize: Array, width: int
) -> Scores[Array]:
    """Score one token in each row, and list the `width` top ones."""
    x, ids = logits / temperatures[:, None], ids[:, None]
    log_softmax = jax.nn.log_softmax(x)
    values = jnp.where(normalize[:, None], log_softmax, x)
    own = jnp.take_along_axis(x, ids, 1)
    top_ids = jax.lax.top_k(x, width)[1]
    return Scores(
        logprobs=jnp.take_along_axis(values, ids, 1)[:, 0],
        ranks=1 + jnp.where(jnp.arange(x.shape[1]) < ids, x >= own, x > own).sum(1),
        top_ids=top_ids,
        top_logprobs=jnp.take_along_axis(values, top_ids, 1),
        entropy=0 - jnp.where(x == -jnp.inf, 0, jnp.exp(log_softmax) * log_softmax).sum(1),
    )
