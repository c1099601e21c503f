"""`DecodeStaging`: a decode step's plan over a split cache, in tensors that a graph can keep."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Final, NamedTuple

from fd_backends.contract import BatchLayout, CacheShape, Ints, StagedStep, Tensor
from fd_backends.kernels import StepFacts
from fd_backends.ops.paddle.fused.attention.split_cache import SplitPlan, behind_spare_block
from fd_backends.ops.paddle.fused.attention.step_parts import (
    StepPart,
    cache_rows,
    padded_slot_count,
)
from fd_backends.ops.paddle.portable.device import PaddleDevice

_MIN_CONTEXT: Final = 128


class _Static(NamedTuple):
    """The tensors that one graph reads, which each of its steps overwrites."""

    positions: Tensor
    written_rows: Tensor
    part: StepPart


class DecodeStaging:
    """Stages decode steps, for one graph per batch size and power of two of context.

    `slot_capacity` takes a step's facts, its rows and its slots. It returns the slots that the
    step's graph must have room for, or None to run the step without a graph.
    """

    def __init__(
        self,
        device: PaddleDevice,
        shape: CacheShape,
        slot_capacity: Callable[[StepFacts, int, int], int | None],
        *,
        heads_first: bool,
    ) -> None:
        self._device = device
        self._shape = shape
        self._slot_capacity = slot_capacity
        self._heads_first = heads_first
        self._static: dict[tuple[int, ...], _Static] = {}

    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep | None:
        """Do the work of `Graphs.stage`."""
        if ((layout.positions == 0) != (layout.slot_mapping < 0)).any():
            return None  # A row that neither decodes nor pads needs the prefill's kernel.
        rows, shape, device = len(layout.positions), self._shape, self._device
        context = max(_MIN_CONTEXT, 1 << int(layout.positions.max()).bit_length())
        facts = StepFacts(shape=shape, longest=context, decode_only=True)
        slots = self._slot_capacity(facts, rows, padded_slot_count(int(layout.seq_lens.sum())))
        if slots is None:
            return None
        key, layout = (rows, context, slots), behind_spare_block(layout, shape.block_size)
        inputs = [layout.positions, cache_rows(layout.slot_mapping, shape, self._heads_first)]
        if static := self._static.get(key):
            device.overwrite([static.positions, static.written_rows], inputs)
            static.part.refresh(layout, device.overwrite)
        else:
            positions, written_rows = device.upload(inputs)
            part = StepPart(device.upload, layout, facts, slots)
            static = self._static[key] = _Static(positions, written_rows, part)
        plan = SplitPlan(static.written_rows, {"decode": static.part})
        return StagedStep(key, static.positions, plan, device.upload(arrays))

    def close(self) -> None:
        """Drop every graph's tensors."""
        self._static.clear()
