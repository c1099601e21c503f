"""Decode steps as replayed graphs: which batch sizes have one, and how a step is padded to one."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from fd_backends.contract import (
    BackendUnavailableError,
    BatchLayout,
    Graphs,
    Ints,
    StagedStep,
    StateSlots,
    Tensor,
)
from fd_backends.runner.graph_check import GraphCheck
from fd_backends.runner.padding import padded
from fd_backends.runner.states import StagedStates

# A larger step keeps the device busy for longer than its launches take.
MAX_ROWS: Final = 512


class ModelOutput(NamedTuple):
    """What a forward pass leaves on the device."""

    hidden: Tensor
    routed: list[Tensor]
    """The expert ids that each layer with experts has chosen."""


Forward = Callable[[Tensor, Tensor, Sequence[Any]], ModelOutput]
"""A model's forward pass, from token ids, positions and the attention plans."""


class GraphFailure(Exception):
    """A graph of the loaded model cannot be captured, or is wrong. No state has advanced."""


def buckets(max_rows: int) -> list[int]:
    """Return the batch sizes that have a graph.

    From 8 rows on, padding is under 8 rows or a quarter.
    """
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 32)]
    return [size for size in sizes if size < max_rows] + [max_rows]


def _padded_layout(layout: BatchLayout, rows: int) -> BatchLayout:
    """A padding row writes nothing and reads slot 0. Rows don't mix, so that may hold anything."""
    return BatchLayout(
        positions=padded(layout.positions, rows, 0),
        slot_mapping=padded(layout.slot_mapping, rows, -1),
        query_starts=np.arange(rows + 1, dtype=np.int32),
        seq_lens=padded(layout.seq_lens, rows, 1),
        block_tables=padded(layout.block_tables, rows, 0),
    )


def _each_row_alone(layout: BatchLayout) -> BatchLayout:
    """Make each row a decoding sequence, which ends at its position and has its owner's blocks."""
    return BatchLayout(
        positions=layout.positions,
        slot_mapping=layout.slot_mapping,
        query_starts=np.arange(len(layout.positions) + 1, dtype=np.int32),
        seq_lens=layout.positions + 1,
        block_tables=np.repeat(layout.block_tables, np.diff(layout.query_starts), axis=0),
    )


class DecodeGraphs:
    """Pads decode steps to a few batch sizes, and keeps a captured graph for each size.

    A graph is captured at its first use, so a step takes the same path with or without warm-up.
    Its first replay on real rows is compared with an eager pass. Warm-up has only padding, whose
    results mean nothing.
    """

    def __init__(
        self,
        graphs: Sequence[Graphs],
        max_rows: int,
        check: GraphCheck,
        states: StagedStates | None = None,
    ) -> None:
        """`graphs` has one object for each attention plan of a step. The first one captures."""
        self._graphs = graphs
        self._check = check
        self._checked: set[Hashable] = set()
        self.states = states
        """For a model with recurrent layers, the plan of the step that is staged."""
        self._buckets = buckets(max_rows)
        self._replays: dict[Hashable, Callable[[Tensor], ModelOutput]] = {}

    def stage(
        self,
        ids: Ints,
        others: Sequence[Ints],
        layouts: Sequence[BatchLayout],
        slots: StateSlots | None = None,
    ) -> list[StagedStep] | None:
        """Pad a step and upload its inputs for each plan. None if no graph runs such a step.

        `others` starts with the sampled rows. A result's tensors are the padded ids, and then the
        others.
        """
        if len(ids) > self._buckets[-1]:
            return None
        if len((first := layouts[0]).positions) > len(first.seq_lens):
            if not (self._graphs[0].takes_drafts and len(others[0]) == len(ids)):
                return None
            layouts = [_each_row_alone(layout) for layout in layouts]
        if ((first.slot_mapping < 0) & (first.positions == 0)).any():
            return None  # The ops could not tell such a row from padding.
        rows = self._buckets[bisect.bisect_left(self._buckets, len(ids))]
        if self.states and not self.states.stage(first.query_starts, slots, rows):
            return None
        arrays, staged = [padded(ids, rows, 0), *others], []
        for graphs, layout in zip(self._graphs, layouts, strict=True):
            if (step := graphs.stage(arrays, _padded_layout(layout, rows))) is None:
                return None
            staged.append(step)
        return staged

    def run(
        self, forward: Forward, ids: Tensor, staged: Sequence[StagedStep], rows: int
    ) -> ModelOutput:
        """Replay `forward(ids, positions, plans)`, capturing it first if its graph is new.

        `rows` of the ids are not padding. The result is valid until the next run. After a
        `GraphFailure`, the step can still run without a graph.
        """
        key = tuple([step.key for step in staged])
        if key in self._checked:
            return self._replays[key](ids)
        with self.states.without_writes() if self.states else contextlib.nullcontext():
            if key not in self._replays:
                with self._trying("capturing a step"):
                    self._replays[key] = self._capture(forward, ids, staged)
            if not rows:
                with self._trying("replaying a step"):
                    return self._replays[key](ids)
            output = self._first_replay(forward, ids, staged, key, rows)
        return self._replays[key](ids) if self.states else output  # Now with its writes.

    def _first_replay(
        self, forward: Forward, ids: Tensor, staged: Sequence[StagedStep], key: Hashable, rows: int
    ) -> ModelOutput:
        plans, about = [step.plan for step in staged], f"a first replay of {rows} rows"
        eager = self._check.download(*forward(ids, staged[0].positions, plans))()
        with self._trying(about):
            output = self._replays[key](ids)
            if difference := self._check.difference(self._check.download(*output)(), eager, rows):
                raise GraphFailure(f"{about} {difference}")
        self._checked.add(key)
        return output

    @contextlib.contextmanager
    def _trying(self, about: str) -> Iterator[None]:
        """Raise `GraphFailure` on every rank if the block fails on any."""
        failure = ""
        try:
            yield
        except BackendUnavailableError:  # The device cannot go on, even without graphs.
            raise
        except GraphFailure as error:
            failure = str(error)
        except Exception as error:  # Frameworks report a failed capture with many exception types.
            failure = f"{about} raised {type(error).__name__}: {' '.join(str(error).split()):.200}"
        if failure := self._check.on_any_rank(failure):
            raise GraphFailure(failure)

    def _capture(
        self, forward: Forward, ids: Tensor, staged: Sequence[StagedStep]
    ) -> Callable[[Tensor], ModelOutput]:
        """A replay returns only the hidden states, so the tensors of expert ids are kept here.

        With `Ops.graphs_refresh_kept_tensors`, each replay writes its own ids into them.
        """
        routed: list[Tensor] = []

        def recorded(ids: Tensor) -> Tensor:
            hidden, routed[:] = forward(ids, staged[0].positions, [step.plan for step in staged])
            return hidden

        replay = self._graphs[0].capture(recorded, ids)
        return lambda ids: ModelOutput(replay(ids), routed)

    def warm_up(self, forward: Forward) -> None:
        """Capture the graph of every batch size, so that no request has to wait for one."""
        none = np.empty(0, np.int32)
        empty = BatchLayout(
            positions=none,
            slot_mapping=none,
            query_starts=np.zeros(1, np.int32),
            seq_lens=none,
            block_tables=np.empty((0, 1), np.int32),
        )
        for rows in reversed(self._buckets):  # Smaller graphs then fit in the largest one's memory.
            if staged := self.stage(np.zeros(rows, np.int32), [], [empty] * len(self._graphs)):
                each = [one.variants(step) for one, step in zip(self._graphs, staged, strict=True)]
                for variant in zip(*each, strict=False):
                    self.run(forward, variant[0].tensors[0], variant, 0)

    def close(self) -> None:
        """Drop the graphs, and release their buffers."""
        self._replays.clear()
        self._checked.clear()
        for graphs in self._graphs:
            graphs.close()
