"""`FusedPaddleOps`: Paddle's fused kernels, each tried on the device before it is trusted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import paddle

from fd_backends.contract import Tensor, Weight
from fd_backends.kernels import kernel, kernels_of
from fd_backends.ops.paddle.fused.layers import FusedLayers
from fd_backends.ops.paddle.portable.ops import PaddleOps


class FusedPaddleOps(PaddleOps):
    """`PaddleOps` with Paddle's fused norm, SwiGLU and RoPE.

    Each is a declared kernel: one that is missing or disagrees with the portable op is given up
    with a warning, and stands in `replaced`.
    """

    def __init__(self, device: str, dtype: str) -> None:
        super().__init__(device, dtype)
        self._layers = FusedLayers()
        [falls_back] = paddle.get_flags("FLAGS_enable_api_kernel_fallback").values()
        on_cpu = self._device.is_host or (falls_back and isinstance(self.place, paddle.CustomPlace))
        if on_cpu and not paddle.base.core.supports_avx512f():  # It would end the process.
            kernels_of(self).give_up("fused_rms_norm", "Paddle's CPU kernel needs AVX-512")

    @cached_property
    def replaced(self) -> Mapping[str, str]:  # type: ignore[override]
        """By op, the kernel that was given up at start-up and why.

        Reading it runs the self-tests, which otherwise wait until a subclass's constructor has
        ended.
        """
        vars(self)["replaced"] = {}
        kernels_of(self).self_test()
        return dict(vars(self)["replaced"])

    @kernel("fused_rms_norm", optional=True)
    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        return self._layers.add_rms_norm(x, residual, weight, eps)

    @kernel("swiglu", optional=True)
    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return self._layers.gated_silu(gate_up)

    @kernel("fused_rotary_position_embedding", op="rope", optional=True)
    def _rotate(
        self, queries: Tensor, keys: Tensor, angles: Tensor, interleaved: bool
    ) -> Sequence[Tensor]:
        return self._layers.rotate(queries, keys, angles, interleaved)

    def release_memory(self) -> None:
        self._layers.release_memory()
        super().release_memory()
