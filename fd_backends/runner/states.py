"""The runner's side of recurrent state: each layer's slots, and the plans of replayed steps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fd_backends.contract import Ints, Ops, States, StateSlots, StateStager
from fd_backends.models import StateSpec
from fd_backends.runner.padding import padded


def slot_bytes(specs: Sequence[StateSpec | None]) -> int:
    """Return the memory that one slot takes over these layers."""
    return sum(4 * math.prod(shape) for spec in specs if spec for shape in spec.shapes)


def allocate_states(
    ops: Ops, specs: Sequence[StateSpec | None], num_slots: int
) -> dict[int, tuple[States, ...]]:
    """Make room for the states of each layer that has any, by the layer's number."""
    return {
        layer: tuple(ops.allocate_states(shape, num_slots) for shape in spec.shapes)
        for layer, spec in enumerate(specs)
        if spec
    }


class StagedStates:
    """Keeps the state slots of a step that a graph will run, where the graph finds them."""

    def __init__(self, stager: StateStager) -> None:
        self._stager = stager
        self._staged: tuple[Ints, StateSlots]
        self.plan: Any = None
        """For the ops of the step that was staged last."""

    def stage(self, query_starts: Ints, slots: StateSlots | None, rows: int) -> bool:
        """Pad a step to `rows` rows and as many sequences, and tell whether the ops took it.

        Each padding row is a sequence that reads and writes no slot. Drafts stay in their own
        sequence, so the last sequences may have no rows. Without `slots`, all rows are padding.
        """
        slots = slots or StateSlots(read=query_starts[:0], write=query_starts[:0])
        added = np.arange(1, rows + 2 - len(query_starts), dtype=np.int32)
        self._staged = (
            np.concatenate([query_starts, np.minimum(query_starts[-1] + added, rows)]),
            StateSlots(read=padded(slots.read, rows, -1), write=padded(slots.write, rows, -1)),
        )
        self.plan = self._stager(*self._staged)
        return self.plan is not None

    @contextlib.contextmanager
    def without_writes(self) -> Iterator[None]:
        """Let the staged step run any number of times, as a capture may, and advance no state."""
        query_starts, slots = self._staged
        nowhere = np.full_like(slots.write, -1)
        self.plan = self._stager(query_starts, StateSlots(read=slots.read, write=nowhere))
        yield
        self.plan = self._stager(query_starts, slots)
