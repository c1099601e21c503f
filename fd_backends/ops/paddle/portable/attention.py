"""Paged attention in Paddle, as dense products over gathered keys and values."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, NamedTuple, Protocol

import paddle

from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape, Ints, Tensor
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


class JoinedAttention:
    """Attention over a cache [slots, 2 * kv_heads, head_dim], which has the key heads first.

    The cache starts with one spare block, which takes the rows that write nothing.
    """

    def __init__(self, ops: CacheOps) -> None:
        self._ops = ops

    def allocate(self, shape: CacheShape, num_blocks: int) -> Tensor:
        """Make one layer's cache, on the current device."""
        slots = (1 + num_blocks) * shape.block_size
        return paddle.empty([slots, 2 * shape.num_kv_heads, shape.head_dim], self._ops.dtype)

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
        heads = qkv.reshape([qkv.shape[0], -1, options.head_dim])
        queries, fresh = paddle.split(heads, [options.num_heads, -1], axis=1)
        self._ops.write_slots(cache, plan.written_slots, fresh)
        attended, max_scores = [], self._ops.gather_bytes // 4
        for group in plan.groups:
            keys, values = paddle.split(self._ops.gather(cache, group.slots), 2, axis=1)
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
    kv_heads, dim = options.num_kv_heads, options.head_dim
    keys, values = (
        part.reshape([batch, length, kv_heads, dim]).transpose([0, 2, 1, 3])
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
        out = paddle.matmul(weights, values[:, :, :seen]).reshape(grouped.shape)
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
    return paddle.nn.functional.softmax(with_sinks)[..., :-1]
