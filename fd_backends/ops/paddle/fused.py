"""`FusedPaddleOps`: Paddle's fused kernels, each tried on the device before it is trusted."""

from __future__ import annotations

import copy
import logging
import math
from collections.abc import Sequence
from functools import partial
from types import MethodType
from typing import Any, Final

import numpy as np
import paddle
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from fd_backends.contract import (
    AttentionOptions,
    CacheShape,
    Graphs,
    Ints,
    RopeOptions,
    Tensor,
    Weight,
)
from fd_backends.kernels import self_tests as trials
from fd_backends.ops.paddle.attention import Group
from fd_backends.ops.paddle.graphs import PaddleGraphs
from fd_backends.ops.paddle.portable import PaddleOps

logger = logging.getLogger(__name__)

_CALLS: Final = {
    "add_rms_norm": "fused_rms_norm",
    "gated_silu": "swiglu",
    "rope": "fused_rotary_position_embedding",
    "attention": "flash_attn_unpadded",
    "make_graphs": "CUDAGraph",
}


class FusedPaddleOps(PaddleOps):
    """`fused` names the ops for which the device has Paddle's fused kernel.

    Each of them, and graph capture, is run against the portable op at once. One that is missing or
    disagrees is given up, with a warning, and stands in `replaced`.
    """

    def __init__(
        self,
        device: str,
        dtype: str,
        fused: Sequence[str] = ("add_rms_norm", "gated_silu", "rope", "attention"),
        *,
        graphs: bool = False,
    ) -> None:
        if unknown := set(fused) - _CALLS.keys():
            raise ValueError(f"there is no fused form of {', '.join(sorted(unknown))}")
        super().__init__(device, dtype)
        self.replaced = {}
        self._tables: tuple[Tensor, bool, list[Tensor]] | None = None
        self._flash_follows_prefix = False
        for op in _CALLS:
            self._use_portable(op)
        # Flash attention takes only 16-bit types or, on some devices, rounds float32.
        for op in [*fused, *["make_graphs"] * graphs]:
            if (op, dtype) != ("attention", "float32"):
                self._try(op)

    def _use_portable(self, op: str) -> None:
        setattr(self, op, MethodType(getattr(PaddleOps, op), self))

    def _would_crash(self, op: str) -> str | None:
        """An illegal instruction ends the process, so no trial could report it."""
        [falls_back] = paddle.get_flags("FLAGS_enable_api_kernel_fallback").values()
        on_cpu = self._on_host or (falls_back and isinstance(self.place, paddle.CustomPlace))
        if op == "add_rms_norm" and on_cpu and not paddle.base.core.supports_avx512f():
            return "Paddle's CPU kernel needs AVX-512"
        return None

    def _try(self, op: str) -> None:
        """The trial differs from its reference in this one op."""
        reference, limit = copy.copy(self), max(2e-5, 4 * paddle.finfo(self.dtype).eps)
        for name in _CALLS.keys() & vars(self):
            reference._use_portable(name)
        delattr(self, op)
        cause = self._would_crash(op) or trials.objection(trials.TRIALS[op], self, reference, limit)
        if cause:
            self._use_portable(op)
            self.replaced = {**self.replaced, op: f"{_CALLS[op]}: {cause}"}
            logger.warning(
                "on %s, the portable %s replaces %s", paddle.get_device(), op, self.replaced[op]
            )
        elif op == "attention":
            # With fewer queries than keys, some builds align the causal mask at the first key.
            self._flash_follows_prefix = True
            chunked = partial(trials.attention, chunks=(range(21), range(21, 37)))
            self._flash_follows_prefix = not trials.objection(chunked, self, reference, limit)

    def add_rms_norm(
        self, x: Tensor, residual: Tensor | None, weight: Weight, eps: float
    ) -> tuple[Tensor, Tensor]:
        out, total = incubating.fused_rms_norm(x, weight.values, None, eps, 1, residual=residual)
        return out, x if residual is None else total

    def gated_silu(self, gate_up: Tensor) -> Tensor:
        return functional.swiglu(gate_up)

    def rope(self, qkv: Tensor, angles: Tensor, options: RopeOptions) -> Tensor:
        return self._rope(qkv, angles, options, self._turn)

    def _turn(
        self, queries: Tensor, keys: Tensor, angles: Tensor, interleaved: bool
    ) -> Sequence[Tensor]:
        """The tables hold each angle once for each value of its pair, in the heads' type."""
        if not (self._tables and self._tables[0] is angles and self._tables[1] == interleaved):
            rows, halves = angles.shape[0], paddle.split(angles.astype(keys.dtype), 2, axis=1)
            tables = [paddle.stack([half, half], 2 if interleaved else 1) for half in halves]
            self._tables = angles, interleaved, [t.reshape([1, rows, 1, -1]) for t in tables]
        cos, sin = self._tables[2]
        turned = incubating.fused_rotary_position_embedding(
            queries.unsqueeze(0),
            keys.unsqueeze(0),
            sin=sin,
            cos=cos,
            use_neox_rotary_style=interleaved,  # To Paddle, that means adjacent pairs.
        )
        return [heads.squeeze(0) for heads in turned[:2]]

    def attention(self, qkv: Tensor, cache: Tensor, plan: Any, options: AttentionOptions) -> Tensor:
        return self._attention(qkv, cache, plan, options, self._attend)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, options: AttentionOptions
    ) -> Tensor:
        """Flash attention has no window, and gains nothing on one row per sequence."""
        count, length = group.positions.shape[1], group.columns.shape[0]
        if (
            count == 1
            or (count < length and not self._flash_follows_prefix)
            or (options.sliding_window or math.inf) < length
            or options.head_dim not in range(32, 257, 8)
        ):
            return self._attend_densely(queries, keys, values, group, options)
        group.bounds = group.bounds or self.flash_bounds(
            [np.array([0, end], np.int32) for end in (count, length)]
        )
        return self.flash(queries, keys, values, group.bounds, options.scale).flatten(1)

    def flash_bounds(self, bounds: Sequence[Ints]) -> list[Tensor]:
        """The `cu_seqlens` of the queries and of the keys, where the kernel reads them."""
        return self.upload(bounds)

    def flash(
        self, queries: Tensor, keys: Tensor, values: Tensor, bounds: list[Tensor], scale: float
    ) -> Tensor:
        """Causal attention over one sequence."""
        lengths = queries.shape[0], keys.shape[0]
        return flash_attn_unpadded(
            queries, keys, values, *bounds, *lengths, scale, causal=True, training=False
        )[0]

    def release_memory(self) -> None:
        self._tables = None  # They may lie in the pool of a graph.
        super().release_memory()

    def make_graphs(self, shape: CacheShape, max_rows: int, max_blocks: int) -> Graphs | None:
        return PaddleGraphs(self, shape)
