"""Routing and the experts' product in Paddle, with only operators that XPU3 has.

Except in `Experts.apply_grouped`, the host reads no value, and more experts take no more operators.
"""

from __future__ import annotations

from collections.abc import Callable

import paddle

from fd_backends.contract import RouterOptions, Tensor, Weight
from fd_backends.ops.expert_tiles import tile_shape

Activation = Callable[[Tensor], Tensor]
TileProduct = Callable[[Tensor, Tensor, Weight], Tensor]
"""Multiplies each tile of [tiles, height, in] by the expert that owns it."""


def _along_rows(function: Callable[..., Tensor], x: Tensor, **options: bool) -> Tensor:
    """Sort or sum up along the last axis, on a second copy too if there is only one row.

    On CUDA, Paddle gives a single row to Thrust, which waits for the device and so ends a graph.
    """
    if x.ndim == 2 and x.shape[0] > 1:
        return function(x, axis=1, **options)
    twice = function(x.reshape([1, -1]).expand([2, -1]), axis=1, **options)
    return twice[:1].reshape(x.shape)


def _argsort(x: Tensor) -> Tensor:
    """The sort is stable, so the lower of two equal columns comes first. `topk` may differ."""
    return _along_rows(paddle.argsort, x, stable=True)


def _cumsum(x: Tensor) -> Tensor:
    return _along_rows(paddle.cumsum, x)


def select(logits: Tensor, bias: Tensor | None, options: RouterOptions) -> tuple[Tensor, Tensor]:
    """Choose each row's experts from the router's float32 logits, and weigh them."""
    functional = paddle.nn.functional
    scores = (functional.sigmoid if options.scoring == "sigmoid" else functional.softmax)(logits)
    biased = scores if bias is None else scores + bias
    if options.top_groups < options.num_groups:
        groups = biased.reshape([0, options.num_groups, -1])
        place = _argsort(_argsort(-paddle.topk(groups, 2)[0].sum(2)))
        kept = (place < options.top_groups).unsqueeze(2).expand(groups.shape)
        biased = paddle.where(kept, groups, paddle.full_like(groups, float("-inf"))).flatten(1)
    ids = _argsort(-biased)[:, : options.top_k].astype("int32")
    weights = paddle.index_sample(scores, ids)
    if options.renormalize:
        weights = weights / weights.sum(1, keepdim=True).clip(min=options.least_sum)
    return ids, weights if options.scale == 1 else weights * options.scale


def _numbers(count: int) -> Tensor:
    """0 to `count - 1`. `paddle.arange` may read its bounds back, which a graph forbids."""
    return _cumsum(paddle.ones([count], "int64")) - 1


def _sort_by_expert(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and how many pairs each expert has."""
    flat = ids.flatten()
    is_own = flat.unsqueeze(0) == _numbers(experts).astype("int32").unsqueeze(1)
    return _argsort(flat), is_own.astype("int32").sum(1).astype("int64")


def _plain_product(tiles: Tensor, owners: Tensor, weight: Weight) -> Tensor:
    """A `TileProduct` for float weights, which gathers a copy of each tile's expert."""
    return paddle.matmul(tiles, paddle.index_select(weight.values, owners), transpose_y=True)


class Experts:
    """The ways to do the work of `Ops.apply_experts`. `act` is the ops' gated activation."""

    def __init__(self, act: Activation) -> None:
        self._act = act

    def apply(
        self, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Weight, down: Weight
    ) -> Tensor:
        """Run float experts in tiles."""
        count = down.values.shape[0]
        results = _run_in_tiles(x, ids, count, (gate_up, down), self._act, _plain_product)
        return _weighted_sum(results, weights)

    def apply_packed(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        product: TileProduct,
    ) -> Tensor:
        """Run quantized experts in tiles, with a product that reads their codes."""
        results = _run_in_tiles(x, ids, down.codes.shape[0], (gate_up, down), self._act, product)
        return _weighted_sum(results, weights)

    def apply_grouped(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        gate_up: Weight,
        down: Weight,
        gemm: Callable[..., Tensor],
    ) -> Tensor:
        """Run float experts with `batched_gemm`. It copies no weight, but waits for the device."""
        order, counts = _sort_by_expert(ids, down.values.shape[0])
        sizes, rows = counts.numpy().tolist(), paddle.index_select(x, order // ids.shape[1])
        inner = self._act(gemm(rows, gate_up.values, sizes, trans_rhs=True))
        results = gemm(inner, down.values, sizes, trans_rhs=True)
        return _weighted_sum(paddle.index_select(results, _argsort(order)), weights)


def _run_in_tiles(
    x: Tensor,
    ids: Tensor,
    experts: int,
    projections: tuple[Weight, Weight],
    act: Activation,
    product: TileProduct,
) -> Tensor:
    """Return each pair's result, [T * K, hidden], as `ops.expert_tiles` describes."""

    def through_experts(tiles: Tensor, owners: Tensor) -> Tensor:
        inner = act(product(tiles, owners, projections[0]).flatten(0, 1))
        return product(inner.reshape([*tiles.shape[:2], -1]), owners, projections[1]).flatten(0, 1)

    (rows, top_k), take = ids.shape, paddle.index_select
    height, count = tile_shape(rows * top_k, experts)
    if height == 1:
        pairs = x.unsqueeze(1).expand([rows, top_k, -1]).reshape([count, 1, -1])
        return through_experts(pairs, ids.flatten())
    order, counts = _sort_by_expert(ids, experts)
    tiles = (counts + (height - 1)) // height
    tile_ends, numbers = _cumsum(tiles), _numbers(count * height)
    owners = (numbers[:count].unsqueeze(1) >= tile_ends).astype("int64").sum(1)
    owners = paddle.minimum(owners, ids.max().astype("int64"))
    padding_before = (tile_ends - tiles) * height - (_cumsum(counts) - counts)
    in_order = numbers.reshape([count, height]) - take(padding_before, owners).unsqueeze(1)
    sources = take(order, in_order.flatten().clip(max=rows * top_k - 1)) // top_k
    tiled = take(x, sources).reshape([count, height, -1])
    places = _argsort(order) + take(padding_before, ids.flatten())
    return take(through_experts(tiled, owners), places)


def _weighted_sum(results: Tensor, weights: Tensor) -> Tensor:
    """Sum each row's results [T * K, hidden] by its float32 weights [T, K]."""
    each = results.reshape([*weights.shape, -1]).astype("float32")
    return (each * weights.unsqueeze(2)).sum(1).astype(results.dtype)
