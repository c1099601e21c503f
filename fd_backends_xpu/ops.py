"""What is particular to XPU3.

It has no bit shifts, and no bfloat16 top-k or sort. The portable sampler needs neither.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import paddle

from fd_backends.contract import Ints, Tensor
from fd_backends.ops import FusedPaddleOps, physical_index
from fd_backends_xpu.plugin import VISIBLE_DEVICES


class XpuOps(FusedPaddleOps):
    def __init__(self, device: str, dtype: str) -> None:
        if dtype == "float32" and device != "cpu":  # Products would otherwise round to TF32.
            os.environ.setdefault("XPU_PADDLE_FC_FLOAT", "1")
        # No graphs: each kernel that can write the cache waits for the stream that a capture needs.
        super().__init__(device, dtype)

    def device_memory(self) -> tuple[int, int]:
        """Paddle's public calls would pass the visible index on to a library that counts all."""
        core, card = paddle.base.core, physical_index(VISIBLE_DEVICES, self.place.get_device_id())
        total = core.get_xpu_device_total_memory(card)
        return total - core.get_xpu_device_used_memory(card), total

    def write_slots(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        """`scatter_` takes only float32 here, and copies the whole cache."""
        paddle.index_put_(cache, (slots,), rows)

    def flash_bounds(self, bounds: Sequence[Ints]) -> list[Tensor]:
        """The kernel reads them on the host, and would wait to fetch them in every layer."""
        return [paddle.to_tensor(array, place=paddle.CPUPlace()) for array in bounds]
