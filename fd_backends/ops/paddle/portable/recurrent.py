"""How Paddle spells the calls of the portable recurrent ops, and their plans for graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import paddle

from fd_backends.contract import Ints, StateSlots, Tensor
from fd_backends.ops.paddle.portable.device import PaddleDevice
from fd_backends.ops.recurrent import RecurrentOps
from fd_backends.ops.state_plan import StatePlan, rows_to_read, rows_to_write


class PaddleRecurrentOps(RecurrentOps):
    """`RecurrentOps` on Paddle tensors, with only such kernels as XPU3 has."""

    def __init__(
        self,
        gather: Callable[[Tensor, Tensor], Tensor],
        write_slots: Callable[[Tensor, Tensor, Tensor], None],
    ) -> None:
        self._gather = gather
        self._write_slots = write_slots

    def take(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._gather(x, rows)

    def put(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        self._write_slots(x, rows, values)

    def split(self, x: Tensor, sizes: Sequence[int], axis: int) -> Sequence[Tensor]:
        return list(paddle.split(x, [*sizes], axis))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return paddle.concat([*parts], axis)

    def with_zero_row(self, x: Tensor) -> Tensor:
        return paddle.concat([x, paddle.zeros([1, *x.shape[1:]], x.dtype)])

    def permute(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        return x.transpose([*axes])

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return paddle.matmul(a, b)

    def softplus(self, x: Tensor) -> Tensor:
        """XPU3 lists neither `softplus` nor `log1p`."""
        small = (-x.abs()).exp()
        rounded = small + 1
        # The second term restores what adding 1 has rounded away.
        log1p = rounded.log() + (small - (rounded - 1)) / rounded
        return paddle.nn.functional.relu(x) + log1p


class StaticStatePlans:
    """Keeps one plan for each batch size, whose tensors every decode step overwrites."""

    def __init__(self, device: PaddleDevice) -> None:
        self._device = device
        self._plans: dict[int, StatePlan] = {}

    def stage(self, query_starts: Ints, slots: StateSlots) -> StatePlan | None:
        """Do the work of a `StateStager`. Drafts would need rounds that differ between steps."""
        if (np.diff(query_starts) != 1).any():
            return None
        if plan := self._plans.get(rows := len(slots.read)):
            plan.slots = slots
            self._device.overwrite(
                [plan.read, plan.written], [rows_to_read(slots.read), rows_to_write(slots.write)]
            )
        else:
            plan = self._plans[rows] = StatePlan(self._device.upload, query_starts, slots)
        return plan
