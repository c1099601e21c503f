"""Launching the products with quantized weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv

from fd_backends.ops import PackedWeight
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.kernels import quantized
from fd_backends_gpu.tiles import MatmulTile, Tiles


def _planes(weight: PackedWeight) -> tuple[Tensor | None, ...]:
    """The tensors that a kernel dequantizes from."""
    of_gguf = weight.high_bits, weight.sub_scales, weight.minimums, weight.sub_minimums
    return weight.codes, weight.scales, weight.zeros, *of_gguf


class QuantizedProducts:
    """Launches the kernels, and remembers their variants so that it can compile every tile."""

    def __init__(self, device: TritonDevice, tiles: Tiles) -> None:
        self._device = device
        self._tiles = tiles
        self._variants: set[tuple[Any, tuple[Any, ...], tuple[tuple[str, Any], ...]]] = set()
        """Each kernel with its arguments, in which a dtype stands for a tensor."""

    def warm_up(self) -> None:
        """Compile each product that the largest step has shown for the tiles of other steps."""
        for kernel, kinds, options in self._variants:
            arguments = [
                torch.empty(1, dtype=one, device=self._device.place)
                if isinstance(one, torch.dtype)
                else one
                for one in kinds
            ]
            for tile in {self._tiles.quantized(rows) for rows in (1, 1 << 30)}:
                self._device.compile(kernel, *arguments, **dict(options) | tile.options())

    def linear(self, x: Tensor, weight: PackedWeight, dtype: torch.dtype) -> Tensor:
        """Do the work of `Ops.quantized_linear`, with a result of this type."""
        if weight.columns is not None:  # One gather here keeps the kernel's loads contiguous.
            x = functional.pad(x, (0, 1)).index_select(1, weight.columns)
        rows, outputs, tile = len(x), len(weight.codes), self._tiles.quantized(len(x))
        out, programs = x.new_empty((rows, outputs), dtype=dtype), cdiv(rows, tile.rows)
        tensors = x, *_planes(weight), weight.bias, out
        self._launch(quantized.quantized_matmul, programs, tile, tensors, rows, weight, {})
        return out

    def grouped(
        self,
        tensors: tuple[Tensor, Tensor, Tensor, Tensor],
        weight: PackedWeight,
        tile: MatmulTile,
        tiles: int,
        options: dict[str, Any],
    ) -> None:
        """Launch one product of a layer's experts. `tensors` are x, members, counts and out."""
        x, members, counts, out = tensors
        own = *_planes(weight), weight.columns, weight.bias
        every = x, *own, members, counts, out
        kernel = quantized.grouped_quantized_matmul
        self._launch(kernel, tiles, tile, every, members.shape[1], weight, options)

    def _launch(
        self,
        kernel: Any,
        row_tiles: int,
        tile: MatmulTile,
        tensors: tuple[Any, ...],
        rows: int,
        weight: PackedWeight,
        options: dict[str, Any],
    ) -> None:
        outputs, format = tensors[-1].shape[1], weight.format
        sizes = outputs, tensors[0].shape[1], weight.width, format.group_size
        options = options | {"BITS": format.bits, "CODES": format.codes, "ZERO": format.zero}
        kinds = (*(None if one is None else one.dtype for one in tensors), 1, *sizes)
        self._variants.add((kernel, kinds, tuple(options.items())))
        grid = (row_tiles * cdiv(outputs, tile.columns),)
        self._device.launch(kernel, grid, *tensors, rows, *sizes, **options | tile.options())
