"""`FusedPaddleOps`: Paddle's fused kernels, each tried on the device before it is trusted."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import paddle
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional

from fd_backends.contract import Tensor, Weight
from fd_backends.kernels import kernel, kernels_of
from fd_backends.ops.paddle.portable.ops import PaddleOps


class FusedPaddleOps(PaddleOps):
    """`PaddleOps` with Paddle's fused norm, SwiGLU and RoPE.

    Each is a declared kernel: one that is missing or disagrees with the portable op is given up
    with a warning, and stands in `replaced`.
    """

    def __init__(self, device: str, dtype: str) -> None:
        super().__init__(device, dtype)
        self._tables: tuple[Tensor, bool, list[Tensor]] | None = None
        [falls_back] = paddle.get_flags("FLAGS_enable_api_kernel_fallback").values()
        on_cpu = self._on_host or (falls_back and isinstance(self.place, paddle.CustomPlace))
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
        out, total = incubating.fused_rms_norm(x, weight.values, None, eps, 1, residual=residual)
        return out, x if residual is None else total

    @kernel("swiglu", optional=True)
    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return functional.swiglu(gate_up)

    @kernel("fused_rotary_position_embedding", op="rope", optional=True)
    def _rotate(
        self, queries: Tensor, keys: Tensor, angles: Tensor, interleaved: bool
    ) -> Sequence[Tensor]:
        """The tables hold each angle once for each value of its pair, in the heads' type."""
        if not (self._tables and self._tables[0] is angles and self._tables[1] == interleaved):
            rows, halves = angles.shape[0], paddle.split(angles.astype(keys.dtype), 2, axis=1)
            tables = [paddle.stack([half, half], 2 if interleaved else 1) for half in halves]
            self._tables = angles, interleaved, [t.reshape([1, rows, 1, -1]) for t in tables]
        cos, sin = self._tables[2]
        rotated = incubating.fused_rotary_position_embedding(
            queries.unsqueeze(0),
            keys.unsqueeze(0),
            sin=sin,
            cos=cos,
            use_neox_rotary_style=interleaved,  # To Paddle, that means adjacent pairs.
        )
        return [heads.squeeze(0) for heads in rotated[:2]]

    def release_memory(self) -> None:
        self._tables = None  # They may lie in the pool of a graph.
        super().release_memory()
