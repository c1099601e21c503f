"""`PaddleGraphs`: capturing decode steps as Paddle graphs, and replaying them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.device.cuda import graphs

from fd_backends.contract import (
    BackendUnavailableError,
    BatchLayout,
    Graphs,
    Ints,
    StagedStep,
    Tensor,
)
from fd_backends.ops.paddle.fused.attention.staging import DecodeStaging
from fd_backends.ops.paddle.fused.capture_probe import why_no_capture
from fd_backends.ops.paddle.portable.device import PaddleDevice


class PaddleGraphs(Graphs):
    """Captures and replays Paddle graphs. What depends on the cache's layout is in `staging`."""

    takes_groups = True

    def __init__(self, device: PaddleDevice, staging: DecodeStaging) -> None:
        if isinstance(device.place, paddle.CustomPlace) and (cause := why_no_capture(device.name)):
            raise NotImplementedError(cause)
        if not graphs.is_cuda_graph_supported():
            raise NotImplementedError("this build of Paddle captures no graphs")
        self._place = device.place
        self._staging = staging
        self._pool = graphs.CoreCUDAGraph.gen_new_memory_pool_id()
        self._graphs: list[Any] = []

    def stage(self, arrays: Sequence[Ints], layout: BatchLayout) -> StagedStep | None:
        return self._staging.stage(arrays, layout)

    def capture(
        self, forward: Callable[[Tensor], Tensor], ids: Tensor
    ) -> Callable[[Tensor], Tensor]:
        static = ids.clone()
        forward(static)  # Libraries set themselves up outside the recording.
        paddle.device.synchronize(self._place)
        graph = graphs.CUDAGraph(self._place, pool_id=self._pool)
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
        self._staging.close()
