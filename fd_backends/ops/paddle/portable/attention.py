"""Paged attention in Paddle, as dense products over gathered keys and values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, NamedTuple

import paddle

from fd_backends.contract import AttentionOptions, BatchLayout, Ints, Tensor
from fd_backends.ops.gather_plan import HostGroup, group_arrays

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


def plan_arrays(layout: BatchLayout, groups: list[HostGroup], block_size: int) -> list[Ints]:
    """Return the host arrays of a step's `Plan`, ready to be uploaded.

    A cache starts with one spare block, which takes the rows that write nothing.
    """
    grouped = group_arrays(groups, lambda slots: slots + block_size)
    return [layout.slot_mapping + block_size, *grouped]


def plan_of(tensors: list[Tensor]) -> Plan:
    """Assemble a `Plan` from the uploaded `plan_arrays`."""
    starts = range(2, len(tensors), 4)
    return Plan(tensors[0], tensors[1], [Group(*tensors[at : at + 4]) for at in starts])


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
        scores = scores.reshape([*grouped.shape[:4], seen]) * options.scale + bias
        weights = paddle.nn.functional.softmax(scores).astype(values.dtype).flatten(2, 3)
        out = paddle.matmul(weights, values[:, :, :seen]).reshape(grouped.shape)
        attended.append(out.transpose([0, 3, 1, 2, 4]).reshape([batch * (end - start), -1]))
    return attended[0] if len(attended) == 1 else paddle.concat(attended[::-1])
