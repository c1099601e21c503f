"""Finding the tokens that a draw's filters have left, for `return_sampling_mask`.

They are the top tokens of the processed logits whose value is not -inf, so every runner has them.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import SamplingPlan, Scores
from fd_backends.sampling.plan import Rows, make_query
from fd_backends.sampling.settings import RowQuery
from fd_backends.sampling.state import SamplingState


def asking_for_survivors(plan: SamplingPlan, rows: Rows) -> SamplingPlan:
    """The plan with a processed query that is wide enough. Its answer also fits the plan's own."""
    counts = [state.settings.max_survivors if state else 0 for state in rows]
    if not any(counts):
        return plan
    query = plan.processed_query or make_query([RowQuery(1.0, True, -1, False)] * len(rows))
    top_k = np.maximum(query.top_k, np.array([count or -1 for count in counts], np.int32))
    return dataclasses.replace(plan, processed_query=dataclasses.replace(query, top_k=top_k))


def survivors(scores: Scores[NDArray[Any]], row: int, state: SamplingState) -> list[int]:
    """The ids that one row could have drawn, in rising order."""
    count = state.settings.max_survivors
    is_left = scores.top_logprobs[row, :count] > -np.inf
    return sorted(scores.top_ids[row, :count][is_left].tolist())
