"""Paged attention in Paddle, as dense products over gathered keys and values."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol

import paddle

from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape, Ints, Tensor
from fd_backends.ops.cache_layout import slot_shape
from fd_backends.ops.gather_plan import SizesBlocks, gather_groups, group_arrays, slots_per_gather

_UNSEEN: Final = -1e30  # Finite: not every device's softmax is known to take -inf.


@dataclass(frozen=True, slots=True)
class Group:
    """A `HostGroup` on the device. One with several rows per sequence is one sequence."""

    rows: Tensor
    positions: Tensor
    """[B, Q]"""
    slots: Tensor
    columns: Tensor
    """[L]: the keys' positions."""


class Plan(NamedTuple):
    """A step's plan for attention by gathering, with all its arrays on the device."""

    written_slots: Tensor
    places: Tensor
    """Where each row stands when the groups' rows are laid end to end."""
    groups: list[Group]


class CacheOps(SizesBlocks, Protocol):
    """What attention asks of its ops. It asks at each call, so a subclass may change any."""

    dtype: Any
    gather_bytes: int

    def upload(self, arrays: Sequence[Ints]) -> list[Tensor]:
        """Copy arrays to the device."""

    def gather(self, x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
        """Select along one axis."""

    def write_slots(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        """Do `cache[slots] = rows`, in place."""


def groups_of(tensors: Sequence[Tensor]) -> list[Group]:
    """Assemble the groups from their uploaded `group_arrays`, less the first."""
    return [Group(*tensors[at : at + 4]) for at in range(0, len(tensors), 4)]


def last_values(cache: Tensor, shape: list[int]) -> Tensor:
    """Return the end of a cache in another shape, without a copy.

    A view with smaller blocks also has a smaller spare block, so it starts inside the cache's own.
    Unlike indexing, `_slice` shares the memory on a device without strided kernels too.
    """
    rows = cache.reshape([-1, math.gcd(math.prod(cache.shape[1:]), math.prod(shape[1:]))])
    count, width = rows.shape
    return rows._slice(count - math.prod(shape) // width, count).reshape(shape)


def split_latent_qkv(qkv: Tensor, options: AttentionOptions) -> list[Tensor]:
    """Return the queries, keys and values of latent attention, each [T, heads, width].

    Each query head has its latent query behind it.
    """
    counts = options.num_heads, options.num_kv_heads, options.num_kv_heads, options.num_heads
    queries, keys, values, latent = (
        part.reshape([qkv.shape[0], count, -1])
        for part, count in zip(paddle.split(qkv, options.qkv_widths, axis=1), counts, strict=True)
    )
    return [paddle.concat([queries, latent], axis=2), keys, values]


class JoinedAttention:
    """Attention over a cache that holds keys and values in one tensor, [slots, *slot_shape].

    The cache starts with one spare block, which takes the rows that write nothing.
    """

    def __init__(self, ops: CacheOps) -> None:
        self._ops = ops

    def allocate(self, shape: CacheShape, num_blocks: int) -> Tensor:
        """Make one layer's cache, on the current device."""
        slots = (1 + num_blocks) * shape.block_size
        return paddle.empty([slots, *slot_shape(shape)], self._ops.dtype)

    def view(self, cache: Tensor, shape: CacheShape, num_blocks: int) -> Tensor:
        """Do the work of `Ops.view_cache`."""
        return last_values(cache, [(1 + num_blocks) * shape.block_size, *slot_shape(shape)])

    def plan(self, layout: BatchLayout, shape: CacheShape) -> Plan:
        """Cut a step into groups that each fit one gather, and upload their index arrays."""
        ops, size = self._ops, shape.block_size
        max_slots = slots_per_gather(ops, shape, ops.gather_bytes)
        groups = gather_groups(layout, size, max_slots, sys.maxsize, padded=True)
        grouped = group_arrays([*groups], lambda slots: slots + size)
        written_slots, places, *tensors = ops.upload([layout.slot_mapping + size, *grouped])
        return Plan(written_slots, places, groups_of(tensors))

    def attend(self, qkv: Tensor, cache: Tensor, plan: Plan, options: AttentionOptions) -> Tensor:
        """Do the work of `Ops.attention`."""
        if options.latent_dim:
            queries, *keys_values = split_latent_qkv(qkv, options)
            fresh, axis, sizes = paddle.concat(keys_values, axis=2), 2, [options.head_dim, -1]
        else:
            heads = qkv.reshape([qkv.shape[0], -1, options.head_dim])
            queries, fresh = paddle.split(heads, [options.num_heads, -1], axis=1)
            axis, sizes = 1, [options.num_kv_heads, -1]
        self._ops.write_slots(cache, plan.written_slots, fresh)
        attended, max_scores = [], self._ops.gather_bytes // 4
        for group in plan.groups:
            keys, values = paddle.split(self._ops.gather(cache, group.slots), sizes, axis)
            own = self._ops.gather(queries, group.rows)
            attended.append(attend_densely(own, keys, values, group, options, max_scores))
        joined = attended[0] if len(attended) == 1 else paddle.concat(attended)
        return self._ops.gather(joined, plan.places)


def attend_densely(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    group: Group,
    options: AttentionOptions,
    max_scores: int,
) -> Tensor:
    """Attend one group's queries over its gathered keys and values.

    The G query heads that share a key head count as more rows, since not every matmul broadcasts.

    A prefill goes in runs of rows, each with about `max_scores` scores. The last run sees the most
    keys and goes first, so that the others fit into its buffers.
    """
    (batch, count), length = group.positions.shape, group.columns.shape[0]
    kv_heads, dim = options.num_kv_heads, queries.shape[2]
    if options.latent_dim:
        keys = paddle.concat([keys, values], axis=2)
    keys, values = (
        part.reshape([batch, length, kv_heads, -1]).transpose([0, 2, 1, 3])
        for part in (keys.astype("float32"), values)
    )
    queries = queries.astype("float32").reshape([batch, count, kv_heads, -1, dim])
    run, attended = max(1, max_scores // (length * options.num_heads)), []
    for end in range(count, 0, -run):
        start, seen = max(0, end - run), length - count + end
        grouped = queries[:, start:end].transpose([0, 2, 3, 1, 4])  # [B, key heads, G, Q, dim]
        scores = paddle.matmul(grouped.flatten(2, 3), keys[:, :, :seen], transpose_y=True)
        distances = group.positions[:, start:end].unsqueeze(2) - group.columns[:seen]
        unseen = distances < 0
        if options.sliding_window and options.sliding_window < seen:
            unseen = unseen.logical_or(distances >= options.sliding_window)
        bias = (unseen.astype("float32") * _UNSEEN).reshape([batch, 1, 1, end - start, seen])
        scores = scores.reshape([*grouped.shape[:4], seen]) * options.scale
        weights = _softmax(scores, bias, options).astype(values.dtype).flatten(2, 3)
        out = paddle.matmul(weights, values[:, :, :seen]).reshape([*grouped.shape[:4], -1])
        attended.append(out.transpose([0, 3, 1, 2, 4]).reshape([batch * (end - start), -1]))
    return attended[0] if len(attended) == 1 else paddle.concat(attended[::-1])


def _softmax(scores: Tensor, bias: Tensor, options: AttentionOptions) -> Tensor:
    """The weights of scaled scores [B, key heads, G, Q, L], of which `bias` hides some."""
    if (cap := options.soft_cap) is not None:
        scores = paddle.tanh(scores / cap) * cap
    if options.sinks is None:
        return paddle.nn.functional.softmax(scores + bias)
    sinks = options.sinks.values.reshape([1, *scores.shape[1:3], 1, 1])
    with_sinks = paddle.concat([scores + bias, sinks.expand([*scores.shape[:4], 1])], axis=4)
    # Paddle's softmax gives no weight below exp(-64), and a large sink leaves less.
    terms = (with_sinks - with_sinks.max(4, keepdim=True)).exp()
    return terms[..., :-1] / terms.sum(4, keepdim=True)
