"""Holding a backend's sampling of some `Row`s against the oracle, as ops or through a runner."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.cases.sampling import Row, describe, edits_of, settings_of
from conformance_tests.kit.judge import Judge
from conformance_tests.kit.references import oracle
from conformance_tests.kit.references.shadow import Shadow
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Seq
from conformance_tests.kit.tolerances import SAMPLED_VALUE
from fd_backends.contract import ALL_BANNED, NOT_FINITE, SamplingPlan, Scores, StepBatch

_TOP_K = 6


def one_row_each(driver: Driver, count: int) -> tuple[list[Seq], StepBatch]:
    """Make so many short sequences, and a batch that samples one row of each."""
    seqs = [Seq(f"S{number}", 2) for number in range(count)]
    return seqs, driver.batch([seq[:].only(draws=1) for seq in seqs])


def check_runner(driver: Driver, judge: Judge, rows: Sequence[Row]) -> None:
    """The logits are given through `LogitEdits.replacements`, so that only sampling is on trial."""
    plan = SamplingPlan(
        draw=settings_of(rows),
        edits=edits_of(rows, replace=True),
        processed_query=plans.query(len(rows), top_k=_TOP_K),
    )
    judge.scenario = f"{len(rows)} rows, the first being {rows[0]}"
    result = driver.step(one_row_each(driver, len(rows))[1], plan)
    assert result.processed_scores is not None
    _check_results(judge, rows, result.token_ids, result.processed_scores)


def check_ops(shadow: Shadow, rows: Sequence[Row]) -> None:
    """Edit, draw and score, as the shared runner does."""
    ops, judge = shadow.ops, shadow.judge
    judge.scenario = f"{len(rows):,} rows of {len(rows[0].logits):,} logits"
    [logits] = ops.upload([np.stack([row.logits for row in rows])])
    edited = ops.edit_logits(logits, edits_of(rows, replace=False))
    expected = np.stack([row.edited() for row in rows])
    judge.close("edit_logits: result", shadow.host(edited), expected, SAMPLED_VALUE)
    ids, processed = ops.draw(edited, settings_of(rows), True)
    scores = ops.logprobs(processed, ids, plans.query(len(rows), top_k=_TOP_K))
    _check_results(judge, rows, shadow.host(ids), Scores(*ops.download(scores)()))


def _check_results(
    judge: Judge, rows: Sequence[Row], tokens: NDArray[Any], scores: Scores[NDArray[Any]]
) -> None:
    """A row that repeats an earlier one, with the same results, needs no second look."""
    seen, query = set(), plans.query(1, top_k=_TOP_K)
    for number, row in enumerate(rows):
        token, own = int(tokens[number]), Scores(*(a[number : number + 1] for a in scores))
        if (key := (id(row), token, *(array.tobytes() for array in own))) in seen:
            continue
        seen.add(key)
        judge.scenario = describe(rows, number)
        if not np.isfinite(top := row.drawable().max()):
            judge.equal("the failed draw", token, ALL_BANNED if top == -np.inf else NOT_FINITE)
            continue
        logits = row.processed()
        oracle.check_draw(judge, "the drawn token", token, logits, row.uniform)
        oracle.check_scores(
            judge, "processed_scores", own, logits[None], [token], query, SAMPLED_VALUE, exact=True
        )
