"""`JaxOps`. An op is jitted by itself too, so it is traced once for all of a model's layers."""

import dataclasses
import os
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fd_backends import contract
from fd_backends.ops import free_host_memory
from fd_backends_jax import attention, experts, sampling
from fd_backends_jax.attention import einsum

# With these, XLA compiles for a CPU in a third of the time, and the programs are as fast.
QUICK = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}


class Weight(NamedTuple):
    """A matrix [out, in] or a vector, and its float32 bias."""

    values: Array
    bias: Array | None


def _normed(x: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + eps)


@partial(jax.jit, static_argnames="options")
def _rope(qkv: Array, angles: Array, norms: Any, options: contract.RopeOptions) -> Array:
    heads = qkv.reshape(len(qkv), -1, options.head_dim).astype(jnp.float32)
    x, values = jnp.split(heads, [options.num_heads + options.num_kv_heads], 1)
    if norms:
        query, key, eps = norms
        is_query = jnp.arange(x.shape[1])[:, None] < options.num_heads
        x = _normed(x, eps) * jnp.where(is_query, query.values, key.values)
    cos, sin = jnp.split(angles[:, None], 2, axis=2)
    x, rest = jnp.split(x, [angles.shape[1]], 2)
    a, b = (x[..., ::2], x[..., 1::2]) if options.interleaved else jnp.split(x, 2, axis=2)
    x = jnp.stack([a * cos - b * sin, b * cos + a * sin], 3 if options.interleaved else 2)
    x = jnp.concatenate([x.reshape(*rest.shape[:2], -1), rest], 2)
    return jnp.concatenate([x, values], 1).reshape(qkv.shape).astype(qkv.dtype)


class JaxOps(contract.Ops):
    """The ops of dense models and of those with experts, on one JAX device."""

    def __init__(self, device: Any, dtype: str) -> None:
        self.device, self.dtype = device, jnp.dtype(dtype)
        self.weight_value_bytes = self.dtype.itemsize
        # To index an array of bfloat16, XLA's CPU backend converts all of it. Integers it leaves.
        self._bits = jnp.dtype("uint16" if dtype == "bfloat16" else dtype)

    def compile(self, function: contract.PureFunction) -> Any:
        is_tuned = self.device.platform != "cpu" or "XLA_FLAGS" in os.environ
        return jax.jit(function, donate_argnums=1, compiler_options=None if is_tuned else QUICK)

    def upload(self, arrays: Sequence[Any]) -> list[Array]:
        return list(jax.device_put([array.copy() for array in arrays], self.device))

    def download(self, tensors: Sequence[Array]) -> contract.Download:
        jax.copy_to_host_async(tensors)
        return lambda: [
            np.array(x, np.int32 if x.dtype == np.int32 else np.float32) for x in tensors
        ]

    def wait_for_device(self, results: Sequence[Array]) -> None:
        jax.block_until_ready(results)

    def free_memory(self) -> contract.FreeMemory:
        if not (stats := self.device.memory_stats()):
            return free_host_memory()
        free = stats["bytes_limit"] - stats["bytes_in_use"]
        return contract.FreeMemory(num_bytes=free, shared_with_host=False)

    def load_weight(self, source: contract.WeightSource) -> Weight:
        is_matrix = len(source.shape) > 1 and source.role != "router"
        values = source.read().astype(self.dtype if is_matrix else np.float32, copy=False)
        values = values.view(self._bits) if source.role == "experts" else values
        return Weight(*jax.device_put((values, source.bias), self.device))

    load_router = load_experts = load_parameter = load_weight

    def move_weight(self, weight: Weight, *, to_host: bool) -> Any:
        return jax.device_get(weight) if to_host else jax.device_put(weight, self.device)

    def cache_block_bytes(self, shape: contract.CacheShape) -> int:
        return shape.block_size * shape.slot_values * self.dtype.itemsize

    def allocate_cache(self, shape: contract.CacheShape, num_blocks: int) -> list[Array]:
        """An array cannot be written, so `attention` puts its successor into this list."""
        size = num_blocks, shape.block_size, 2 * shape.num_kv_heads, shape.head_dim
        return [jax.device_put(np.zeros(size, self._bits), self.device, may_alias=False)]

    def plan_attention(self, layout: contract.BatchLayout, shape: contract.CacheShape) -> Any:
        return jax.device_put(attention.make_plan(layout), self.device)

    @contract.honours("soft_cap")
    def attention(self, qkv: Array, cache: list[Array], plan: Any, options: Any) -> Any:
        out, cache[0] = attention.attend(qkv, cache[0], plan, options)
        return out

    def rope(self, qkv: Array, angles: Array, options: contract.RopeOptions) -> Any:
        norms = options.norm and (options.norm.query, options.norm.key, options.norm.eps)
        return _rope(qkv, angles, norms, dataclasses.replace(options, norm=None))

    @staticmethod
    @jax.jit
    def take_rows(x: Array, rows: Array) -> Array:
        return x[rows]

    @staticmethod
    @jax.jit
    def carry_tokens(ids: Array, rows: Array, drawn: Array, sources: Array) -> Array:
        return ids.at[rows].set(jnp.maximum(drawn[sources], 0))

    @staticmethod
    @jax.jit
    def embed(ids: Array, weight: Weight) -> Array:
        return weight.values[ids]

    @staticmethod
    @jax.jit
    def logits(x: Array, weight: Weight) -> Array:
        if x.dtype == jnp.float32:  # In each call, XLA's CPU kernel repacks the second factor.
            out = jax.lax.optimization_barrier(einsum("oi,ti->ot", weight.values, x)).T
        else:
            out = einsum("ti,oi->to", x, weight.values)
        return out if weight.bias is None else out + weight.bias

    @staticmethod
    @jax.jit
    def linear(x: Array, weight: Weight) -> Any:
        return JaxOps.logits(x, weight).astype(x.dtype)

    @staticmethod
    @jax.jit
    def add_rms_norm(x: Array, residual: Array | None, weight: Weight, eps: float) -> Any:
        total = x if residual is None else x + residual
        return (_normed(total, eps) * weight.values).astype(x.dtype), total

    gated_silu = staticmethod(jax.jit(experts.gated_silu))

    @staticmethod
    @jax.jit
    def rope_angles(positions: Array, frequencies: Array, scale: float) -> Array:
        angles = positions[:, None] * frequencies
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], 1) * scale

    @staticmethod
    @jax.jit
    def scale_activations(x: Array, factor: float) -> Array:
        return (x.astype(jnp.float32) * factor).astype(x.dtype)

    def select_experts(self, x: Array, router: Weight, options: contract.RouterOptions) -> Any:
        return experts.select(x, *router, options)

    def apply_experts(self, x: Array, ids: Array, weights: Array, *projections: Any) -> Any:
        return experts.apply(x, ids, weights, *(one.values for one in projections))

    @staticmethod
    @jax.jit
    def add_weighted(x: Array, y: Array, weights: Array | None) -> Array:
        return (x + (y if weights is None else weights * y)).astype(x.dtype)

    def concat_columns(self, parts: Sequence[Array]) -> Array:
        return jnp.concatenate(parts, 1)

    join_columns = concat_columns

    def split_columns(self, x: Array, widths: Sequence[int]) -> list[Array]:
        return jnp.split(x, np.cumsum(widths)[:-1], 1)

    def multiply(self, x: Array, y: Array) -> Array:
        return x * y

    @staticmethod
    @partial(jax.jit, static_argnames="activation")
    def activate(x: Array, activation: contract.Activation) -> Any:
        function = getattr(jax.nn, activation.function.removesuffix("_tanh"))
        out = function(x.astype(jnp.float32) * activation.input_scale)
        return (out * activation.output_scale).astype(x.dtype)

    @staticmethod
    @partial(jax.jit, static_argnames="options")
    def grouped_rms_norm(x: Array, weight: Weight | None, options: contract.NormOptions) -> Array:
        out = _normed(x.reshape(len(x), -1, options.group_size), options.eps)
        if weight is not None:
            out *= options.offset + weight.values.reshape(-1, options.group_size)
        return out.reshape(x.shape).astype(x.dtype)

    def edit_logits(self, logits: Array, edits: contract.LogitEdits) -> Array:
        return sampling.edit_logits(logits, edits)

    def draw(self, logits: Array, settings: contract.DrawSettings, keep_processed: bool) -> Any:
        filters = settings.temperatures, settings.min_p, settings.top_k, settings.top_p
        ids, processed = sampling.draw(logits, settings.vocab_limit, *filters, settings.uniforms)
        return ids, processed if keep_processed else None

    def logprobs(self, logits: Array, ids: Array, query: contract.LogprobQuery) -> Any:
        return sampling.logprobs(logits, ids, query.temperatures, query.normalize, query.width)
