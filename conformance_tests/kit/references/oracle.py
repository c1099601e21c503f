"""Sampling and scoring as docs/sampling.md words them, in float64 and by plain sorting.

It shares no code with the engine or with any `Ops`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.models.checkpoints import Doubles
from conformance_tests.kit.tolerances import SAMPLED_MASS
from fd_backends.contract import LogprobQuery, Scores

_VALUES_AT_ONCE: Final = 1 << 18


def log_softmax(x: NDArray[Any]) -> Doubles:
    """The logprobs of each row, in float64."""
    shifted = x.astype(np.float64) - x.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def entropy(x: NDArray[Any]) -> Doubles:
    """The entropy in nats of each row's softmax."""
    return _entropy_of(log_softmax(x))


def _entropy_of(logs: Doubles) -> Doubles:
    return np.asarray(-(np.exp(logs) * np.where(logs > -np.inf, logs, 0)).sum(axis=-1))


def order(x: NDArray[Any]) -> NDArray[np.intp]:
    """Token ids from the likeliest to the least likely. Ties go to the lowest id."""
    return np.argsort(-x, kind="stable")


def processed(
    logits: NDArray[Any], temperature: float = 1, min_p: float = 0, top_k: int = 0, top_p: float = 1
) -> Doubles:
    """A row after its temperature, `min_p`, `top_k` and `top_p`, with -inf for what they drop."""
    x = logits.astype(np.float64) / (temperature or 1)
    if temperature and not (min_p or top_k or top_p < 1):
        return x
    ranked = order(x) if temperature else _top_ids(x, 1)
    mass = np.exp(x[ranked] - x.max())
    count = 1 if temperature == 0 else int((mass >= min_p).sum())
    count = min(count, top_k or count)
    if top_p < 1:
        count = min(count, 1 + int((np.cumsum(mass[:count]) < top_p * mass[:count].sum()).sum()))
    kept = np.full_like(x, -np.inf)
    kept[ranked[:count]] = x[ranked[:count]]
    return kept


def check_draw(
    judge: Judge,
    subject: str,
    token: int,
    row: NDArray[Any],
    uniform: float,
    slack: float = SAMPLED_MASS,
) -> None:
    """The token must be the one whose interval holds `uniform`. `row` is the processed logits."""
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
    row_numbers: Sequence[int] | None = None,
) -> None:
    """Compare a backend's answer to a query with the scores that these logits give.

    With `exact` the backend had these very logits, so that the order, ties included, is known.
    Otherwise tokens that lie within the limit of each other may change places. A failure
    calls the rows by their `row_numbers`.
    """
    for name, kind, shape in zip(
        Scores._fields, "fiiff", [(), (), (query.width,), (query.width,), ()], strict=True
    ):
        array = getattr(scores, name)
        wanted = (np.dtype(f"{kind}4"), (len(ids), *shape))
        judge.equal(f"the type and shape of {subject}: {name}", (array.dtype, array.shape), wanted)
    rows = np.flatnonzero((query.top_k >= 0) & (np.array(ids) >= 0))
    at_once = max(1, _VALUES_AT_ONCE // logits.shape[1])
    for k in np.unique(query.top_k[rows]).tolist():
        alike = rows[query.top_k[rows] == k]
        for part in np.split(alike, range(at_once, len(alike), at_once)):
            got = Scores(*(array[part] for array in scores))
            names = part if row_numbers is None else np.array(row_numbers)[part]
            rows_check = _RowsCheck(
                judge, subject, names, logits[part], some_rows(query, part), limit
            )
            rows_check.run(got, np.array(ids)[part], k, exact=exact)


def some_rows(query: LogprobQuery, rows: Any) -> LogprobQuery:
    """The part of a query that is about the given rows."""
    return LogprobQuery(
        temperatures=query.temperatures[rows],
        normalize=query.normalize[rows],
        top_k=query.top_k[rows],
        entropy=query.entropy,
    )


class _RowsCheck:
    """The scores of rows that ask for the same number of top tokens."""

    def __init__(
        self,
        judge: Judge,
        subject: str,
        names: NDArray[Any],
        logits: NDArray[Any],
        query: LogprobQuery,
        limit: float,
    ) -> None:
        self._judge, self._subject, self._names = judge, subject, names
        self._x = logits.astype(np.float64) / query.temperatures[:, None]
        self._logs = log_softmax(self._x)
        self._values = np.where(query.normalize[:, None], self._logs, self._x)
        self._entropy = query.entropy
        self._limit = limit
        self._scale = 1 / np.minimum(1.0, query.temperatures[:, None], dtype=np.float64)

    def _about(self, row: int, what: str) -> str:
        return f"{self._subject}, row {self._names[row]}: {what}"

    def _close(self, what: Callable[[int, int], str], actual: Any, expected: Any) -> None:
        def about(row: int, column: int) -> str:
            return self._about(row, what(row, column))

        self._judge.close(about, actual, expected, self._limit, self._scale)

    def run(self, scores: Scores[NDArray[Any]], ids: NDArray[Any], k: int, *, exact: bool) -> None:
        """Compare a backend's scores for these tokens, and its top `k`, with the oracle's."""
        values, top = self._values, scores.top_ids[:, :k]
        own = np.take_along_axis(values, ids[:, None], axis=1)
        self._close(lambda r, _: f"the logprob of token {ids[r]}", scores.logprobs[:, None], own)
        self._check_ranks(scores.ranks, ids, exact=exact)
        ordered = np.sort(top, axis=1)
        invalid = ((top < 0) | (top >= values.shape[1])).any(1) | (np.diff(ordered) == 0).any(1)
        for row in np.flatnonzero(invalid).tolist():
            self._judge.fail(self._about(row, "top_ids"), f"{k} different ids", top[row])
        if exact:
            for row, x in enumerate(self._x):
                self._judge.equal(self._about(row, "top_ids"), top[row], _top_ids(x, k))
        elif k:
            best = -np.sort(np.partition(-values, k - 1, axis=1)[:, :k], axis=1)
            self._close(lambda _, c: f"top_logprobs[{c}]", scores.top_logprobs[:, :k], best)
        self._close(
            lambda r, c: f"the logprob of the top token {top[r, c]}",
            scores.top_logprobs[:, :k],
            np.take_along_axis(values, top, axis=1),
        )
        if self._entropy:
            expected = _entropy_of(self._logs)[:, None]
            self._close(lambda *_: "the entropy", scores.entropy[:, None], expected)

    def _check_ranks(self, ranks: NDArray[Any], ids: NDArray[Any], *, exact: bool) -> None:
        x, own = self._x, np.take_along_axis(self._x, ids[:, None], axis=1)
        if exact:
            earlier = np.arange(x.shape[1]) < ids[:, None]
            best = worst = 1 + ((x > own) | ((x == own) & earlier)).sum(axis=1)
        else:
            slack = 2 * self._limit * self._scale
            best, worst = 1 + (x > own + slack).sum(axis=1), (x >= own - slack).sum(axis=1)
        for row in np.flatnonzero((ranks < best) | (ranks > worst)).tolist():
            wanted = " to ".join(map(str, sorted({best[row], worst[row]})))
            self._judge.fail(self._about(row, f"the rank of token {ids[row]}"), wanted, ranks[row])


def _top_ids(x: Doubles, k: int) -> NDArray[np.intp]:
    candidates = np.flatnonzero(x >= np.partition(x, -max(k, 1))[-max(k, 1)])
    return candidates[order(x[candidates])[:k]]
