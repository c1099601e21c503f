"""What is particular to NVIDIA on Paddle."""

from __future__ import annotations

import paddle

from fd_backends.contract import RunnerOptions
from fd_backends.ops import FusedPaddleOps


class CudaPaddleOps(FusedPaddleOps):
    def __init__(self, device: str, options: RunnerOptions) -> None:
        if options.dtype == "float32":  # Products would otherwise round to TF32.
            paddle.base.core.set_cublas_switch(False)
        super().__init__(device, options.dtype, graphs=not options.enforce_eager)

    def device_memory(self) -> tuple[int, int]:
        free, total = paddle.cuda.mem_get_info(self.place.get_device_id())
        return free, total
