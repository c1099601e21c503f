"""Holding a router's choice against the definition, where a near-tie may go either way."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.tolerances import TOLERANCES
from fd_backends.contract import RouterOptions
from fd_backends.ops.numpy import experts

_LIMIT: Final = TOLERANCES["float32"].op  # Routing is done in float32, whatever the dtype.


def _is_clear(scores: NDArray[Any], count: int) -> NDArray[np.bool_]:
    """Whether errors within the limit leave a row's best `count`, and their order, as they are."""
    best = -np.sort(-scores)[:, : count + 1]
    return np.asarray((-np.diff(best) > 2 * _LIMIT * np.abs(best[:, :1])).all(axis=1))


def check_selection(
    judge: Judge,
    about: str,
    ids: NDArray[Any],
    weights: NDArray[Any],
    x: NDArray[Any],
    router: Any,
    options: RouterOptions,
) -> None:
    """Check the results of `select_experts`. `router` is the definition's handle."""
    shape, count = (len(x), options.top_k), len(router.values)
    judge.equal(f"{about}: the ids' type and shape", (ids.dtype, ids.shape), (np.int32, shape))
    rising = np.sort(ids)
    is_valid = (rising[:, 0] >= 0) & (rising[:, -1] < count) & (np.diff(rising) > 0).all(axis=1)
    judge.require(
        is_valid.all(), f"{about}: a row's ids", f"different ones below {count}", ids[~is_valid][:1]
    )
    finite = np.isfinite(x).all(axis=1)
    ids, weights, logits = ids[finite], weights[finite], x[finite] @ router.values.T
    scores, biased = experts.ranked_scores(logits, router.bias, options)
    expected = experts.select(logits, router.bias, options)[0]
    own, best = (np.take_along_axis(biased, chosen, axis=1) for chosen in (ids, expected))
    is_as_good = np.abs(own - best) <= 2 * _LIMIT * np.abs(best[:, :1])
    if options.top_groups < options.num_groups:
        is_as_good |= ~_is_clear(experts.group_scores(biased, options), options.top_groups)[:, None]
    judge.equal(f"{about}: the ids", ids, np.where(is_as_good, ids, expected))
    expected_weights = experts.weights_of(scores, ids, options)
    # Weights that are all but 0 move no result, and exponentials differ in where they underflow.
    largest = np.abs(expected_weights).max(axis=1, keepdims=True, initial=1e-6)
    judge.close(f"{about}: the weights", weights, expected_weights, _LIMIT, largest)
