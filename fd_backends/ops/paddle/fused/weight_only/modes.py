"""`Modes`: which of a kernel's modes work on this device, each tried at its first use."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Final

import numpy as np

from fd_backends.contract import Floats, QuantizedFormat, QuantizedSource
from fd_backends.kernels.case_inputs import noise
from fd_backends.kernels.quantized_cases import random_quantized
from fd_backends.ops.paddle.fused.weight_only.kernel import Mode, WeightOnlyKernel
from fd_backends.ops.paddle.fused.weight_only.layout import can_join_inputs, fits

_SHAPE: Final = (128, 256)
_ROWS: Final = (1, 9)  # Kernels often have one path for up to three rows, and another for more.

Product = Callable[[Floats, QuantizedSource, Mode], Floats]
"""Loads a weight in a mode, and multiplies rows by it on the device."""


class Modes:
    """Tries each mode against NumPy, and gives up only those that fail.

    `limit` is the largest error, as a share of the largest value. `give_up` gets each failure.
    """

    def __init__(
        self,
        kernel: WeightOnlyKernel,
        product: Product,
        limit: float,
        give_up: Callable[[str], None],
    ) -> None:
        self._kernel, self._product, self._limit, self._give_up = kernel, product, limit, give_up
        self._tried: dict[tuple[str, int], Mode | None] = {}

    def for_weight(self, source: QuantizedSource) -> Mode | None:
        """Return the working mode with the fewest scales that holds a weight exactly, if any."""
        sizes = [size for size in self._kernel.group_sizes if fits(source, size)]
        if can_join_inputs(source):  # Only groups can give each expert its own scales there.
            sizes.sort(key=lambda size: not size)
        return self._first_working(source.format.codes, sizes)

    def for_rounding(self, codes: str) -> Mode | None:
        """Return the working mode with the smallest groups, if any."""
        return self._first_working(codes, [*reversed(self._kernel.group_sizes)])

    def _first_working(self, codes: str, sizes: list[int]) -> Mode | None:
        for size in sizes if codes in self._kernel.codes else []:
            if (codes, size) not in self._tried:
                self._tried[codes, size] = self._try(codes, size)
            if mode := self._tried[codes, size]:
                return mode
        return None

    def _try(self, codes: str, size: int) -> Mode | None:
        causes = []
        for convention, arch in itertools.product(
            self._kernel.scale_conventions, self._kernel.archs
        ):
            if not (cause := self._failure_of(mode := Mode(codes, size, convention, arch))):
                return mode
            causes.append(cause)
        self._give_up(f"weight_only_linear for {mode}: {', or '.join(dict.fromkeys(causes))}")
        return None

    def _failure_of(self, mode: Mode) -> str:
        format = QuantizedFormat(codes=mode.codes, group_size=mode.group_size or _SHAPE[1])  # type: ignore[arg-type]
        source = random_quantized("linear", _SHAPE, format)
        for rows in _ROWS:
            x = noise(rows, _SHAPE[1])
            try:
                actual = self._product(x, source, mode)
            except Exception as error:  # Paddle reports a missing kernel with many exception types.
                return f"it raised {type(error).__name__}: {' '.join(str(error).split()):.200}"
            expected = x @ source.dequantized().read().T
            share = np.abs(actual - expected).max() / np.abs(expected).max()
            if not share <= self._limit:  # NaN fails too.
                return f"it is off by {share:.2g} of the largest value"
        return ""


class RoundingGroupSizes(Mapping[str, int]):
    """`Ops.quantization_group_sizes` of a chip. Asking for one kind of code tries only that one."""

    def __init__(self, usual: Mapping[str, int], mode_of: Callable[[str], Mode | None]) -> None:
        self._usual, self._mode_of = usual, mode_of

    def __getitem__(self, codes: str) -> int:
        return mode.group_size if (mode := self._mode_of(codes)) else self._usual[codes]

    def __iter__(self) -> Iterator[str]:
        return iter(self._usual)

    def __len__(self) -> int:
        return len(self._usual)
