"""Staging decode steps for graphs over separate key and value caches."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fd_backends.contract import BatchLayout, CacheShape, Ints, StagedStep
from fd_backends.kernels import StepFacts
from fd_backends.ops.paddle.fused.attention.split_cache import (
    SplitCacheOps,
    SplitPlan,
    behind_spare_block,
)
from fd_backends.ops.paddle.fused.attention.step_parts import StepPart, cache_rows, rounded_up
from fd_backends.ops.paddle.fused.graphs import PaddleGraphs, context_of


class SplitCacheGraphs(PaddleGraphs):
    """Stages decode steps for a cache that holds keys and values in separate tensors.

    `most_slots` takes a step's facts, its rows and its slots. It returns the slots that the step's
    graph must have room for, or None to run the step without a graph.
    """

    def __init__(
        self,
        ops: SplitCacheOps,
        shape: CacheShape,
        most_slots: Callable[[StepFacts, int, int], int | None],
    ) -> None:
        super().__init__(ops, shape)
        self._heads_first = ops.heads_first
        self._most_slots = most_slots
        self._parts: dict[tuple[int, ...], StepPart] = {}

    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep | None:
        if ((layout.positions == 0) != (layout.slot_mapping < 0)).any():
            return None  # A row that neither decodes nor pads needs the prefill's kernel.
        rows, shape = len(layout.positions), self._shape
        facts = StepFacts(shape=shape, longest=context_of(layout), decode_only=True)
        if (slots := self._most_slots(facts, rows, rounded_up(int(layout.seq_lens.sum())))) is None:
            return None
        key, layout = (rows, facts.longest, slots), behind_spare_block(layout, shape.block_size)
        written = cache_rows(layout.slot_mapping, shape, self._heads_first)
        positions, written_rows = self._static(key, [layout.positions, written])
        if part := self._parts.get(key):
            part.refresh(layout, self._ops._overwrite)
        else:
            part = self._parts[key] = StepPart(self._ops.upload, layout, facts, slots)
        plan = SplitPlan(written_rows, {"decode": part})
        return StagedStep(key, positions, plan, self._ops.upload(arrays))

    def close(self) -> None:
        super().close()
        self._parts.clear()
