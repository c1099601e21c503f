"""The decoder of every supported family. It calls `Ops` and does no arithmetic itself."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fd_backends.contract import (
    AttentionOptions,
    CacheShape,
    HeadNorm,
    LayerCache,
    Ops,
    Rank,
    RopeOptions,
    Tensor,
    Weight,
)
from fd_backends.models.config import DecoderConfig


class _Layer:
    def __init__(
        self, ops: Ops, config: DecoderConfig, weights: Mapping[str, Weight], index: int, ranks: int
    ) -> None:
        def weight(name: str) -> Weight:
            return weights.get(f"layers.{index}.{name}")

        self._ops = ops
        self._summed: Callable[[Tensor], Tensor] = ops.all_reduce if ranks > 1 else lambda x: x
        self._eps = config.rms_norm_eps
        self._attention_norm, self._mlp_norm = weight("attention_norm"), weight("mlp_norm")
        self._qkv, self._output = weight("qkv"), weight("output")
        self._gate_up, self._down = weight("gate_up"), weight("down")
        self._attention_output_norm = weight("attention_output_norm")
        self._mlp_output_norm = weight("mlp_output_norm")
        self._rope = RopeOptions(
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            interleaved=config.family.interleaved_rope,
            norm=HeadNorm(query=weight("query_norm"), key=weight("key_norm"), eps=self._eps)
            if config.family.head_norm
            else None,
        )
        self._attention = AttentionOptions(
            num_heads=config.num_heads,
            num_kv_heads=config.num_kv_heads,
            head_dim=config.head_dim,
            scale=config.head_dim**-0.5,
            sliding_window=config.windows[index],
        )

    def forward(
        self, x: Tensor, residual: Tensor | None, angles: Tensor, cache: LayerCache, plan: Any
    ) -> tuple[Tensor, Tensor]:
        """The layer's input is `x + residual`, and its output the sum of the two results."""
        ops = self._ops
        x, residual = ops.add_rms_norm(x, residual, self._attention_norm, self._eps)
        qkv = ops.linear(x, self._qkv)
        x = ops.rope_attention(qkv, angles, self._rope, cache, plan, self._attention)
        x = self._summed(ops.linear(x, self._output))
        if self._attention_output_norm is not None:
            x, _ = ops.add_rms_norm(x, None, self._attention_output_norm, self._eps)

        x, residual = ops.add_rms_norm(x, residual, self._mlp_norm, self._eps)
        x = self._summed(ops.linear(ops.gated_silu(ops.linear(x, self._gate_up)), self._down))
        if self._mlp_output_norm is not None:
            x, _ = ops.add_rms_norm(x, None, self._mlp_output_norm, self._eps)
        return x, residual


class Decoder:
    """A rank has its share of the heads, of the MLP's width, and of the embedding's columns."""

    def __init__(
        self,
        ops: Ops,
        config: DecoderConfig,
        weights: Mapping[str, Weight],
        block_size: int,
        rank: Rank,
    ) -> None:
        self._sharded = rank.size > 1
        self.config = config = dataclasses.replace(
            config,
            num_heads=config.num_heads // rank.size,
            num_kv_heads=max(1, config.num_kv_heads // rank.size),
        )
        self.cache_shape = CacheShape(
            block_size=block_size, num_kv_heads=config.num_kv_heads, head_dim=config.head_dim
        )
        self.num_layers = len(config.windows)
        self._ops = ops
        self._embedding = weights["embedding"]
        self._layers = [_Layer(ops, config, weights, i, rank.size) for i in range(self.num_layers)]
        self._final_norm = weights["final_norm"]
        self._head = weights["embedding" if config.tied_head else "head"]
        [self._frequencies] = ops.upload([config.rotary.frequencies])

    def forward(
        self, ids: Tensor, positions: Tensor, caches: Sequence[LayerCache], plan: Any
    ) -> Tensor:
        """int32 [T], int32 [T] -> the final hidden states [T, hidden]."""
        ops = self._ops
        angles = ops.rope_angles(positions, self._frequencies, self.config.rotary.scale)
        x, residual = ops.embed(ids, self._embedding), None
        x = ops.all_gather(x) if self._sharded else x
        for layer, cache in zip(self._layers, caches, strict=True):
            x, residual = layer.forward(x, residual, angles, cache, plan)
        return ops.add_rms_norm(x, residual, self._final_norm, self.config.rms_norm_eps)[0]

    def logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        """The float32 logits [N, V] of some rows of the hidden states."""
        ops = self._ops
        x = ops.take_rows(hidden, rows)
        if self._sharded:
            return ops.all_reduce(ops.logits(ops.own_columns(x), self._head))
        return ops.logits(x, self._head)
