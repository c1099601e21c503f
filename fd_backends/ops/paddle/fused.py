"""`FusedPaddleOps`: Paddle's fused kernels, each tried on the device before it is trusted."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Final

import numpy as np
import paddle
from paddle.incubate.nn import functional as incubating
from paddle.nn import functional
from paddle.nn.functional.flash_attention import flash_attn_unpadded

from fd_backends.contract import AttentionOptions, CacheShape, Graphs, Ints, Tensor, Weight
from fd_backends.kernels import Limits, kernel, kernels_of
from fd_backends.ops.paddle.attention import Group
from fd_backends.ops.paddle.capture_probe import why_no_capture
from fd_backends.ops.paddle.graphs import FusedCacheGraphs
from fd_backends.ops.paddle.portable import PaddleOps

FUSED_OPS: Final = ("add_rms_norm", "gated_silu", "rope", "attention")
# Flash attention takes only 16-bit types or, on some devices, rounds float32.
FLASH_LIMITS: Final = Limits(
    dtypes=("bfloat16", "float16"), head_dims=range(32, 257, 8), sliding_window=False
)
# These see no step, only its gathered keys, and so look at the window themselves.
_ONE_PROMPT_LIMITS: Final = dataclasses.replace(FLASH_LIMITS, sliding_window=True)
ONE_PROMPT_KERNELS: Final = ("flash_attn_unpadded", "flash_attn_unpadded behind a prefix")


class FusedPaddleOps(PaddleOps):
    """`PaddleOps` with Paddle's fused kernels. `fused` names the ops for which the device has one.

    Each of them, and graph capture, is a declared kernel: one that is missing or disagrees with the
    portable op is given up with a warning, and stands in `replaced`. The cache is that of
    `PaddleOps`, so flash attention takes one prompt at a time. `FlashPaddleOps` is much faster.
    """

    graphs_refresh_kept_tensors = True

    def __init__(
        self, device: str, dtype: str, fused: Sequence[str] = FUSED_OPS, *, graphs: bool = False
    ) -> None:
        every = {*FUSED_OPS, "make_graphs"}
        if unknown := set(fused) - every:
            raise ValueError(f"there is no fused form of {', '.join(sorted(unknown))}")
        super().__init__(device, dtype)
        self._tables: tuple[Tensor, bool, list[Tensor]] | None = None
        table = kernels_of(self)
        table.leave_out(*every - {*fused, *["make_graphs"] * graphs})
        [falls_back] = paddle.get_flags("FLAGS_enable_api_kernel_fallback").values()
        on_cpu = self._on_host or (falls_back and isinstance(self.place, paddle.CustomPlace))
        if on_cpu and not paddle.base.core.supports_avx512f():  # It would end the process.
            table.give_up("fused_rms_norm", "Paddle's CPU kernel needs AVX-512")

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

    @kernel(ONE_PROMPT_KERNELS[0], _ONE_PROMPT_LIMITS, op="attention", optional=True)
    def _attend_prompt(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, options: AttentionOptions
    ) -> Tensor:
        return self._flash_one(queries, keys, values, group, options)

    # With fewer queries than keys, some builds align the causal mask at the first key.
    @kernel(ONE_PROMPT_KERNELS[1], _ONE_PROMPT_LIMITS, op="attention", optional=True)
    def _attend_chunk(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, options: AttentionOptions
    ) -> Tensor:
        return self._flash_one(queries, keys, values, group, options)

    def _flash_one(
        self, queries: Tensor, keys: Tensor, values: Tensor, group: Group, options: AttentionOptions
    ) -> Tensor:
        count, length = group.positions.shape[1], group.columns.shape[0]
        if (options.sliding_window or length) < length:
            return NotImplemented
        group.bounds = group.bounds or self.flash_bounds(
            [np.array([0, end], np.int32) for end in (count, length)]
        )
        return self.flash(queries, keys, values, group.bounds, options.scale).flatten(1)

    def flash_bounds(self, bounds: Sequence[Ints]) -> list[Tensor]:
        """Return the `cu_seqlens` of the queries and of the keys, where the kernel reads them."""
        return self.upload(bounds)

    def flash(
        self, queries: Tensor, keys: Tensor, values: Tensor, bounds: list[Tensor], scale: float
    ) -> Tensor:
        """Run causal flash attention over one sequence."""
        lengths = queries.shape[0], keys.shape[0]
        return flash_attn_unpadded(
            queries, keys, values, *bounds, *lengths, scale, causal=True, training=False
        )[0]

    def release_memory(self) -> None:
        self._tables = None  # They may lie in the pool of a graph.
        super().release_memory()

    @kernel("CUDAGraph", optional=True)
    def make_graphs(self, shape: CacheShape, max_rows: int, max_blocks: int) -> Graphs | None:
        if isinstance(self.place, paddle.CustomPlace) and (cause := why_no_capture(self._device)):
            raise NotImplementedError(cause)
        return self._new_graphs(shape)

    def _new_graphs(self, shape: CacheShape) -> Graphs:
        return FusedCacheGraphs(self, shape)
