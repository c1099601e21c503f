"""What is particular to XPU3.

It has no bit shifts, and no bfloat16 top-k or sort. The portable sampler needs neither.
"""

from __future__ import annotations

import os
from functools import cached_property
from typing import Final

import paddle
from paddle.incubate.nn import functional as incubating

from fd_backends.contract import PLAIN_EXPERTS, ExpertOptions, Tensor, Weight, honours
from fd_backends.kernels import Limits, kernel, kernels_of
from fd_backends.ops import FlashPaddleOps, ScaleConvention, WeightOnlyKernel, physical_index
from fd_backends_xpu import VISIBLE_DEVICES
from fd_backends_xpu.cache_writes import CacheWrite, fastest_write

# Each declared kernel, and the name under which Paddle 3.3 launches it.
_LAUNCHED: Final = {
    "fused_rms_norm": "fused_rms_norm_quant",
    "swiglu": "swiglu",
    "fused_rotary_position_embedding": "fused_rotary_position_embedding",
    "weight_only_linear for int8": "weight_only_linear",
    "batched_gemm": "batched_gemm",
}
_PLAIN_NORMS: Final = ("fused_rms_norm_ext", "rms_norm")
# Paddle hands the scales to a closed library. Other callers of that give it each row's largest
# weight, and none shows whether that may be negative.
_SCALE_CONVENTIONS: Final = tuple(
    ScaleConvention(factor, signed) for factor in (127, 1) for signed in (True, False)
)


class XpuOps(FlashPaddleOps):
    """The ops of the `xpu` backend.

    The stock wheel has no paged kernel for XPU3, so decoding gathers its keys and calls flash
    attention.
    """

    flash_lengths_on_host = True
    casts_fp8 = False
    routes_on_host = True
    weight_only = WeightOnlyKernel(
        codes=("int8",), group_sizes=(0,), float32_scales=True, scale_conventions=_SCALE_CONVENTIONS
    )

    def __init__(self, device: str, dtype: str, *, emulated: bool = False) -> None:
        if dtype == "float32" and not emulated:  # Products would otherwise round to TF32.
            os.environ.setdefault("XPU_PADDLE_FC_FLOAT", "1")
        # No graphs: flash attention reads its lengths on the host, where a capture freezes them.
        super().__init__(device, dtype, emulated=emulated)
        self._emulated = emulated
        for name, launched in _LAUNCHED.items():
            if not self._has_kernel(launched):
                cause = f"this build has no {launched} for XPU3, and would run it on the CPU"
                kernels_of(self).give_up(name, cause)
        self._plain_norm = next(filter(self._has_kernel, _PLAIN_NORMS), None)
        if emulated or not self._plain_norm:  # Paddle's CPU has neither.
            kernels_of(self).leave_out("rms_norm")

    def _has_kernel(self, name: str) -> bool:
        """A missing kernel runs on the CPU in silence, so no self-test would notice it."""
        core = paddle.base.core
        return self._emulated or bool(
            core.get_xpu_device_op_support_types(name, core.XPUVersion.XPU3)
        )

    @kernel("rms_norm", optional=True)
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        """The second choice, for a build without the norm that also adds the residual."""
        if kernels_of(self).uses("fused_rms_norm"):
            return NotImplemented  # type: ignore[no-any-return]
        total = x if residual is None else x + residual
        if self._plain_norm == "fused_rms_norm_ext":
            return incubating.fused_rms_norm_ext(total, weight.values, eps)[0], total
        return paddle.nn.functional.rms_norm(total, total.shape[1:], weight.values, eps)[0], total

    @kernel("batched_gemm", Limits(dtypes=("bfloat16", "float32")), optional=True)
    @honours("gate_activation", "clamped_swiglu", "expert_bias")
    def apply_experts(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        options: ExpertOptions = PLAIN_EXPERTS,
    ) -> Tensor:
        return self.apply_grouped_experts(x, ids, weights, gate_up, down, options)

    def device_memory(self) -> tuple[int, int]:
        """Return the card's free and total bytes.

        Paddle's public calls would pass the visible index on to a library that counts all.
        """
        core, card = paddle.base.core, physical_index(VISIBLE_DEVICES, self.place.get_device_id())
        total = core.get_xpu_device_total_memory(card)
        return total - core.get_xpu_device_used_memory(card), total

    @cached_property
    def _write(self) -> CacheWrite:
        return fastest_write(self, self._has_kernel, small=self._emulated)

    def warm_up(self) -> None:
        self._write  # noqa: B018  Choosing it takes a moment, which no request should wait for.

    def write_slots(self, cache: Tensor, slots: Tensor, rows: Tensor) -> None:
        self._write(cache, slots, rows)
