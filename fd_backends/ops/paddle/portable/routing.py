"""Choosing each row's experts in Paddle, with only operators that XPU3 has, and without a wait."""

from __future__ import annotations

import paddle

from fd_backends.contract import RouterOptions, Tensor
from fd_backends.ops.paddle.portable.expert_stacks import leading


def _argsort(x: Tensor) -> Tensor:
    """Sort each row stably, so the lower of two equal columns comes first. `topk` may differ.

    On CUDA, Paddle gives a single row to Thrust, which waits for the device and so ends a graph.
    Such a row is sorted beside a copy of itself.
    """
    if x.shape[0] > 1:
        return paddle.argsort(x, axis=1, stable=True)
    return leading(paddle.argsort(x.expand([2, -1]), axis=1, stable=True), 0, 1)


def select(logits: Tensor, bias: Tensor | None, options: RouterOptions) -> tuple[Tensor, Tensor]:
    """Choose each row's experts from the router's float32 logits, and weigh them."""
    functional = paddle.nn.functional
    if bias is not None and options.bias_on_logits:
        logits, bias = logits + bias, None
    scores = (functional.sigmoid if options.scoring == "sigmoid" else functional.softmax)(logits)
    biased = scores if bias is None else scores + bias
    if options.top_groups < options.num_groups:
        groups = biased.reshape([0, options.num_groups, -1])
        counted = 1 if options.groups_by_best else 2
        place = _argsort(_argsort(-paddle.topk(groups, counted)[0].sum(2)))
        kept = (place < options.top_groups).unsqueeze(2).expand(groups.shape)
        biased = paddle.where(kept, groups, paddle.full_like(groups, float("-inf"))).flatten(1)
    ids = _argsort(-biased)[:, : options.top_k].astype("int32")
    weights = paddle.index_sample(scores, ids)
    if options.renormalize:
        weights = weights / weights.sum(1, keepdim=True).clip(min=options.least_sum)
    if options.scale != 1:
        weights = weights * options.scale
    if options.expert_scales is not None:
        scales = paddle.index_select(options.expert_scales.values, ids.flatten())
        weights = weights * scales.reshape(ids.shape)
    return ids, weights
