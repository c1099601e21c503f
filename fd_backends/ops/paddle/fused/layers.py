"""`FusedLayers`: the calls of Paddle's fused norm, SwiGLU and RoPE."""

from __future__ import annotations

from collections.abc import Sequence

import paddle
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional

from fd_backends.contract import Tensor, Weight


class FusedLayers:
    """Calls Paddle's fused kernels, and keeps a step's rotary tables for all its layers."""

    def __init__(self) -> None:
        self._tables: tuple[Tensor, bool, list[Tensor]] | None = None

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Do the work of `Ops.add_rms_norm`."""
        out, total = incubating.fused_rms_norm(x, weight.values, None, eps, 1, residual=residual)
        return out, x if residual is None else total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        """Do the work of `Ops.gated_silu`."""
        return functional.swiglu(gate_up)

    def rotate(
        self, queries: Tensor, keys: Tensor, angles: Tensor, interleaved: bool
    ) -> Sequence[Tensor]:
        """Rotate the queries and the keys, each [T, heads, 2F].

        The kernel's tables hold each angle once for each value of its pair, in the heads' type.
        """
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
        """Drop the tables, which may lie in the pool of a graph."""
        self._tables = None
