"""`PaddleOps`: every op in plain Paddle, for any device that Paddle can drive."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, Final

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import (
    PLAIN_EXPERTS,
    Activation,
    AttentionOptions,
    BatchLayout,
    CacheShape,
    DeltaRuleOptions,
    Download,
    DrawSettings,
    ExpertOptions,
    FreeMemory,
    Ints,
    LogitEdits,
    LogprobQuery,
    NormOptions,
    Ops,
    QuantizedSource,
    Rank,
    RopeOptions,
    RouterOptions,
    Scores,
    StateSlots,
    StateStager,
    Tensor,
    Weight,
    WeightSource,
    honours,
)
from fd_backends.ops.float_weights import FloatWeight
from fd_backends.ops.host_memory import free_host_memory
from fd_backends.ops.packed_weights import PACKED_CODES
from fd_backends.ops.paddle.portable import ranks, routing
from fd_backends.ops.paddle.portable.attention import JoinedAttention
from fd_backends.ops.paddle.portable.device import PaddleDevice
from fd_backends.ops.paddle.portable.expert_stacks import FloatStack, Stack
from fd_backends.ops.paddle.portable.experts import Experts, expert_activation
from fd_backends.ops.paddle.portable.quantized import PackedProducts, PackedStack
from fd_backends.ops.paddle.portable.recurrent import PaddleRecurrentOps, StaticStatePlans
from fd_backends.ops.paddle.portable.sampling import Sampler
from fd_backends.ops.state_plan import SPARE_SLOTS, StatePlan

_GATHER_COPIES: Final = 6  # About this many buffers of a gather's size are alive at once.


def _activated(x: Tensor, function: str) -> Tensor:
    if function == "gelu_tanh":
        return paddle.nn.functional.gelu(x, approximate=True)
    return getattr(paddle.nn.functional, function)(x)


class PaddleOps(Ops):
    """Implements every op in plain Paddle. Subclass it, and override the ops that take most time.

    Paddle runs ops on the process's current device, so each `upload` makes this one current. A
    weight handle has `values` and `bias`. Unlike in Paddle's own layers, a linear weight is
    [out, in]. A layer's cache is [slots, 2 * kv_heads, head_dim], with the key heads first.

    Short ops are written here. The long ones belong to parts, each in a file of this folder.
    """

    gather_bytes: int = 64 << 20
    """Attention gathers keys and values, and makes scores, in groups of about this size."""
    prefers_gather: bool = False
    """True where `paddle.gather` takes every type and is faster than `index_select`, as on CUDA."""
    casts_fp8: bool = True
    """False where a cast from FP8 must not even be tried, since it would run on the CPU."""
    routes_on_host: bool = False
    """True for a device without graphs, where a decode step loses little by waiting for its expert
    ids. It then reads only the experts in use, once each."""

    def __init__(self, device: str, dtype: str) -> None:
        self._device = PaddleDevice(device)
        self.place: Any = self._device.place
        self.dtype: Any = dtype
        self.weight_value_bytes = 4 if dtype == "float32" else 2
        self._joined_attention = JoinedAttention(self)
        self._recurrent = PaddleRecurrentOps(self.gather, self.write_slots)
        self._sampler = Sampler(self.upload)
        if self._device.is_host:  # The C heap keeps a dozen or more of a slice's temporaries.
            self.logits_slice_bytes = 6 << 20

    @contextlib.contextmanager
    def exclusive_use(self) -> Iterator[None]:
        """Make this device current, and keep other engines away from Paddle for the block.

        `OpsRunner` enters it for each of its calls. A device goes on with its queued work while
        another engine has its turn.
        """
        with self._device.exclusive_use():
            yield

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return self._device.upload(arrays)

    def download(self, tensors: Sequence[Tensor]) -> Download:
        return self._device.download(tensors)

    def wait_for_device(self, results: Sequence[Tensor]) -> None:
        if not self._device.is_host:
            paddle.device.synchronize(self.place)

    def load_weight(self, source: WeightSource) -> Weight:
        return self._load_as(source, self.dtype)

    def _load_as(self, source: WeightSource, dtype: Any) -> FloatWeight:
        def converted(array: NDArray[Any]) -> Tensor:
            if array.dtype.name == "bfloat16" == dtype:  # Paddle's NumPy name for it.
                return paddle.to_tensor(array.view(np.uint16), place=self.place)
            return paddle.to_tensor(array.astype(np.float32), place=self.place).astype(dtype)

        self._device.make_current()
        values = paddle.concat([converted(chunk) for chunk in source.chunks()])
        bias = None if source.bias is None else converted(source.bias)
        return FloatWeight(values.reshape(source.shape) if len(source.shape) == 3 else values, bias)

    @honours("latent_dim")
    def cache_block_bytes(self, shape: CacheShape) -> int:
        size = paddle.finfo(self.dtype).bits // 8
        return int(size * shape.block_size * shape.slot_values)

    @honours("latent_dim")
    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> Any:
        self._device.make_current()
        return self._joined_attention.allocate(shape, num_blocks)

    def view_cache(self, cache: Any, shape: CacheShape, num_blocks: int) -> Any:
        return self._joined_attention.view(cache, shape, num_blocks)

    def free_memory(self) -> FreeMemory:
        if self._device.is_host:
            return free_host_memory()
        free, total = self.device_memory()
        return FreeMemory(num_bytes=free, shared_with_host=False, total_bytes=total)

    def device_memory(self) -> tuple[int, int]:
        """Return the device's free and total bytes.

        Override it to ask the driver, because this default does not see other processes.
        """
        total = paddle.device.get_device_properties(self.place).total_memory
        return total - paddle.device.memory_reserved(self.place), total

    def peak_memory(self, run: Callable[[], object]) -> int | None:
        if self._device.is_host:
            return None
        with self._experts.noting_decode_steps() as decode_steps, self._sampler.sorting_every_row():
            largest = self._device.peak_memory(run)
        # A decode step's experts take their memory twice: in the graphs' pool, and outside it.
        decoding = 2 * max(map(self._device.peak_memory, decode_steps), default=0)
        # That step had no long context, whose gathers are held in graphs, in use, and outgrown.
        return largest + decoding + 3 * self._working_gather_bytes()

    def move_weight(self, weight: Weight, *, to_host: bool) -> Weight:
        place = paddle.CPUPlace() if to_host else self.place
        return paddle.utils.map_structure(
            lambda part: part.to(place) if paddle.is_tensor(part) else part, weight
        )

    def release_memory(self) -> None:
        self._device.release_memory()

    def join_ranks(self, rank: Rank) -> None:
        self._rank = rank
        ranks.join(self._device.name, rank)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum x over the ranks, in place and on the calculation stream.

        On the side stream, a device without event queries would block the host every time.
        """
        x = x.contiguous()  # A quantized product may give a transposed view.
        paddle.distributed.stream.all_reduce(x, use_calc_stream=not self._device.is_host)
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        parts: list[Tensor] = []
        x = x.contiguous()
        paddle.distributed.stream.all_gather(parts, x, use_calc_stream=not self._device.is_host)
        return paddle.concat(parts, axis=1)

    def own_columns(self, x: Tensor) -> Tensor:
        return paddle.split(x, self._rank.size, axis=1)[self._rank.index]

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Select along one axis, with the operator that suits the device."""
        return (paddle.gather if self.prefers_gather else paddle.index_select)(x, indices, axis)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return self.gather(x, rows)

    def carry_tokens(self, ids: Tensor, rows: Tensor, drawn: Tensor, sources: Tensor) -> Tensor:
        return paddle.index_put(ids, (rows,), paddle.index_select(drawn, sources).clip(min=0))

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return self.gather(weight.values, ids)

    def linear(self, x: Tensor, weight: Weight) -> Tensor:
        out = paddle.matmul(x, weight.values, transpose_y=True)
        return out if weight.bias is None else out + weight.bias

    def logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self.linear(x, weight).astype("float32")

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        wide = total.astype("float32")
        normed = wide * paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)
        return normed.astype(x.dtype) * weight.values, total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = paddle.split(gate_up, 2, axis=1)
        return paddle.nn.functional.silu(gate) * up

    def rope_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions.astype("float32").unsqueeze(1) * frequencies
        return paddle.concat([angles.cos(), angles.sin()], axis=1) * scale

    def rope(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> Tensor:
        return paddle.concat(self._rotated_heads(qkv, angles, options), axis=1).flatten(1)

    def _split_heads(self, qkv: Tensor, options: RopeOptions | AttentionOptions) -> list[Tensor]:
        """The queries, keys and values, each [T, heads, head_dim]."""
        counts = [options.num_heads, options.num_kv_heads, options.num_kv_heads]
        return list(paddle.split(qkv.reshape([qkv.shape[0], -1, options.head_dim]), counts, axis=1))

    def _rotated_heads(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> list[Tensor]:
        width, dim = angles.shape[1], options.head_dim
        *heads, values = self._split_heads(qkv, options)
        if norm := options.norm:
            heads = [
                self.add_rms_norm(x.reshape([-1, dim]), None, weight, norm.eps)[0].reshape(x.shape)
                for x, weight in zip(heads, (norm.query, norm.key), strict=True)
            ]
        queries, keys = heads if width == dim else (x[:, :, :width] for x in heads)
        rotated = self._rotate(queries, keys, angles, options.interleaved)
        if width < dim:
            pairs = zip(rotated, heads, strict=True)
            rotated = [paddle.concat([part, x[:, :, width:]], axis=2) for part, x in pairs]
        return [*rotated, values]

    def _rotate(
        self, queries: Tensor, keys: Tensor, angles: Tensor, interleaved: bool
    ) -> Sequence[Tensor]:
        """Rotate the queries and the keys, each [T, heads, 2F]."""
        heads = paddle.concat([queries, keys], axis=1).astype("float32")
        cos, sin = paddle.split(angles.unsqueeze(1), 2, axis=2)
        axis, pairs = (3, [0, 0, -1, 2]) if interleaved else (2, [0, 0, 2, -1])
        a, b = paddle.unstack(heads.reshape(pairs), axis)
        rotated = paddle.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(2)
        return list(paddle.split(rotated.astype(keys.dtype), [queries.shape[1], -1], axis=1))

    def _working_gather_bytes(self) -> int:
        """The memory that attention's gathers take at once."""
        return _GATHER_COPIES * self.gather_bytes

    @honours("latent_dim")
    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> Any:
        self._device.drop_outgrown_buffers(self._working_gather_bytes())
        return self._joined_attention.plan(layout, shape)

    def write_slots(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        """Write rows into the cache in place, as `cache[slots] = rows` would.

        Unlike `index_put_`, this can be captured in a graph.
        """
        paddle.scatter_(cache, slots, rows)

    @honours("soft_cap", "sinks", "latent_dim")
    def attention(self, qkv: Tensor, cache: Any, plan: Any, options: AttentionOptions) -> Tensor:
        return self._joined_attention.attend(qkv, cache, plan, options)

    def scale_activations(self, x: Tensor, factor: float) -> Tensor:
        return (x.astype("float32") * factor).astype(x.dtype)

    def load_router(self, source: WeightSource) -> Weight:
        return self._load_as(source, "float32")

    def load_experts(self, source: WeightSource) -> Weight:
        return self._load_as(source, self.dtype)

    def move_expert_weight(self, weight: Weight, *, to_host: bool) -> Weight:
        return PaddleOps.move_weight(self, weight, to_host=to_host)  # A subclass's may not know it.

    @honours("bias_on_logits", "groups_by_best", "expert_scales")
    def select_experts(
        self, x: Tensor, router: Weight, options: RouterOptions
    ) -> tuple[Tensor, Tensor]:
        logits = paddle.matmul(x.astype("float32"), router.values, transpose_y=True)
        return routing.select(logits, router.bias, options)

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
        stacks = FloatStack(gate_up, self.gather), FloatStack(down, self.gather)
        return self._through_experts(x, ids, weights, *stacks, options)

    @cached_property
    def _experts(self) -> Experts:
        return Experts(self.gather, self.upload, may_wait=self.routes_on_host)

    def _through_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Stack,
        down: Stack,
        options: ExpertOptions,
    ) -> Tensor:
        """Every format of experts comes through here, which chooses their activation."""
        activation = expert_activation(options, self.gated_silu)
        return self._experts.apply(x, ids, weights, gate_up, down, activation)

    def add_weighted(self, x: Tensor, y: Tensor, weights: Tensor | None) -> Tensor:
        return x + (y if weights is None else (y.astype("float32") * weights).astype(x.dtype))

    def join_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return paddle.concat([*parts], axis=1)

    def load_parameter(self, source: WeightSource) -> Weight:
        return self._load_as(source, "float32" if len(source.shape) == 1 else self.dtype)

    def move_parameter(self, weight: Weight, *, to_host: bool) -> Weight:
        return PaddleOps.move_weight(self, weight, to_host=to_host)

    def split_columns(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return list(paddle.split(x, [*widths], axis=1))

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        return paddle.concat([*parts], axis=1)

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        function, wide = activation.function, x.astype("float32")
        if activation.input_scale == activation.output_scale == 1:
            return _activated(wide, function).astype(x.dtype)
        out = _activated(wide * activation.input_scale, function) * activation.output_scale
        return out.astype(x.dtype)

    def multiply(self, x: Tensor, y: Tensor) -> Tensor:
        return (x.astype("float32") * y.astype("float32")).astype(x.dtype)

    def grouped_rms_norm(self, x: Tensor, weight: Weight | None, options: NormOptions) -> Tensor:
        groups = x.astype("float32").reshape([x.shape[0], -1, options.group_size])
        out = groups * paddle.rsqrt((groups * groups).mean(-1, keepdim=True) + options.eps)
        if weight is not None:
            out = out * (weight.values.reshape([-1, options.group_size]) + options.offset)
        return out.flatten(1).astype(x.dtype)

    def linear_per_head(self, x: Tensor, weight: Weight) -> Tensor:
        heads = x.reshape([x.shape[0], weight.values.shape[0], -1]).transpose([1, 0, 2])
        return paddle.matmul(heads, weight.values, transpose_y=True).transpose([1, 0, 2]).flatten(1)

    def allocate_states(self, shape: tuple[int, ...], num_slots: int) -> Tensor:
        self._device.make_current()
        return paddle.zeros([SPARE_SLOTS + num_slots, *shape], "float32")

    def plan_states(self, query_starts: Ints, slots: StateSlots) -> Any:
        return StatePlan(self.upload, query_starts, slots)

    def make_state_stager(self, max_rows: int) -> StateStager | None:
        return StaticStatePlans(self._device).stage

    def causal_conv(self, x: Tensor, weight: Weight, states: Tensor, plan: Any) -> Tensor:
        out = self._recurrent.causal_conv(x.astype("float32"), weight.values, states, plan)
        return _activated(out, "silu").astype(x.dtype)

    def gated_delta_rule(
        self, qkv: Tensor, gates: Tensor, states: Tensor, plan: Any, options: DeltaRuleOptions
    ) -> Tensor:
        wide = qkv.astype("float32"), gates.astype("float32")
        return self._recurrent.gated_delta_rule(*wide, states, plan, options).astype(qkv.dtype)

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Weight, options: NormOptions
    ) -> Tensor:
        normed = PaddleOps.grouped_rms_norm(self, x.astype("float32"), weight, options)
        return (normed * _activated(gate.astype("float32"), "silu")).astype(x.dtype)

    @cached_property
    def _packed(self) -> PackedProducts:
        return PackedProducts(
            self.place,
            self.dtype,
            self.gather,
            own_layout=self._keeps_layouts_private(),
            casts_fp8=self.casts_fp8,
        )

    def _keeps_layouts_private(self) -> bool:
        """Whether quantized handles may differ from what `PackedWeight` promises a subclass."""
        return False

    def _quantized_stack(self, weight: Weight) -> Stack:
        return PackedStack(weight, self._packed)

    @honours(*PACKED_CODES)
    def load_quantized(self, source: QuantizedSource) -> Weight:
        self._device.make_current()
        return self._packed.load(source)

    def move_quantized_weight(self, weight: Weight, *, to_host: bool) -> Weight:
        return PaddleOps.move_weight(self, weight, to_host=to_host)

    @honours(*PACKED_CODES)
    def quantized_embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return self._packed.embed(ids, weight)

    @honours(*PACKED_CODES)
    def quantized_linear(self, x: Tensor, weight: Weight) -> Tensor:
        return self._packed.linear(x, weight)

    @honours(*PACKED_CODES)
    def quantized_logits(self, x: Tensor, weight: Weight) -> Tensor:
        return self.quantized_linear(x, weight).astype("float32")

    @honours("gate_activation", "clamped_swiglu", "expert_bias", *PACKED_CODES)
    def apply_quantized_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        stacks = self._quantized_stack(gate_up), self._quantized_stack(down)
        return self._through_experts(x, ids, weights, *stacks, options)

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        return self._sampler.edit_logits(logits, edits)

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        return self._sampler.draw(logits, settings, keep_processed)

    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        return self._sampler.logprobs(logits, ids, query)
