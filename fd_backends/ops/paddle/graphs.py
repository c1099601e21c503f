"""Decode steps as Paddle graphs: one for each batch size and power of two of context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import paddle
from paddle.device.cuda import graphs

from fd_backends.contract import BatchLayout, CacheShape, Graphs, Ints, StagedStep, Tensor
from fd_backends.ops.gather_plan import gather_group
from fd_backends.ops.paddle.attention import plan_arrays, plan_of
from fd_backends.ops.paddle.portable import PaddleOps

_LEAST_CONTEXT: Final = 128


class PaddleGraphs(Graphs):
    """It declines a step that needs more than one gather, whose launches no longer set its pace."""

    def __init__(self, ops: PaddleOps, shape: CacheShape) -> None:
        if not graphs.is_cuda_graph_supported():
            raise NotImplementedError("this build of Paddle captures no graphs")
        self._ops = ops
        self._shape = shape
        self._pool = graphs.CoreCUDAGraph.gen_new_memory_pool_id()
        self._buffers: dict[tuple[int, int], list[Tensor]] = {}
        self._graphs: list[Any] = []

    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep | None:
        rows, block_size = len(layout.positions), self._shape.block_size
        context = max(_LEAST_CONTEXT, 1 << int(layout.positions.max()).bit_length())
        if rows * context > self._ops._gather_slots(self._shape):
            return None
        everyone = np.arange(rows, dtype=np.int32)
        group = gather_group(layout, block_size, everyone, everyone[:, None], context)
        static = [layout.positions, *plan_arrays(layout, [group], block_size)]
        if buffers := self._buffers.get((rows, context)):
            self._ops._overwrite(buffers, static)
        else:
            buffers = self._buffers[rows, context] = self._ops.upload(static)
        return StagedStep(
            (rows, context), buffers[0], plan_of(buffers[1:]), self._ops.upload(arrays)
        )

    def capture(
        self, forward: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Callable[[Tensor], Tensor]:
        static = ids.clone()
        forward(static)  # Libraries set themselves up outside the recording.
        paddle.device.synchronize(self._ops.place)
        graph = graphs.CUDAGraph(self._ops.place, pool_id=self._pool)
        graph.capture_begin()
        try:
            result = forward(static)
        finally:
            graph.capture_end()
        self._graphs.append(graph)

        def replay(ids: Tensor) -> Tensor:
            static.copy_(ids, False)
            graph.replay()
            return result

        return replay

    def close(self) -> None:
        while self._graphs:  # On a custom device, one that is left to its destructor may crash.
            self._graphs.pop().reset()
        self._buffers.clear()
