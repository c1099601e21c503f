"""The definition of routing, and of the experts' product."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fd_backends.contract import ClampedSwiglu, Floats, Ints, RouterOptions


def scores_of(logits: Floats, options: RouterOptions) -> Floats:
    """Turn a router's logits [T, E] into each expert's score."""
    with np.errstate(over="ignore", invalid="ignore"):
        if options.scoring == "sigmoid":
            return np.asarray(1 / (1 + np.exp(-logits)))
        powers = np.exp(logits - logits.max(axis=1, keepdims=True))
        return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def ranked_scores(
    logits: Floats, bias: Floats | None, options: RouterOptions
) -> tuple[Floats, Floats]:
    """The scores that weigh the experts, and the biased scores that rank them."""
    if bias is not None and options.bias_on_logits:
        logits, bias = logits + bias, None
    scores = scores_of(logits, options)
    return scores, scores if bias is None else scores + bias


def group_scores(biased: Floats, options: RouterOptions) -> Floats:
    """Sum each group's two best biased scores, or take its best: [T, E] -> [T, groups]."""
    groups = biased.reshape(len(biased), options.num_groups, -1)
    counted = 1 if options.groups_by_best else 2
    return np.asarray(np.sort(groups, axis=2)[..., -counted:].sum(axis=2))


def _ranking(values: Floats) -> Ints:
    """Each row's columns by falling value, and equal values by rising index."""
    return np.argsort(-values, axis=1, kind="stable").astype(np.int32)


def within_best_groups(biased: Floats, options: RouterOptions) -> Floats:
    """Give -inf to the experts whose group is not among the best."""
    if options.top_groups == options.num_groups:
        return biased
    place = np.argsort(_ranking(group_scores(biased, options)), axis=1)
    kept = np.repeat(place < options.top_groups, biased.shape[1] // options.num_groups, axis=1)
    return np.where(kept, biased, np.float32(-np.inf))


def weights_of(scores: Floats, ids: Ints, options: RouterOptions) -> Floats:
    """The weights [T, K] of the chosen experts."""
    weights = np.take_along_axis(scores, ids, axis=1)
    if options.renormalize:
        total = weights.sum(axis=1, keepdims=True)
        weights = weights / np.maximum(total, np.float32(options.least_sum))
    weights = weights * np.float32(options.scale)
    if options.expert_scales is not None:
        weights = weights * options.expert_scales.values[ids]
    return weights


def select(logits: Floats, bias: Floats | None, options: RouterOptions) -> tuple[Ints, Floats]:
    """Choose each row's experts from the router's logits, and weigh them."""
    scores, biased = ranked_scores(logits, bias, options)
    ids = np.ascontiguousarray(_ranking(within_best_groups(biased, options))[:, : options.top_k])
    return ids, weights_of(scores, ids, options)


def clamped_swiglu(gate: Floats, up: Floats, clamp: ClampedSwiglu) -> Floats:
    """Apply gpt-oss's gated activation."""
    limit, alpha = np.float32(clamp.limit), np.float32(clamp.alpha)
    gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit)
    with np.errstate(over="ignore"):
        return np.asarray((up + 1) * gate / (1 + np.exp(-alpha * gate)))


def mix(x: Floats, ids: Ints, weights: Floats, expert: Callable[[int, Floats], Floats]) -> Floats:
    """Sum each row's weighted results. `expert` passes some rows through one expert."""
    results = np.empty((*ids.shape, x.shape[1]), np.float32)
    for chosen in np.unique(ids).tolist():
        rows, places = np.nonzero(ids == chosen)
        results[rows, places] = expert(chosen, x[rows])
    return np.asarray((weights[:, :, None] * results).sum(axis=1))
