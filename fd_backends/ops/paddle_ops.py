"""`PaddleOps`: every op in plain Paddle, for any device that Paddle can drive."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    Download,
    DrawSettings,
    FreeMemory,
    LogitEdits,
    LogprobQuery,
    Ops,
    RopeOptions,
    Scores,
    Tensor,
    WeightSource,
)
from fd_backends.ops import paddle_sampling
from fd_backends.ops.gather_plan import GatherPlan, plan_gathers
from fd_backends.ops.host import free_host_memory


class _Weight(NamedTuple):
    values: Tensor
    bias: Tensor | None


def _rms_norm(x: Tensor, weight: _Weight, eps: float) -> Tensor:
    wide = x.astype("float32")
    return (wide * paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + eps)).astype(
        x.dtype
    ) * weight.values


def _heads(qkv: Tensor, options: AttentionOptions | RopeOptions) -> list[Tensor]:
    """The queries, keys and values, each [rows, heads, head_dim]."""
    counts = [options.num_heads, options.num_kv_heads, options.num_kv_heads]
    return list(paddle.split(qkv.reshape([qkv.shape[0], -1, options.head_dim]), counts, axis=1))


class PaddleOps(Ops):
    """Subclass it and override what is hot. It makes `device` the process's current one.

    A weight handle has `values` and `bias`. Unlike Paddle's own layers, a linear weight is
    [out, in]. A layer's cache is [slots, 2 * kv_heads, head_dim], with the key heads first.
    """

    gather_bytes: int = 64 << 20
    """Attention gathers keys and values, and makes scores, in groups of about this size."""

    def __init__(self, device: str, dtype: str) -> None:
        self.place: Any = paddle.set_device(device)
        self.dtype: Any = dtype
        self._on_host = isinstance(self.place, paddle.CPUPlace)
        if self._on_host:  # The C heap keeps a dozen or more of a slice's temporaries.
            self.logits_slice_bytes = 6 << 20

    def upload(self, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
        return [paddle.to_tensor(array, place=self.place) for array in arrays]

    def download(self, tensors: Sequence[Tensor]) -> Download:
        plain = [t.astype("float32" if t.is_floating_point() else "int32") for t in tensors]
        return lambda: [tensor.numpy() for tensor in plain]

    def load_weight(self, source: WeightSource) -> _Weight:
        def converted(array: NDArray[Any]) -> Tensor:
            return self.upload([array.astype(np.float32)])[0].astype(self.dtype)

        values = paddle.concat([converted(chunk) for chunk in source.chunks()])
        return _Weight(values, None if source.bias is None else converted(source.bias))

    def cache_block_bytes(self, shape: CacheShape) -> int:
        size = 4 if self.dtype == "float32" else 2
        return size * shape.block_size * 2 * shape.num_kv_heads * shape.head_dim

    def allocate_cache(self, shape: CacheShape, num_blocks: int) -> Tensor:
        return paddle.empty(
            [num_blocks * shape.block_size, 2 * shape.num_kv_heads, shape.head_dim], self.dtype
        )

    def free_memory(self) -> FreeMemory:
        if self._on_host:
            return free_host_memory()
        total = paddle.device.get_device_properties(self.place).total_memory
        return FreeMemory(
            num_bytes=total - paddle.device.memory_reserved(self.place), shared_with_host=False
        )

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return paddle.index_select(x, rows)

    def carry_tokens(self, ids: Tensor, rows: Tensor, drawn: Tensor, sources: Tensor) -> Tensor:
        return paddle.index_put(ids, (rows,), paddle.index_select(drawn, sources).clip(min=0))

    def embed(self, ids: Tensor, weight: _Weight) -> Tensor:
        return paddle.index_select(weight.values, ids)

    def linear(self, x: Tensor, weight: _Weight) -> Tensor:
        out = paddle.matmul(x, weight.values, transpose_y=True)
        return out if weight.bias is None else out + weight.bias

    def logits(self, x: Tensor, weight: _Weight) -> Tensor:
        return self.linear(x, weight).astype("float32")

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: _Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return _rms_norm(total, weight, eps), total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        gate, up = paddle.split(gate_up, 2, axis=1)
        return paddle.nn.functional.silu(gate) * up

    def rope_angles(self, positions: Tensor, frequencies: Tensor, scale: float) -> Tensor:
        angles = positions.astype("float32").unsqueeze(1) * frequencies
        return paddle.concat([angles.cos(), angles.sin()], axis=1) * scale

    def rope(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> Tensor:
        queries, keys, values = _heads(qkv, options)
        if (norm := options.norm) is not None:
            queries, keys = (
                _rms_norm(queries, norm.query, norm.eps),
                _rms_norm(keys, norm.key, norm.eps),
            )
        heads, width = paddle.concat([queries, keys], axis=1), angles.shape[1]
        turned = heads[:, :, :width].astype("float32")
        cos, sin = paddle.split(angles.unsqueeze(1), 2, axis=2)
        axis = 3 if options.interleaved else 2
        pairs = turned.reshape([0, 0, -1, 2] if options.interleaved else [0, 0, 2, -1])
        a, b = paddle.unstack(pairs, axis)
        turned = (
            paddle.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(2).astype(qkv.dtype)
        )
        if width < options.head_dim:
            turned = paddle.concat([turned, heads[:, :, width:]], axis=2)
        return paddle.concat([turned, values], axis=1).flatten(1)

    def plan_attention(self, layout: BatchLayout, shape: CacheShape) -> GatherPlan:
        return plan_gathers(self, layout, shape, self.gather_bytes)

    def attention(
        self, qkv: Tensor, cache: Tensor, plan: GatherPlan, options: AttentionOptions
    ) -> Tensor:
        queries, keys, values = _heads(qkv, options)
        if plan.written_rows.shape[0]:
            fresh = paddle.index_select(paddle.concat([keys, values], axis=1), plan.written_rows)
            paddle.index_put_(cache, (plan.written_slots,), fresh)
        attended = [self._attend(queries, cache, options, *group) for group in plan.groups]
        return paddle.index_select(paddle.concat(attended), plan.places)

    def _attend(
        self,
        queries: Tensor,
        cache: Tensor,
        options: AttentionOptions,
        rows: Tensor,
        positions: Tensor,
        slots: Tensor,
    ) -> Tensor:
        """B sequences of Q rows over L slots. A key head's G query heads count as more rows."""
        (batch, count), length, dim = rows.shape, slots.shape[1], options.head_dim
        context = paddle.index_select(cache, slots.flatten()).reshape([batch, length, -1, dim])
        keys, values = paddle.split(context.transpose([0, 2, 1, 3]), 2, axis=1)
        grouped = paddle.index_select(queries, rows.flatten()).reshape(
            [batch, count, options.num_kv_heads, -1, dim]
        )
        grouped = grouped.transpose([0, 2, 3, 1, 4])  # [B, key heads, G, Q, dim]
        scores = paddle.matmul(grouped.flatten(2, 3) * options.scale, keys, transpose_y=True)
        distance = positions.reshape([batch, 1, 1, count, 1]) - paddle.arange(length, dtype="int32")
        unseen = (distance < 0).logical_or(distance >= (options.sliding_window or length))
        scores = paddle_sampling.fill(
            scores.astype("float32").reshape([*grouped.shape[:4], length]), unseen, -math.inf
        )
        weights = paddle.nn.functional.softmax(scores).astype(values.dtype).flatten(2, 3)
        out = paddle.matmul(weights, values).reshape(grouped.shape)
        return out.transpose([0, 3, 1, 2, 4]).reshape([batch * count, -1])

    def edit_logits(self, logits: Tensor, edits: LogitEdits) -> Tensor:
        return paddle_sampling.edit_logits(logits, edits)

    def draw(
        self, logits: Tensor, settings: DrawSettings, keep_processed: bool
    ) -> tuple[Tensor, Tensor | None]:
        return paddle_sampling.draw(logits, settings, keep_processed)

    def logprobs(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
        return paddle_sampling.logprobs(logits, ids, query)
