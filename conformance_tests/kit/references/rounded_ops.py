"""A correct 16-bit implementation of the model ops, whose error a backend's is held beside."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    PLAIN_EXPERTS,
    AttentionOptions,
    BatchLayout,
    ExpertOptions,
    Floats,
    Ints,
    RopeOptions,
    Tensor,
    Weight,
)
from fd_backends.ops import NumpyOps, PackedWeight
from fd_backends.ops.cache_layout import vector_widths
from fd_backends.ops.numpy import quantized
from fd_backends.ops.numpy.attention import keys_and_values, softmax_terms, split_qkv
from fd_backends.ops.numpy.cache_types import widened
from fd_backends.ops.numpy.experts import mix


def relative_error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The root mean square of the errors, each beside its value and its row's usual size.

    That way, a few outliers cannot hide the errors of all other values.
    """
    finite = np.isfinite(expected).all(axis=1)
    size = np.abs(expected[finite])
    errors = (actual[finite] - expected[finite]) / (
        size + np.median(size, 1, keepdims=True) + 1e-30
    )
    return float(np.sqrt(np.square(errors).mean())) if errors.size else 0


def error_of_one_rounding(dtype: str) -> float:
    """What `relative_error` gives for normal values that are rounded to the type."""
    return 0.11 * float(ml_dtypes.finfo(dtype).eps)  # type: ignore[no-untyped-call]


class RoundedOps(NumpyOps):
    """It sums in float32, and rounds wherever transformers' eager code stores a tensor.

    A fused kernel rounds less often, so it does at least as well. An op with no method here counts
    as rounding once, at its end.
    """

    def __init__(self, dtype: str) -> None:
        self._dtype = dtype

    def _round(self, x: NDArray[Any]) -> Any:
        return x.astype(self._dtype).astype(np.float32)

    def linear(self, x: Floats, weight: Weight) -> Tensor:
        out = self._round(x @ self._round(weight.values).T)
        return out if weight.bias is None else self._round(out + self._round(weight.bias))

    def linear_per_head(self, x: Floats, weight: Weight) -> Tensor:
        return super().linear_per_head(x, weight._replace(values=self._round(weight.values)))

    def quantized_linear(self, x: Floats, weight: PackedWeight) -> Tensor:
        """Its weights are rounded too, as they are where a kernel multiplies in the 16-bit type."""
        if weight.format.int8_activations:
            return self._round(super().quantized_linear(x, weight))
        values = quantized.embed(np.arange(len(weight.codes), dtype=np.int32), weight)
        out = self._round(x @ self._round(values).T)
        return out if weight.bias is None else self._round(out + self._round(weight.bias))

    def apply_quantized_experts(
        self,
        x: Floats,
        ids: Ints,
        weights: Floats,
        gate_up: PackedWeight,
        down: PackedWeight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self._round(super().apply_quantized_experts(x, ids, weights, gate_up, down, options))

    def _norm(self, x: Floats, weight: Weight, eps: float) -> Tensor:
        normed = self._round(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps))
        return self._round(normed * self._round(weight.values))

    def add_rms_norm(
        self, x: Floats, residual: Floats | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else self._round(x + residual)
        return self._norm(total, weight, eps), total

    def gated_silu(self, gate_up: Floats) -> Tensor:
        gate, up = np.split(gate_up, 2, axis=1)
        return self._round(self._round(gate / (1 + np.exp(-gate))) * up)

    def apply_experts(
        self,
        x: Floats,
        ids: Ints,
        weights: Floats,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        def product(rows: Floats, weight: Weight, number: int) -> Tensor:
            bias = None if weight.bias is None else weight.bias[number]
            return self.linear(rows, weight._replace(values=weight.values[number], bias=bias))

        def expert(number: int, rows: Floats) -> Any:
            inner = self._round(self._gated(product(rows, gate_up, number), options))
            return product(inner, down, number)

        return self._round(mix(x, ids, weights, expert))

    def rope(self, qkv: Floats, angles: Floats, options: RopeOptions) -> Tensor:
        heads = qkv.reshape(len(qkv), -1, options.head_dim).copy()
        if (norm := options.norm) is not None:
            ends = [options.num_heads, options.num_heads + options.num_kv_heads]
            queries, keys, _ = np.split(heads, ends, axis=1)
            queries[:] = self._norm(queries, norm.query, norm.eps)
            keys[:] = self._norm(keys, norm.key, norm.eps)
        plain = dataclasses.replace(options, norm=None)
        return self._round(super().rope(heads.reshape(qkv.shape), self._round(angles), plain))

    def attention(
        self, qkv: Floats, cache: Floats, plan: BatchLayout, options: AttentionOptions
    ) -> Tensor:
        """It writes nothing: the definition has just put the step's keys and values in place."""
        kv_heads, dim, size = options.num_kv_heads, sum(vector_widths(options)), cache.shape[1]
        queries = split_qkv(qkv, options)[0].reshape(len(qkv), kv_heads, -1, dim)
        queries = self._round(queries * np.float32(options.scale))
        out = np.empty((*queries.shape[:3], options.value_dim), np.float32)
        for table, (first, end) in zip(
            plan.block_tables, itertools.pairwise(plan.query_starts), strict=True
        ):
            past = np.arange(plan.positions[end - 1] + 1)
            context = self._round(widened(cache[table[past // size], past % size], options))
            for start, head in itertools.product(range(first, end, 256), range(kv_heads)):
                rows = slice(start, min(start + 256, end))
                length = plan.positions[rows][-1] + 1
                back = plan.positions[rows, None, None] - past[:length]
                own = queries[rows, head]
                keys, values = keys_and_values(context[:length], head, options)
                scores = (own.reshape(-1, dim) @ keys.T).reshape(*own.shape[:2], -1)
                seen = (back >= 0) & (back < (options.sliding_window or length))
                heads = np.arange(own.shape[1], dtype=np.int32) + head * own.shape[1]
                weights, total = softmax_terms(self._round(scores), seen, options, heads)
                mixed = self._round(weights).reshape(-1, length) @ values
                out[rows, head] = mixed.reshape(*own.shape[:2], -1) / total
        return self._round(out.reshape(len(qkv), -1))
