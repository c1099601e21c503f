"""`CpuOps`: the contract's types, unpacked for the native device.

Each call only queues work. The caller's thread joins the workers when it waits for a download.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import _fd_backends_cpu as native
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
    LayerCache,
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
    States,
    StateSlots,
    Tensor,
    Weight,
    WeightSource,
    honours,
    round_on_native_device,
)
from fd_backends.ops import free_host_memory

_OPT_IN_FORMATS = ("mxfp4", *GGUF_TYPES, "int8_with_zeros")


class _Router(NamedTuple):
    """A router's matrix, and its correction bias if it has one."""

    weight: Weight
    bias: Tensor | None


def _native_shape(shape: CacheShape) -> Any:
    sizes = shape.block_size, shape.num_kv_heads, shape.head_dim
    return native.CacheShape(
        *sizes, shape.latent_dim or 0, native.Format[shape.kv_cache_dtype or "float32"]
    )


def _gating(options: ExpertOptions) -> Any:
    function, clamp = native.Function[options.gate_activation], options.clamped_swiglu
    if clamp is None:
        return native.Gating(function, False, 0, 0)
    return native.Gating(function, True, clamp.limit, clamp.alpha)


def _bias_of(source: WeightSource | QuantizedSource, matrix: int) -> Floats | None:
    """The bias of a source's one matrix, or of one of its experts."""
    return None if source.bias is None else source.bias.reshape(-1, source.shape[-2])[matrix]


class CpuOps(Ops):
    """Implements the ops with the native SIMD kernels of the `cpu` backend.

    Weights keep their stored precision, and all arithmetic is float32, apart from the integer
    products of rounded activations. The native ops take quantized weights as they take others.
    """

    prefers_int8_activations = True

    def __init__(self, variant: str, num_threads: int) -> None:
        self._device = native.Device(variant, num_threads)

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [self._device.upload(np.ascontiguousarray(array)) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Download:
        arrays = [self._device.download(tensor) for tensor in tensors]
        mark = self._device.mark()

        def wait() -> list[NDArray[Any]]:
            self._device.wait(mark)
            return arrays

        return wait

    def wait_for_device(self, results: Sequence[Tensor]) -> None:
        self._device.wait(self._device.mark())

    def load_weight(self, source: WeightSource) -> Weight:
        if source.role == "norm":
            return self._device.upload(source.read().astype(np.float32))
        return self._load_matrices(source)[0]

    def _load_matrices(self, source: WeightSource) -> list[Weight]:
        """Load a source's one matrix, or that of each expert or head."""
        *_, outputs, inputs = source.shape
        matrices: list[Weight] = []
        stored, row = native.Format[source.format], 0
        for chunk in source.chunks():
            if row % outputs == 0:
                bias = _bias_of(source, len(matrices))
                matrices.append(self._device.new_weight(outputs, inputs, stored, bias))
            self._device.fill_weight(matrices[-1], row % outputs, chunk.view(np.uint8))
            row += len(chunk)
        return matrices

    @honours("latent_dim", "kv_cache_dtype")
    def cache_block_bytes(self, shape: CacheShape) -> int:
        return int(self._device.cache_block_bytes(_native_shape(shape)))

    @honours("latent_dim", "kv_cache_dtype")
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> LayerCache:
        return self._device.new_cache(_native_shape(shape), num_blocks)

    def view_cache(self, cache: LayerCache, shape: CacheShape, num_blocks: int) -> LayerCache:
        return self._device.view_cache(cache, _native_shape(shape), num_blocks)

    def free_memory(self) -> FreeMemory:
        return free_host_memory()

    def release_memory(self) -> None:
        self._device.release_memory()

    def close(self) -> None:
        self._device.close()

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._device.take_rows(x, rows)

    def carry_tokens(self, ids: Tensor, rows: Tensor, drawn: Tensor, sources: Tensor) -> Tensor:
        return self._device.carry_tokens(ids, rows, drawn, sources)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return self._device.embed(ids, weight)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._device.linear(x, weight)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        if residual is None:
            return self._device.rms_norm(x, weight, eps), x
        normed, total = self._device.add_rms_norm(x, residual, weight, eps)
        return normed, total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return self._device.gated_silu(gate_up)

    def rope_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        return self._device.rope_angles(positions, frequencies, scale)

    def rope(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> Tensor:
        norm = (
            () if options.norm is None else (options.norm.query, options.norm.key, options.norm.eps)
        )
        return self._device.rope(
            qkv,
            angles,
            options.num_heads,
            options.num_kv_heads,
            options.head_dim,
            options.interleaved,
            *norm,
        )

    @honours("latent_dim", "kv_cache_dtype")
    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> Any:
        return self._device.plan_attention(
            layout.slot_mapping,
            layout.query_starts,
            layout.seq_lens,
            layout.block_tables,
            _native_shape(shape),
        )

    @honours("soft_cap", "sinks", "latent_dim", "kv_cache_dtype")
    def attention(
        self, qkv: Tensor, cache: LayerCache, plan: Any, options: AttentionOptions
    ) -> Tensor:
        return self._device.attention(
            qkv,
            cache,
            plan,
            options.num_heads,
            options.scale,
            options.sliding_window,
            options.soft_cap,
            options.sinks,
        )

    def scale_activations(self, x: Tensor, factor: float) -> Tensor:
        return self._device.scale(x, factor)

    def load_router(self, source: WeightSource) -> _Router:
        [weight] = self._load_matrices(dataclasses.replace(source, bias=None))
        return _Router(weight, None if source.bias is None else self._device.upload(source.bias))

    def load_experts(self, source: WeightSource) -> Weight:
        return native.Experts(self._load_matrices(source))

    @honours("bias_on_logits", "groups_by_best", "expert_scales")
    def select_experts(
        self, x: Tensor, router: _Router, options: RouterOptions
    ) -> tuple[Tensor, Tensor]:
        routing = native.Routing(
            options.scoring == "sigmoid",
            options.num_groups,
            options.top_groups,
            options.top_k,
            options.renormalize,
            options.least_sum,
            options.scale,
            options.bias_on_logits,
            options.groups_by_best,
        )
        logits = self._device.linear(x, router.weight)
        ids, weights = self._device.select_experts(
            logits, router.bias, options.expert_scales, routing
        )
        return ids, weights

    @honours("gate_activation", "clamped_swiglu", "expert_bias")
    def apply_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self._device.apply_experts(x, ids, weights, gate_up, down, _gating(options))

    def add_weighted(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return self._device.add_weighted(x, y, weights)

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return self._device.concat_columns(parts)

    def load_parameter(self, source: WeightSource) -> Weight:
        if len(source.shape) == 1:
            return self._device.upload(source.read().astype(np.float32))
        return native.Experts(self._load_matrices(source))

    def split_columns(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return [*self._device.split_columns(x, widths)]

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return self._device.concat_columns(parts)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        function = native.Function[activation.function]
        return self._device.activate(x, function, activation.input_scale, activation.output_scale)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return self._device.multiply(x, y)

    def grouped_rms_norm(self, x: Tensor, weight: Weight | None, options: NormOptions) -> Tensor:
        size, eps, offset = options.group_size, options.eps, options.offset
        return self._device.grouped_rms_norm(x, weight, size, eps, offset, None)

    def linear_per_head(self, x: Tensor, weight: Weight) -> Tensor:
        return self._device.linear_per_head(x, weight)

    def allocate_states(self, shape: tuple[int, ...], num_slots: int) -> States:
        return self._device.new_states(num_slots, math.prod(shape))

    def plan_states(self, query_starts: Ints, slots: StateSlots) -> Any:
        return self._device.plan_states(query_starts, slots.read, slots.write)

    def causal_conv(self, x: Tensor, weight: Weight, states: States, plan: Any) -> Tensor:
        return self._device.causal_conv(x, weight, states, plan)

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, states: States, plan: Any, options: DeltaRuleOptions
    ) -> Tensor:
        sizes = options.num_key_heads, options.key_dim, options.value_dim
        return self._device.gated_delta_rule(
            qkv, gates, states, plan, *sizes, options.a_log, options.dt_bias, options.eps
        )

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Weight, options: NormOptions
    ) -> Tensor:
        size, eps, offset = options.group_size, options.eps, options.offset
        return self._device.grouped_rms_norm(x, weight, size, eps, offset, gate)

    def round_weights(self, values: NDArray[Any], format: QuantizedFormat) -> QuantizedRows:
        return round_on_native_device(self._device, values, format)

    @honours(*_OPT_IN_FORMATS)
    def load_quantized(self, source: QuantizedSource) -> Weight:
        (outputs, inputs), format = source.shape[-2:], source.format
        groups = native.Groups(
            format.group_size,
            source.num_groups,
            native.Format[format.scale_format],
            format.short_scales,
            format.has_zeros,
            format.int8_activations,
        )
        matrices: list[Weight] = []
        row = 0
        for codes, scales, zeros in source.chunks():
            if row % outputs == 0:
                places = source.places
                own = None if places is None else places.reshape(-1, inputs)[len(matrices)]
                bias = _bias_of(source, len(matrices))
                matrices.append(
                    self._device.new_quantized_weight(
                        outputs, inputs, native.Format[format.codes], groups, own, bias
                    )
                )
            if format.is_gguf:
                self._device.fill_gguf_weight(matrices[-1], row % outputs, codes)
            else:
                scale_bytes = np.ascontiguousarray(scales).view(np.uint8)
                self._device.fill_quantized_weight(
                    matrices[-1], row % outputs, codes, scale_bytes, zeros
                )
            row += len(codes)
        return native.Experts(matrices) if source.role == "experts" else matrices[0]

    @honours(*_OPT_IN_FORMATS)
    def quantized_embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return self._device.embed(ids, weight)

    @honours(*_OPT_IN_FORMATS)
    def quantized_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._device.linear(x, weight)

    @honours(*_OPT_IN_FORMATS)
    def quantized_logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self._device.linear(x, weight)

    @honours("gate_activation", "clamped_swiglu", "expert_bias", *_OPT_IN_FORMATS)
    def apply_quantized_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self._device.apply_experts(x, ids, weights, gate_up, down, _gating(options))

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        packed = native.LogitEdits()
        if edits.replacements is not None:
            packed.replace(edits.replacements.rows, edits.replacements.logits)
        if (p := edits.penalties) is not None:
            packed.penalize(
                p.history.offsets,
                p.history.ids,
                p.history.values,
                p.repetition,
                p.presence,
                p.frequency,
            )
        if edits.bias is not None:
            packed.bias(edits.bias.offsets, edits.bias.ids, edits.bias.values)
        if edits.masks is not None:
            packed.mask(edits.masks.rows, edits.masks.words)
        return self._device.edit_logits(logits, packed)

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        s = settings
        ids, processed = self._device.draw(
            logits,
            s.vocab_limit,
            s.temperatures,
            s.min_p,
            s.top_k,
            s.top_p,
            s.uniforms,
            keep_processed,
        )
        return ids, processed

    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        return Scores(
            *self._device.logprobs(logits, ids, query.temperatures, query.normalize, query.top_k)
        )
