"""Launching the kernels of a mixture-of-experts layer."""

from __future__ import annotations

from typing import Any, Final

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from fd_backends.contract import PLAIN_EXPERTS, ExpertOptions, RouterOptions, Weight
from fd_backends.ops import PackedWeight
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.kernels import experts, matmul
from fd_backends_gpu.quantized import QuantizedProducts
from fd_backends_gpu.tiles import ROUTER_TILE, Tiles

_PAIRS_AT_ONCE: Final = 1024
_COLUMNS_AT_ONCE: Final = 512


class Experts:
    """Routes rows and runs their experts, in six launches whatever the number of experts."""

    def __init__(self, device: TritonDevice, tiles: Tiles, quantized: QuantizedProducts) -> None:
        self._quantized = quantized
        self._device = device
        self._tiles = tiles
        self._products: set[tuple[int, int, bool, tuple[tuple[str, Any], ...]]] = set()
        """What has chosen a variant of the grouped product so far, apart from its tile."""

    def warm_up(self, dtype: torch.dtype) -> None:
        """Compile each product that the largest step has shown for the tiles of smaller steps."""
        x = torch.empty(1, dtype=dtype, device=self._device.place)
        ints = x.new_empty(1, dtype=torch.int32)
        for outputs, inputs, biased, constants in self._products:
            count = dict(constants)["EXPERTS"]
            for tile in {self._tiles.experts(pairs, count) for pairs in (1, 1 << 30)}:
                self._device.compile(
                    experts.grouped_matmul,
                    *(x, x, x if biased else None, ints, ints, x, 1, outputs, inputs),
                    **dict(constants) | tile.options(),
                )

    def select(self, x: Tensor, router: Weight, options: RouterOptions) -> tuple[Tensor, Tensor]:
        """Do the work of `Ops.select_experts`."""
        rows, (count, hidden) = len(x), router.values.shape
        logits = x.new_empty((rows, count), dtype=torch.float32)
        self._device.launch(
            matmul.matmul,
            (cdiv(rows, ROUTER_TILE.rows) * cdiv(count, ROUTER_TILE.columns),),
            *(x, router.values, None, logits, rows, count, hidden),
            **ROUTER_TILE.options(),
        )
        ids = x.new_empty((rows, options.top_k), dtype=torch.int32)
        weights = logits.new_empty(ids.shape)
        biases = (router.bias, None) if options.bias_on_logits else (None, router.bias)
        scales = None if options.expert_scales is None else options.expert_scales.values
        self._device.launch(
            experts.select,
            (rows,),
            *(logits, *biases, scales, ids, weights),
            *(float(options.least_sum), float(options.scale)),
            EXPERTS=count,
            TOP_K=options.top_k,
            GROUPS=options.num_groups,
            TOP_GROUPS=options.top_groups,
            BY_BEST=options.groups_by_best,
            SIGMOID=options.scoring == "sigmoid",
            RENORMALIZE=options.renormalize,
            BLOCK=next_power_of_2(count),
            GROUP_BLOCK=next_power_of_2(options.num_groups),
            num_warps=1,  # Its many small reductions then need no shared memory.
        )
        return ids, weights

    def apply(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        expert_options: ExpertOptions,
    ) -> Tensor:
        """Do the work of `Ops.apply_experts`, or with packed weights that of its quantized twin."""
        (rows, top_k), hidden, is_packed = ids.shape, x.shape[1], isinstance(down, PackedWeight)
        count, doubled, _ = (gate_up.codes if is_packed else gate_up.values).shape
        pairs, launch = rows * top_k, self._device.launch
        members, counts = ids.new_empty((count, rows)), ids.new_empty(count)
        launch(experts.group_pairs, (count,), ids, members, counts, pairs, rows, _PAIRS_AT_ONCE)
        tile = (
            self._tiles.quantized(pairs // count)
            if is_packed
            else self._tiles.experts(pairs, count)
        )
        max_tiles = min(pairs, (pairs + count * (tile.rows - 1)) // tile.rows)

        def product(x: Tensor, weight: Weight, outputs: int, *, gated: bool) -> Tensor:
            out = x.new_empty((pairs, outputs))
            options = _product_options(count, top_k, expert_options if gated else None)
            if is_packed:
                self._quantized.grouped((x, members, counts, out), weight, tile, max_tiles, options)
                return out
            self._products.add((outputs, x.shape[1], weight.bias is not None, (*options.items(),)))
            launch(
                experts.grouped_matmul,
                (max_tiles * cdiv(outputs, tile.columns),),
                *(x, weight.values, weight.bias, members, counts, out, rows, outputs, x.shape[1]),
                **options | tile.options(),
            )
            return out

        results = product(product(x, gate_up, doubled // 2, gated=True), down, hidden, gated=False)
        out, grid = torch.empty_like(x), (rows, cdiv(hidden, _COLUMNS_AT_ONCE))
        launch(experts.sum_pairs, grid, results, weights, out, hidden, top_k, _COLUMNS_AT_ONCE)
        return out


def _product_options(count: int, top_k: int, gating: ExpertOptions | None) -> dict[str, Any]:
    """The constants of a grouped product. `gating` is for the one that ends in the activation."""
    own = gating or PLAIN_EXPERTS
    clamp = own.clamped_swiglu
    return {
        "EXPERTS": count,
        "EXPERT_BLOCK": next_power_of_2(count),
        "TOP_K": top_k,
        "GATED": gating is not None,
        "ACTIVATION": "clamped_swiglu" if clamp else own.gate_activation,
        "LIMIT": float(clamp.limit) if clamp else 0.0,
        "ALPHA": float(clamp.alpha) if clamp else 0.0,
    }
