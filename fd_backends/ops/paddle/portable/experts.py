"""The experts' product in Paddle, whose stock wheels have no fused kernel for it.

A pair is one row with one of its experts. A schedule brings the pairs to their experts' weights,
and the step's size decides which schedule moves the fewest bytes:

| Step | Schedule | Reads |
|---|---|---|
| A few rows | `_CopyPerPair` | Each chosen expert three times |
| Up to the size of the largest graph | `_AllRows` | Every expert once |
| Larger, or on a device without graphs | `_Sorted` | Each expert in use once, after a wait |

`_Joined` does the work of the first two with a kernel that multiplies only by single matrices.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import paddle

from fd_backends.contract import ExpertOptions, Tensor
from fd_backends.contract.ops import Upload
from fd_backends.ops.paddle.portable.constants import Constants
from fd_backends.ops.paddle.portable.expert_stacks import Gather, Stack, leading
from fd_backends.runner.decode_graphs import MAX_ROWS

Activation = Callable[[Tensor], Tensor]
"""[rows, 2I] -> [rows, I]"""


def expert_activation(options: ExpertOptions, gated_silu: Activation) -> Activation:
    """The function between an expert's two products."""
    clamp, functional = options.clamped_swiglu, paddle.nn.functional

    def other(gate_up: Tensor) -> Tensor:
        gate, up = paddle.split(gate_up.astype("float32"), 2, axis=1)
        if clamp is None:
            return (functional.gelu(gate, approximate=True) * up).astype(gate_up.dtype)
        gate, up = gate.clip(max=clamp.limit), up.clip(-clamp.limit, clamp.limit)
        return ((up + 1) * gate * functional.sigmoid(gate * clamp.alpha)).astype(gate_up.dtype)

    return gated_silu if clamp is None and options.gate_activation == "silu" else other


def _weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """Sum each row's results [T * K, hidden] by its float32 weights [T, K]."""
    each = results.reshape([*weights.shape, -1]).astype("float32")
    return (each * weights.unsqueeze(2)).sum(1).astype(results.dtype)


@dataclass(frozen=True, slots=True)
class _Step:
    """One call's routing, and what a schedule needs of the device."""

    ids: Tensor
    weights: Tensor
    num_experts: int
    gather: Gather
    upload: Upload
    constants: Constants

    def multiples(self, count: int, of: int) -> Tensor:
        """The column [count, 1] of 0, `of`, 2 * `of` and so on."""
        return self.constants.get(
            (count, of), lambda: np.arange(count, dtype=np.int32)[:, None] * np.int32(of)
        )


class _Schedule(Protocol):
    """One way through both projections. Between them, the rows stand in an order of its own."""

    def gate_up(self, x: Tensor, stack: Stack) -> Tensor:
        """[T, hidden] -> [rows, 2I]"""

    def experts(self) -> Tensor:
        """The expert of each of those rows."""

    def down(self, inner: Tensor, stack: Stack) -> Tensor:
        """[rows, I] -> [T, hidden], as the weighted sum over each row's experts."""


class _CopyPerPair(_Schedule):
    """Multiplies each pair by a copy of its expert."""

    def __init__(self, step: _Step) -> None:
        self._step = step

    def gate_up(self, x: Tensor, stack: Stack) -> Tensor:
        pairs = x.unsqueeze(1).expand([*self._step.ids.shape, -1]).reshape([-1, 1, x.shape[1]])
        return stack.take(self.experts()).each(pairs).flatten(0, 1)

    def experts(self) -> Tensor:
        return self._step.ids.flatten()

    def down(self, inner: Tensor, stack: Stack) -> Tensor:
        results = stack.take(self.experts()).each(inner.unsqueeze(1))
        return _weighted_sum(results.flatten(0, 1), self._step.weights)


class _AllRows(_Schedule):
    """Runs every expert on every row, and picks the chosen results afterwards."""

    def __init__(self, step: _Step) -> None:
        self._step, self._rows = step, step.ids.shape[0]

    def gate_up(self, x: Tensor, stack: Stack) -> Tensor:
        return stack.each(x.unsqueeze(0).expand([stack.count, -1, -1])).flatten(0, 1)

    def experts(self) -> Tensor:
        return self._step.multiples(self._step.num_experts, 1).expand([-1, self._rows]).flatten()

    def down(self, inner: Tensor, stack: Stack) -> Tensor:
        step = self._step
        results = stack.each(inner.reshape([stack.count, self._rows, -1])).flatten(0, 1)
        places = step.ids * self._rows + step.multiples(self._rows, 1)
        return _weighted_sum(step.gather(results, places.flatten()), step.weights)


class _Joined(_Schedule):
    """Runs all experts, or a copy for each pair, on every row, as one matrix for each projection.

    The second product also sums over the experts. So the inner values take the routing weights, and
    are 0 for an expert that the row has not chosen.
    """

    def __init__(self, step: _Step, *, copies: bool) -> None:
        rows, top_k = step.ids.shape
        self._step, self._copies = step, copies
        self._places: Tensor | None = None  # One row has chosen all of its copies.
        if not copies:
            self._places = (step.ids + step.multiples(rows, step.num_experts)).flatten()
        elif rows > 1:
            pairs = np.arange(rows * top_k, dtype=np.int32)
            self._places = step.constants.get(
                ("own copies", rows, top_k), lambda: pairs // top_k * len(pairs) + pairs
            )

    def _joinable(self, stack: Stack) -> Stack:
        return stack.take(self.experts()) if self._copies else stack

    def gate_up(self, x: Tensor, stack: Stack) -> Tensor:
        results = self._joinable(stack).joined(x)
        return results if self._places is None else self._step.gather(results, self._places)

    def experts(self) -> Tensor:
        return self._step.ids.flatten()

    def down(self, inner: Tensor, stack: Stack) -> Tensor:
        stack, weights = self._joinable(stack), self._step.weights
        inner = (inner.astype("float32") * weights.reshape([-1, 1])).astype(inner.dtype)
        if self._places is None:
            return stack.joined(inner)
        spread = paddle.zeros([weights.shape[0] * stack.count, inner.shape[1]], inner.dtype)
        return stack.joined(paddle.scatter_(spread, self._places, inner))


class _Sorted(_Schedule):
    """Reads the routing on the host, and gives each expert just its own rows."""

    def __init__(self, step: _Step) -> None:
        ids = step.ids.numpy().ravel()
        order = np.argsort(ids, kind="stable")
        arrays = order // step.ids.shape[1], np.argsort(order), ids[order]
        [packed] = step.upload([np.stack(arrays).astype(np.int32)])  # One copy for all three.
        self._sources, self._places, self._experts = (
            leading(packed, row, row + 1).flatten() for row in range(3)
        )
        self._step, self._sizes = step, np.bincount(ids, minlength=step.num_experts).tolist()

    def gate_up(self, x: Tensor, stack: Stack) -> Tensor:
        return stack.grouped(self._step.gather(x, self._sources), self._sizes, self._experts)

    def experts(self) -> Tensor:
        return self._experts

    def down(self, inner: Tensor, stack: Stack) -> Tensor:
        results = stack.grouped(inner, self._sizes, self._experts)
        return _weighted_sum(self._step.gather(results, self._places), self._step.weights)


class Experts:
    """Does the work of `Ops.apply_experts`, for weights in any format.

    With `may_wait`, even a decode step reads its routing on the host.
    """

    def __init__(self, gather: Gather, upload: Upload, *, may_wait: bool) -> None:
        self._gather, self._upload, self._may_wait = gather, upload, may_wait
        self._constants = Constants(upload)
        self._decode_steps: list[Callable[[], Tensor]] | None = None

    def apply(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Stack,
        down: Stack,
        activation: Activation,
    ) -> Tensor:
        """Pass the rows through their experts. Only here do the biases and the activation apply."""
        if self._decode_steps is not None and not self._may_wait:
            self._note_decode_steps(x, ids, weights, gate_up, down, activation)
        step = _Step(ids, weights, down.count, self._gather, self._upload, self._constants)
        schedule = self._schedule(step, gate_up, down)
        inner = schedule.gate_up(x, gate_up)
        if gate_up.bias is not None:
            inner = inner + self._biases(gate_up, schedule.experts())
        out = schedule.down(activation(inner), down)
        if down.bias is not None:
            out = out + _weighted_sum(self._biases(down, ids.flatten()), weights)
        return out

    def _biases(self, stack: Stack, experts: Tensor) -> Tensor:
        assert stack.bias is not None
        return self._gather(stack.bias.reshape([stack.count, -1]), experts)

    def _schedule(self, step: _Step, gate_up: Stack, down: Stack) -> _Schedule:
        rows, top_k = step.ids.shape
        if self._may_wait or rows > MAX_ROWS:
            return _Sorted(step)
        copies = rows <= _max_copying_rows(down, top_k)
        if (gate_up.joins, down.joins) == ("outputs", "inputs"):
            return _Joined(step, copies=copies)
        return _CopyPerPair(step) if copies else _AllRows(step)

    @contextlib.contextmanager
    def noting_decode_steps(self) -> Iterator[list[Callable[[], Tensor]]]:
        """Collect the decode steps that need the most memory, made from the block's last call.

        A larger step takes another schedule, so measuring it says nothing of theirs.
        """
        self._decode_steps = []
        try:
            yield self._decode_steps
        finally:
            self._decode_steps = None

    def _note_decode_steps(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Stack,
        down: Stack,
        activation: Activation,
    ) -> None:
        assert self._decode_steps is not None
        sizes = {min(x.shape[0], n) for n in (_max_copying_rows(down, ids.shape[1]), MAX_ROWS) if n}
        self._decode_steps[:] = [
            partial(self.apply, x[:rows], ids[:rows], weights[:rows], gate_up, down, activation)
            for rows in sizes
        ]


def _max_copying_rows(stack: Stack, top_k: int) -> int:
    """Up to this many rows, copying each pair's expert moves fewer bytes than reading them all."""
    return int(stack.count / (stack.copy_cost * top_k))
