"""Sampling and scoring as docs/sampling.md words them, in float64 and by plain sorting.

It shares no code with the engine or with any `Ops`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models import Doubles
from conformance_tests.kit.tolerances import SAMPLED_MASS
from fd_backends.contract import LogprobQuery, Scores


def log_softmax(x: NDArray[Any]) -> Doubles:
    shifted = x.astype(np.float64) - x.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def entropy(x: NDArray[Any]) -> Doubles:
    logs = log_softmax(x)
    return np.asarray(-(np.exp(logs) * np.where(logs > -np.inf, logs, 0)).sum(axis=-1))


def order(x: NDArray[Any]) -> NDArray[np.intp]:
    return np.argsort(-x, kind="stable")


def processed(
    logits: NDArray[Any], temperature: float = 1, min_p: float = 0, top_k: int = 0, top_p: float = 1
) -> Doubles:
    """Steps 4 and 5."""
    x = logits.astype(np.float64) / (temperature or 1)
    ranked = order(x)
    mass = np.exp(x[ranked] - x.max())
    count = 1 if temperature == 0 else int((mass >= min_p).sum())
    count = min(count, top_k or count)
    if top_p < 1:
        count = min(count, 1 + int((np.cumsum(mass[:count]) < top_p * mass[:count].sum()).sum()))
    x[ranked[count:]] = -np.inf
    return x


def check_draw(
    judge: Judge,
    subject: str,
    token: int,
    row: NDArray[Any],
    uniform: float,
    slack: float = SAMPLED_MASS,
) -> None:
    """`row` holds the processed logits."""
    mass = np.exp(log_softmax(row))
    ends = np.cumsum(mass)
    wanted = min(int(np.searchsorted(ends, uniform, side="right")), int(np.flatnonzero(mass)[-1]))
    judge.require(
        0 <= token < len(row) and row[token] > -np.inf,
        subject,
        f"a surviving token: {wanted}",
        token,
    )
    outside = max(ends[token] - mass[token] - uniform, uniform - ends[token], 0)
    interval = f"{token}, whose interval is [{ends[token] - mass[token]:.7f}, {ends[token]:.7f})"
    judge.require(
        outside <= slack, subject, f"{wanted}, whose interval holds u = {uniform:.7f}", interval
    )
    judge.close(subject, outside, 0, slack)


def check_scores(
    judge: Judge,
    subject: str,
    scores: Scores[NDArray[Any]],
    logits: NDArray[Any],
    ids: Sequence[int],
    query: LogprobQuery,
    limit: float,
    *,
    exact: bool = False,
) -> None:
    """With `exact` the backend had these very logits, so that the order, ties included, is known.

    Otherwise tokens that lie within the limit of each other may change places.
    """
    for name, kind, shape in zip(
        Scores._fields, "fiiff", [(), (), (query.width,), (query.width,), ()], strict=True
    ):
        array = getattr(scores, name)
        wanted = (np.dtype(f"{kind}4"), (len(ids), *shape))
        judge.equal(f"the type and shape of {subject}: {name}", (array.dtype, array.shape), wanted)
    for row, token in enumerate(ids):
        if (k := int(query.top_k[row])) < 0 or token < 0:
            continue
        at, x = f"{subject}, row {row}:", logits[row].astype(np.float64) / query.temperatures[row]
        allowed = limit / min(1.0, float(query.temperatures[row]))
        values = log_softmax(x) if query.normalize[row] else x
        judge.close(
            f"{at} the logprob of token {token}", scores.logprobs[row], values[token], allowed
        )
        top = scores.top_ids[row, :k]
        if exact:
            ranked = order(x)
            judge.equal(
                f"{at} the rank of token {token}",
                int(scores.ranks[row]),
                ranked.tolist().index(token) + 1,
            )
            judge.equal(f"{at} top_ids", top, ranked[:k])
        else:
            best, worst = (
                1 + (x > x[token] + 2 * allowed).sum(),
                (x >= x[token] - 2 * allowed).sum(),
            )
            judge.require(
                best <= scores.ranks[row] <= worst,
                f"{at} the rank of token {token}",
                f"{best} to {worst}",
                scores.ranks[row],
            )
            judge.require(
                len({t for t in top.tolist() if 0 <= t < len(x)}) == k,
                f"{at} top_ids",
                f"{k} different ids",
                top,
            )
            judge.close(
                f"{at} top_logprobs", scores.top_logprobs[row, :k], -np.sort(-values)[:k], allowed
            )
        judge.close(
            f"{at} the logprobs of top_ids", scores.top_logprobs[row, :k], values[top], allowed
        )
        if query.entropy:
            judge.close(f"{at} the entropy", scores.entropy[row], entropy(x), allowed)
