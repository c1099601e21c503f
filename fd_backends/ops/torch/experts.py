"""Routing and the experts' product in torch. No step of either needs a value on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import functional

from fd_backends.contract import ExpertOptions, RouterOptions
from fd_backends.ops.expert_tiles import tile_shape
from fd_backends.ops.float_weights import FloatWeight
from fd_backends.ops.packed_weights import PackedWeight
from fd_backends.ops.torch.quantized import tile_product

Activation = Callable[[Tensor], Tensor]

_GROUPED_ALIGNMENT: Final = 16  # Bytes, to which `grouped_mm` needs each row of a matrix aligned.


def _ranking(values: Tensor) -> Tensor:
    """Unlike `topk`, a stable sort puts the lower of two equal columns first."""
    return values.argsort(dim=1, descending=True, stable=True)


def select(logits: Tensor, bias: Tensor | None, options: RouterOptions) -> tuple[Tensor, Tensor]:
    """Choose each row's experts from the router's float32 logits, and weigh them."""
    if bias is not None and options.bias_on_logits:
        logits, bias = logits + bias, None
    scores = logits.sigmoid() if options.scoring == "sigmoid" else logits.softmax(1)
    biased = scores if bias is None else scores + bias
    if options.top_groups < options.num_groups:
        groups = biased.unflatten(1, (options.num_groups, -1))
        counted = 1 if options.groups_by_best else 2
        place = _ranking(groups.topk(counted).values.sum(2)).argsort(dim=1)
        biased = groups.masked_fill(place[..., None] >= options.top_groups, -torch.inf).flatten(1)
    ids = _ranking(biased)[:, : options.top_k]
    weights = scores.gather(1, ids)
    if options.renormalize:
        weights = weights / weights.sum(1, keepdim=True).clamp(min=options.least_sum)
    weights = weights * options.scale
    if options.expert_scales is not None:
        weights = weights * options.expert_scales.values[ids]
    return ids.int(), weights


def activation(options: ExpertOptions, gated_silu: Activation) -> Activation:
    """The function between an expert's two products, from [N, 2I] to [N, I]."""
    clamp = options.clamped_swiglu

    def other(gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=1)
        if clamp is None:
            return (functional.gelu(gate, approximate="tanh") * up).to(gate_up.dtype)
        gate, up = gate.clamp(max=clamp.limit), up.clamp(-clamp.limit, clamp.limit)
        return ((up + 1) * gate * (clamp.alpha * gate).sigmoid()).to(gate_up.dtype)

    return gated_silu if clamp is None and options.gate_activation == "silu" else other


def _cuda_generation(x: Tensor) -> int:
    return torch.cuda.get_device_capability(x.device)[0]


def has_grouped_product(down: Tensor) -> bool:
    """Whether torch's own `grouped_mm` takes these experts, and does so without a wait."""
    if down.is_cuda:  # In other cases it loops over the experts, with their sizes on the host.
        native = down.dtype == torch.bfloat16 and _cuda_generation(down) in (9, 10)
    else:
        native = down.is_cpu
    aligned = not any(size * down.itemsize % _GROUPED_ALIGNMENT for size in down.shape[1:])
    return native and aligned and hasattr(functional, "grouped_mm")


def _sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and how many pairs each expert has."""
    counts = (ids.flatten() == torch.arange(experts, device=ids.device)[:, None]).sum(1)
    return ids.flatten().argsort(stable=True), counts


def run_grouped(
    x: Tensor, ids: Tensor, gate_up: FloatWeight, down: FloatWeight, act: Activation
) -> Tensor:
    """Return each pair's result, [T * K, hidden], from torch's grouped product."""
    order, counts = _sort_by_expert(ids, len(down.values))
    ends = counts.cumsum(0, dtype=torch.int32)

    def product(rows: Tensor, weight: FloatWeight) -> Tensor:
        out: Tensor = functional.grouped_mm(rows, weight.values.mT, offs=ends)
        return out if weight.bias is None else out + weight.bias[ids.flatten()[order]]

    return product(act(product(x[order // ids.shape[1]], gate_up)), down)[order.argsort()]


def run_in_tiles(
    x: Tensor, ids: Tensor, gate_up: Any, down: Any, act: Activation, dtype: torch.dtype
) -> Tensor:
    """Return each pair's result from batched products in `dtype`: see `ops.expert_tiles`.

    The projections are float weights, or packed ones.
    """
    is_packed = isinstance(down, PackedWeight)
    experts = len(down.codes if is_packed else down.values)
    height, count = tile_shape(ids.numel(), experts)
    order, counts = _sort_by_expert(ids, experts)
    tiles = (counts + height - 1) // height
    tile_ends, numbers = tiles.cumsum(0), torch.arange(count * height, device=x.device)
    owners = (numbers[:count, None] >= tile_ends).sum(1).minimum(ids.max())
    padding_before = (tile_ends - tiles) * height - (counts.cumsum(0) - counts)
    in_order = numbers.view(count, height) - padding_before[owners, None]
    rows = x[order[in_order.flatten().clamp(max=len(order) - 1)] // ids.shape[1]]

    def product(rows: Tensor, weight: Any) -> Tensor:
        tiled = rows.view(count, height, -1).to(dtype)
        wide = (
            tile_product(tiled, owners, weight)
            if is_packed
            else tiled @ weight.values[owners].to(dtype).mT
        )
        if weight.bias is not None:
            wide = wide + weight.bias[owners].unsqueeze(1)
        return wide.flatten(0, 1).to(x.dtype)

    places = order.argsort() + padding_before[ids.flatten()]
    return product(act(product(rows, gate_up)), down)[places]


def weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """Sum each row's results [T * K, hidden] by its float32 weights [T, K]."""
    return (results.view(*weights.shape, -1) * weights[..., None]).sum(1).to(results.dtype)
