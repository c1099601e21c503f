"""What is particular to MetaX, whose plugin recompiles Paddle's CUDA kernels."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import paddle

from fd_backends.contract import AttentionOptions, Ints, RunnerOptions, Tensor
from fd_backends.kernels import Limits, kernel
from fd_backends.ops import (
    FlashPaddleOps,
    Heads,
    SplitCache,
    StepPart,
    WeightOnlyKernel,
    physical_index,
)
from fd_backends_metax import VISIBLE_DEVICES

logger = logging.getLogger(__name__)

# The kernel's source states no sizes. These are the ones that FastDeploy runs it with.
_PAGED_LIMITS = Limits(
    dtypes=("bfloat16", "float16"), block_sizes=(64,), head_dims=(64, 128), sliding_window=False
)


def _lengths_and_tables(part: StepPart) -> list[Ints]:
    return [part.layout.seq_lens, part.block_tables()]


class MetaxOps(FlashPaddleOps):
    """The ops of the `metax` backend, which decode with the paged kernel of MetaX's plugin."""

    flash_ignores_scale = True
    prefers_gather = True
    weight_only = WeightOnlyKernel(
        dtypes=("bfloat16",),  # It is registered for float16 too, but reads that as bfloat16.
        group_sizes=(0, 128, 64),  # FastDeploy runs it only with whole rows.
        doubtful_in_graphs=("int4",),  # That branch launches on the default stream.
    )

    def __init__(self, device: str, options: RunnerOptions, *, simulated: bool) -> None:
        if options.dtype == "float32" and not simulated:  # Products would otherwise round to TF32.
            paddle.base.core.set_cublas_switch(False)
        graphs = not options.enforce_eager
        super().__init__(device, options.dtype, graphs=graphs, emulated=simulated)
        self._index = options.device
        self._asks_driver = not simulated
        self._has_custom_ops = simulated

    @kernel("flash_attn_kvcache", _PAGED_LIMITS, op="attention")
    def attend_decode(
        self, heads: Heads, cache: SplitCache, part: StepPart, options: AttentionOptions
    ) -> Tensor:
        if not self._has_custom_ops:  # If that fails, the self-test gives the kernel up.
            _register_custom_ops()
            self._has_custom_ops = True
        lengths, tables = part.uploaded(_lengths_and_tables)
        out, _ = self.calls.flash_attn_kvcache(
            self.with_scale(heads.queries, options).unsqueeze(1),
            *cache.paged(),
            None,  # The new keys are in the cache already,
            None,  # and so are the values.
            lengths,
            None,  # The rotary cosines
            None,  # and sines, since the heads have been rotated.
            None,  # cache_batch_idx
            tables,
            True,  # causal
            False,  # is_rotary_interleaved
            1,  # num_splits
            0.0,  # dropout
            False,  # return_softmax
        )
        return out.flatten(1)

    def device_memory(self) -> tuple[int, int]:
        """Ask MetaX's management library for the free and total bytes, which Paddle cannot tell."""
        try:
            return _driver_memory(self._index) if self._asks_driver else super().device_memory()
        except ImportError:
            logger.warning(
                "pymxsml is not installed (its wheel is in MACA's share/mxsml), so the cache is "
                "sized as if no other process used the device"
            )
            self._asks_driver = False
            return super().device_memory()


def _register_custom_ops() -> None:
    """Paddle loads the plugin's device when it is imported, but not the plugin's own ops."""
    from paddle.utils.cpp_extension import extension_utils

    for library in sorted(Path(os.environ["CUSTOM_DEVICE_ROOT"]).glob("*.so")):
        extension_utils.load_op_meta_info_and_register_op(str(library))


def _driver_memory(index: int) -> tuple[int, int]:
    import pymxsml

    pymxsml.mxSmlInit()
    memory = pymxsml.mxSmlGetMemoryInfo(physical_index(VISIBLE_DEVICES, index))
    return 1024 * (memory.vramTotal - memory.vramUse), 1024 * memory.vramTotal
