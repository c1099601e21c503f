"""`NumpyOps`: the definition of every op. It is written to be read, not to be fast."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    GGUF_TYPES,
    PLAIN_EXPERTS,
    Activation,
    AttentionOptions,
    BatchLayout,
    CacheShape,
    DeltaRuleOptions,
    Download,
    DrawSettings,
    ExpertOptions,
    Floats,
    FreeMemory,
    Ints,
    LogitEdits,
    LogprobQuery,
    NormOptions,
    Ops,
    QuantizedFormat,
    QuantizedRows,
    QuantizedSource,
    RopeOptions,
    RouterOptions,
    Scores,
    StateSlots,
    Tensor,
    WeightSource,
    honours,
)
from fd_backends.contract.rounding import round_weights
from fd_backends.ops.cache_layout import stored_slot_shape
from fd_backends.ops.float_weights import FloatWeight
from fd_backends.ops.host_memory import free_host_memory
from fd_backends.ops.numpy import experts, quantized, recurrent, sampling
from fd_backends.ops.numpy.attention import attend_densely, split_qkv
from fd_backends.ops.numpy.cache_types import narrowed
from fd_backends.ops.packed_weights import PackedWeight, pack

_FUNCTIONS: Final[dict[str, Callable[[Floats], Any]]] = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
}

_OPT_IN_FORMATS = ("mxfp4", *GGUF_TYPES, "int8_with_zeros")


def _load(source: WeightSource) -> FloatWeight:
    return FloatWeight(source.read().astype(np.float32, copy=False), source.bias)


def _rms_norm(x: Floats, weight: FloatWeight, eps: float) -> Tensor:
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(eps)) * weight.values


class NumpyOps(Ops):
    """Implements every op in plain NumPy, and so defines the result that a device must match.

    Tensors are NumPy arrays, and all arithmetic is float32.
    """

    weight_value_bytes: int | None = 4

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [array.copy() for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Download:
        copies = [tensor.copy() for tensor in tensors]
        return lambda: copies

    def wait_for_device(self, results: Sequence[Tensor]) -> None:
        """NumPy has finished each op when it returns."""

    def load_weight(self, source: WeightSource) -> FloatWeight:
        return _load(source)

    @honours("latent_dim", "kv_cache_dtype")
    def cache_block_bytes(self, shape: CacheShape) -> int:
        item_bytes = np.dtype(shape.kv_cache_dtype or "float32").itemsize
        return item_bytes * shape.block_size * math.prod(stored_slot_shape(shape))

    @honours("latent_dim", "kv_cache_dtype")
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> Floats:
        size = num_blocks, shape.block_size, *stored_slot_shape(shape)
        return np.empty(size, shape.kv_cache_dtype or "float32")

    def view_cache(self, cache: Floats, shape: CacheShape, num_blocks: int) -> Floats:
        return cache.reshape(num_blocks, shape.block_size, *stored_slot_shape(shape))

    def free_memory(self) -> FreeMemory:
        return free_host_memory()

    def take_rows(self, x: Floats, rows: Ints) -> Tensor:
        return x[rows]

    def carry_tokens(self, ids: Ints, rows: Ints, drawn: Ints, sources: Ints) -> Tensor:
        out = ids.copy()
        out[rows] = np.maximum(drawn[sources], 0)
        return out

    def embed(self, ids: Ints, weight: FloatWeight) -> Tensor:
        return weight.values[ids]

    def linear(self, x: Floats, weight: FloatWeight) -> Tensor:
        out = x @ weight.values.T
        return out if weight.bias is None else out + weight.bias

    def add_rms_norm(
        self, x: Floats, residual: Floats | None, weight: FloatWeight, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, weight, eps), total

    def gated_silu(self, gate_up: Floats) -> Tensor:
        gate, up = np.split(gate_up, 2, axis=1)
        with np.errstate(over="ignore"):
            return gate / (1 + np.exp(-gate)) * up

    def rope_angles(self, positions: Ints, frequencies: Floats, scale: float) -> Tensor:
        angles = positions.astype(np.float32)[:, None] * frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * np.float32(scale)

    def rope(self, qkv: Floats, angles: Floats, options: RopeOptions) -> Tensor:
        heads = qkv.reshape(len(qkv), -1, options.head_dim).copy()
        rotated = heads[:, : options.num_heads + options.num_kv_heads]
        if (norm := options.norm) is not None:
            queries, keys = np.split(rotated, [options.num_heads], axis=1)
            queries[:] = _rms_norm(queries, norm.query, norm.eps)
            keys[:] = _rms_norm(keys, norm.key, norm.eps)
        cos, sin = np.split(angles[:, None], 2, axis=2)
        count = cos.shape[2]
        if options.interleaved:
            a, b = rotated[..., 0 : 2 * count : 2], rotated[..., 1 : 2 * count : 2]
        else:
            a, b = rotated[..., :count], rotated[..., count : 2 * count]
        a[:], b[:] = a * cos - b * sin, b * cos + a * sin
        return heads.reshape(qkv.shape)

    @honours("soft_cap", "sinks", "latent_dim", "kv_cache_dtype")
    def attention(
        self, qkv: Floats, cache: Floats, plan: BatchLayout, options: AttentionOptions
    ) -> Tensor:
        queries, keys_values = split_qkv(qkv, options)
        written = plan.slot_mapping >= 0
        slots = cache.reshape(-1, *cache.shape[2:])
        slots[plan.slot_mapping[written]] = narrowed(keys_values[written], options)

        return attend_densely(queries, cache, plan, options).reshape(len(qkv), -1)

    def scale_activations(self, x: Floats, factor: float) -> Tensor:
        return x * np.float32(factor)

    def load_router(self, source: WeightSource) -> FloatWeight:
        return _load(source)

    def load_experts(self, source: WeightSource) -> FloatWeight:
        return _load(source)

    def move_expert_weight(self, weight: FloatWeight, *, to_host: bool) -> FloatWeight:
        return weight

    @honours("bias_on_logits", "groups_by_best", "expert_scales")
    def select_experts(
        self, x: Floats, router: FloatWeight, options: RouterOptions
    ) -> tuple[Tensor, Tensor]:
        return experts.select(x @ router.values.T, router.bias, options)

    @honours("gate_activation", "clamped_swiglu", "expert_bias")
    def apply_experts(
        self,
        x: Floats,
        ids: Ints,
        weights: Floats,
        gate_up: FloatWeight,
        down: FloatWeight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        def product(rows: Floats, weight: FloatWeight, number: int) -> Tensor:
            out = rows @ weight.values[number].T
            if options.expert_bias and weight.bias is not None:
                out += weight.bias[number]
            return out

        def expert(number: int, rows: Floats) -> Any:
            return product(self._gated(product(rows, gate_up, number), options), down, number)

        return experts.mix(x, ids, weights, expert)

    def _gated(self, gate_up: Floats, options: ExpertOptions) -> Tensor:
        """The activation between an expert's two products."""
        gate, up = np.split(gate_up, 2, axis=1)
        if options.clamped_swiglu:
            return experts.clamped_swiglu(gate, up, options.clamped_swiglu)
        if options.gate_activation == "silu":
            return self.gated_silu(gate_up)
        return _FUNCTIONS[options.gate_activation](gate) * up

    def add_weighted(self, x: Floats, y: Floats, weights: Floats | None) -> Tensor:
        return x + (y if weights is None else weights * y)

    def join_columns(self, parts: Sequence[Ints]) -> Tensor:
        return np.concatenate(parts, axis=1)

    def load_parameter(self, source: WeightSource) -> FloatWeight:
        return _load(source)

    def move_parameter(self, weight: FloatWeight, *, to_host: bool) -> FloatWeight:
        return weight

    def split_columns(self, x: Floats, widths: Sequence[int]) -> list[Tensor]:
        return [part.copy() for part in np.split(x, np.cumsum(widths)[:-1], axis=1)]

    def concat_columns(self, parts: Sequence[Floats]) -> Tensor:
        return np.concatenate(parts, axis=1)

    def activate(self, x: Floats, activation: Activation) -> Tensor:
        with np.errstate(over="ignore"):
            out = _FUNCTIONS[activation.function](x * np.float32(activation.input_scale))
        return out * np.float32(activation.output_scale)

    def multiply(self, x: Floats, y: Floats) -> Tensor:
        return x * y

    def grouped_rms_norm(
        self, x: Floats, weight: FloatWeight | None, options: NormOptions
    ) -> Tensor:
        groups = x.reshape(len(x), -1, options.group_size)
        mean_squares = np.mean(groups * groups, axis=2, keepdims=True)
        out = groups / np.sqrt(mean_squares + np.float32(options.eps))
        if weight is not None:
            out *= np.float32(options.offset) + weight.values.reshape(-1, options.group_size)
        return out.reshape(x.shape)

    def linear_per_head(self, x: Floats, weight: FloatWeight) -> Tensor:
        heads = zip(np.split(x, len(weight.values), axis=1), weight.values, strict=True)
        return np.concatenate([head @ matrix.T for head, matrix in heads], axis=1)

    def allocate_states(self, shape: tuple[int, ...], num_slots: int) -> Floats:
        return np.empty((num_slots, *shape), np.float32)

    def plan_states(self, query_starts: Ints, slots: StateSlots) -> Any:
        return recurrent.StatePlan(query_starts, slots)

    def causal_conv(self, x: Floats, weight: FloatWeight, states: Floats, plan: Any) -> Tensor:
        with np.errstate(over="ignore"):
            return _FUNCTIONS["silu"](recurrent.causal_conv(x, weight.values, states, plan))

    def gated_delta_rule(
        self, qkv: Floats, gates: Floats, states: Floats, plan: Any, options: DeltaRuleOptions
    ) -> Tensor:
        return recurrent.gated_delta_rule(qkv, gates, states, plan, options)

    def gated_rms_norm(
        self, x: Floats, gate: Floats, weight: FloatWeight, options: NormOptions
    ) -> Tensor:
        with np.errstate(over="ignore"):
            return self.grouped_rms_norm(x, weight, options) * _FUNCTIONS["silu"](gate)

    def round_weights(self, values: NDArray[Any], format: QuantizedFormat) -> QuantizedRows:
        return round_weights(values, format)  # The definition, which the native kernel must match.

    @honours(*_OPT_IN_FORMATS)
    def load_quantized(self, source: QuantizedSource) -> PackedWeight:
        return pack(source, np.asarray)

    def move_quantized_weight(self, weight: PackedWeight, *, to_host: bool) -> PackedWeight:
        return weight

    @honours(*_OPT_IN_FORMATS)
    def quantized_embed(self, ids: Ints, weight: PackedWeight) -> Tensor:
        return quantized.embed(ids, weight)

    @honours(*_OPT_IN_FORMATS)
    def quantized_linear(self, x: Floats, weight: PackedWeight) -> Tensor:
        return quantized.linear(x, weight)

    @honours(*_OPT_IN_FORMATS)
    def quantized_logits(self, x: Floats, weight: PackedWeight) -> Tensor:
        return self.quantized_linear(x, weight)

    @honours("gate_activation", "clamped_swiglu", "expert_bias", *_OPT_IN_FORMATS)
    def apply_quantized_experts(
        self,
        x: Floats,
        ids: Ints,
        weights: Floats,
        gate_up: PackedWeight,
        down: PackedWeight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        def expert(number: int, rows: Floats) -> Any:
            inner = self.quantized_linear(rows, quantized.one_expert(gate_up, number))
            return self.quantized_linear(
                self._gated(inner, options), quantized.one_expert(down, number)
            )

        return experts.mix(x, ids, weights, expert)

    def edit_logits(self, logits: Floats, edits: LogitEdits) -> Tensor:
        return sampling.edit_logits(logits, edits)

    def draw(
        self, logits: Floats, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        return sampling.draw(logits, settings, keep_processed)

    def logprobs(self, logits: Floats, ids: Ints, query: LogprobQuery) -> Scores[Tensor]:
        return sampling.logprobs(logits, ids, query)
