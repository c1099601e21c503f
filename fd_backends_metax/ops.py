"""What is particular to MetaX, whose plugin recompiles Paddle's CUDA kernels."""

from __future__ import annotations

import logging
import math
import os

from fd_backends.contract import RunnerOptions, Tensor
from fd_backends.ops import FusedPaddleOps, physical_index
from fd_backends_metax.plugin import TF32, VISIBLE_DEVICES

logger = logging.getLogger(__name__)


class MetaxOps(FusedPaddleOps):
    def __init__(self, device: str, options: RunnerOptions, *, simulated: bool) -> None:
        if options.dtype == "float32" and os.environ.get(TF32) != "0" and not simulated:
            logger.warning("float32 products round to TF32; set %s=0 before importing Paddle", TF32)
        super().__init__(device, options.dtype, graphs=not options.enforce_eager)
        self._index = options.device
        self._asks_driver = not simulated

    def device_memory(self) -> tuple[int, int]:
        """The plugin doesn't tell Paddle what is free, so this asks MetaX's management library."""
        try:
            return _driver_memory(self._index) if self._asks_driver else super().device_memory()
        except ImportError:
            logger.warning(
                "pymxsml is not installed (its wheel is in MACA's share/mxsml), so the cache is "
                "sized as if no other process used the device"
            )
            self._asks_driver = False
            return super().device_memory()

    def flash(
        self, queries: Tensor, keys: Tensor, values: Tensor, bounds: list[Tensor], scale: float
    ) -> Tensor:
        """The kernel ignores its `scale`, and always divides by the root of the head's size."""
        fixed = queries.shape[2] ** -0.5
        if not math.isclose(scale, fixed):
            queries = queries * (scale / fixed)
        return super().flash(queries, keys, values, bounds, fixed)


def _driver_memory(index: int) -> tuple[int, int]:
    import pymxsml

    pymxsml.mxSmlInit()
    memory = pymxsml.mxSmlGetMemoryInfo(physical_index(VISIBLE_DEVICES, index))
    return 1024 * (memory.vramTotal - memory.vramUse), 1024 * memory.vramTotal
