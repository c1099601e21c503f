"""What is particular to MetaX, whose plugin recompiles Paddle's CUDA kernels."""

from __future__ import annotations

import logging
import math
import os

import paddle

from fd_backends.contract import RunnerOptions, Tensor
from fd_backends.ops import FusedPaddleOps
from fd_backends_metax.plugin import VISIBLE_DEVICES

logger = logging.getLogger(__name__)

_FUSED = ("add_rms_norm", "gated_silu", "rope", "attention")


class MetaxOps(FusedPaddleOps):
    def __init__(self, device: str, options: RunnerOptions, *, simulated: bool) -> None:
        if options.dtype == "float32":  # Products would otherwise round to TF32.
            paddle.base.core.set_cublas_switch(False)
        super().__init__(device, options.dtype, _FUSED, graphs=not options.enforce_eager)
        self._index = options.device
        self._asks_driver = not simulated

    def free_device_bytes(self) -> int:
        """The plugin doesn't tell Paddle what is free, so this asks MetaX's management library."""
        try:
            return _free_bytes(self._index) if self._asks_driver else super().free_device_bytes()
        except ImportError:
            logger.warning(
                "pymxsml is not installed (its wheel is in MACA's share/mxsml), so the cache is "
                "sized as if no other process used the device"
            )
            self._asks_driver = False
            return super().free_device_bytes()

    def flash(
        self, queries: Tensor, keys: Tensor, values: Tensor, bounds: list[Tensor], scale: float
    ) -> Tensor:
        """The kernel ignores its `scale`, and always divides by the root of the head's size."""
        fixed = queries.shape[2] ** -0.5
        if not math.isclose(scale, fixed):
            queries = queries * (scale / fixed)
        return super().flash(queries, keys, values, bounds, fixed)


def _free_bytes(index: int) -> int:
    import pymxsml

    if visible := os.environ.get(VISIBLE_DEVICES):  # The library counts hidden devices too.
        index = int(visible.split(",")[index])
    pymxsml.mxSmlInit()
    memory = pymxsml.mxSmlGetMemoryInfo(index)
    return int(1024 * (memory.vramTotal - memory.vramUse))
