"""Decode steps as Paddle graphs: one for each batch size and power of two of context."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import paddle
from paddle.device.cuda import graphs

from fd_backends.contract import (
    BackendUnavailableError,
    BatchLayout,
    CacheShape,
    Graphs,
    Ints,
    Tensor,
)
from fd_backends.ops.paddle.portable.ops import PaddleOps

_LEAST_CONTEXT: Final = 128


def context_of(layout: BatchLayout) -> int:
    """Return the power of two of positions that a step's graph is made for."""
    return max(_LEAST_CONTEXT, 1 << int(layout.positions.max()).bit_length())


class PaddleGraphs(Graphs):
    """Captures and replays Paddle graphs. A subclass stages the steps for its cache layout."""

    takes_groups = True

    def __init__(self, ops: PaddleOps, shape: CacheShape) -> None:
        if not graphs.is_cuda_graph_supported():
            raise NotImplementedError("this build of Paddle captures no graphs")
        self._ops = ops
        self._shape = shape
        self._pool = graphs.CoreCUDAGraph.gen_new_memory_pool_id()
        self._buffers: dict[tuple[int, ...], list[Tensor]] = {}
        self._graphs: list[Any] = []

    def _static(self, key: tuple[int, ...], arrays: Sequence[Ints]) -> list[Tensor]:
        """The arrays on the device, in the same tensors for every step with this key."""
        if buffers := self._buffers.get(key):
            self._ops._overwrite(buffers, arrays)
        else:
            buffers = self._buffers[key] = self._ops.upload(arrays)
        return buffers

    def capture(
        self, forward: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Callable[[Tensor], Tensor]:
        static = ids.clone()
        forward(static)  # Libraries set themselves up outside the recording.
        paddle.device.synchronize(self._ops.place)
        graph = graphs.CUDAGraph(self._ops.place, pool_id=self._pool)
        try:
            graph.capture_begin()
            try:
                result = forward(static)
            finally:
                graph.capture_end()
        except Exception as error:
            if paddle.base.core.is_cuda_graph_capturing():  # Every later allocation would raise.
                raise BackendUnavailableError(
                    f"capturing a graph failed and left Paddle unusable in this process ({error}); "
                    "start again with enforce_eager"
                ) from error
            raise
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
