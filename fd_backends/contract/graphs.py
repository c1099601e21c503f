"""`Graphs`: what a device supplies so that the shared runner can replay its decode steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from fd_backends.contract.arrays import Ints, Tensor
from fd_backends.contract.step import BatchLayout


class StagedStep(NamedTuple):
    """A decode step's inputs, on the device."""

    key: Hashable
    """Steps with one key have their positions and plans at the same addresses, in one shape."""
    positions: Tensor
    plan: Any
    """For `Ops.attention`. Whatever differs between steps with one key must lie in its tensors."""
    tensors: list[Tensor]
    """The other arrays, at any address."""


class Graphs(ABC):
    """Records decode steps on a device and replays them, as CUDA graphs do.

    It supplies the static buffers and the recording. The runner pads steps and keeps the graphs.
    """

    takes_drafts: bool = False
    """Whether a step that verifies drafts may be staged, with each row as a sequence of its own.

    Such rows share a block table, and read slots that the rows before them write in the same step.
    So set it only if every row's key and value are in the cache before any row attends.
    """
    takes_groups: bool = False
    """Whether a recording may also use the plans that other objects of this class have staged.

    A model whose layers differ in their caches gets one object for each plan. All of them stage a
    step, and the first one captures it. That suits any graph which reads its inputs by address.
    Without it, layers with different windows share a block table, which keeps what any needs.
    """

    @abstractmethod
    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep | None:
        """Upload a decode step's inputs into buffers whose addresses stay the same.

        This is `Ops.upload_step`, for a layout with one row per sequence.

        The copy takes effect after the ops called so far, and need not block. None declines the
        step, which then runs without a graph. A row at position 0 with the slot -1 is padding, and
        its result is never read.
        """

    @abstractmethod
    def capture(
        self, forward: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Callable[[Tensor], Tensor]:
        """Record the ops of `forward(ids)`, which may be called repeatedly. Return their replay.

        A replay takes other ids, and its result stays valid until any graph is next replayed. Make
        one recording: steps that need different launches must have different keys.
        """

    def variants(self, step: StagedStep) -> Iterator[StagedStep]:
        """Yield a staged step of padding once for each graph that warming up should capture.

        Override it if one batch size has several keys. Each is run before the next is asked for.
        """
        yield step

    def close(self) -> None:
        """Release what dropping the replays does not."""
