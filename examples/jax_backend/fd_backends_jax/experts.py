"""Experts. The rows are sorted by expert, and a loop visits only the tiles that hold some."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from fd_backends.contract import RouterOptions
from fd_backends_jax.attention import einsum


def gated_silu(gate_up: Array) -> Array:
    """SwiGLU, in float32."""
    gate, up = jnp.split(gate_up.astype(jnp.float32), 2, axis=1)
    return (jax.nn.silu(gate) * up).astype(gate_up.dtype)


@partial(jax.jit, static_argnames="options")
def select(
    x: Array, router: Array, bias: Array | None, options: RouterOptions
) -> tuple[Array, Array]:
    """Return each row's experts, and their weights."""
    logits = einsum("ti,ei->te", x.astype(jnp.float32), router)
    scores = jax.nn.sigmoid(logits) if options.scoring == "sigmoid" else jax.nn.softmax(logits)
    ranked = scores if bias is None else scores + bias
    if options.top_groups < options.num_groups:
        groups = ranked.reshape(len(x), options.num_groups, -1)
        places = (-jnp.sort(groups)[..., -2:].sum(2)).argsort().argsort()[..., None]
        ranked = jnp.where(places < options.top_groups, groups, -jnp.inf).reshape(ranked.shape)
    ids = jax.lax.top_k(ranked, options.top_k)[1]
    weights = jnp.take_along_axis(scores, ids, 1)
    if options.renormalize:
        weights /= jnp.maximum(weights.sum(1, keepdims=True), options.least_sum)
    return ids, weights * options.scale


@jax.jit
def apply(x: Array, ids: Array, weights: Array, gate_up: Array, down: Array) -> Array:
    """Sum each row's experts by their weights."""
    order = ids.ravel().argsort()
    experts, height = ids.ravel()[order], min(2 * -(-ids.size // len(down)), len(x), 128)

    def run_tile(state: tuple[Array, Array]) -> tuple[Array, Array]:
        start, out = state
        places = start + jnp.arange(height)
        is_own = experts.at[places].get(mode="fill", fill_value=-1) == (expert := experts[start])
        rows = jnp.where(is_own, order[places] // ids.shape[1], len(x))
        inner = gated_silu(einsum("ti,oi->to", x[rows], gate_up[expert].view(x.dtype)))
        result = einsum("ti,oi->to", inner.astype(x.dtype), down[expert].view(x.dtype))
        result *= weights.ravel()[order[places], None]
        return start + is_own.sum(), out.at[rows].add(result, mode="drop")

    state = jnp.int32(0), jnp.zeros(x.shape, jnp.float32)
    return jax.lax.while_loop(lambda state: state[0] < ids.size, run_tile, state)[1].astype(x.dtype)
