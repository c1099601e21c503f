"""The logits are given through `LogitEdits.replacements`, so that only sampling is on trial."""

import numpy as np
import pytest

from conformance_tests.kit.cases.sampling import CASES, PADDING, edits_of, settings_of
from conformance_tests.kit.references import oracle
from conformance_tests.kit.references.sampling_checks import check_runner, one_row_each
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.driver import Driver
from conformance_tests.kit.scripts.script import Seq, ints
from fd_backends.contract import (
    LogitEdits,
    Replacements,
    SamplingPlan,
)


@pytest.mark.parametrize("case", CASES)
def test_sampling(subject, judge, case):
    """Each row goes alone through penalties, bias, mask, temperature, min_p, top_k and top_p.

    It then draws the token whose interval holds u, with ties going to the lowest id.
    """
    most = subject.max_sequences(70)
    driver = Driver(subject, subject.model, [[Seq(f"S{number}", 2)[:] for number in range(most)]])
    rows = list(CASES[case](driver.info.vocab_size))
    for batch in (*([row] for row in rows), rows[:most], (rows[::-1] * most)[:most]):
        check_runner(driver, judge, batch)


@pytest.mark.size
def test_sampling_wide_vocabulary(subject, judge):
    """Sampling holds over 152,003 ids, where a running float32 sum drifts."""
    driver = Driver(subject, subject.wide_model)
    for case in ("greedy", "draws", "filters", "penalties", "padding"):
        rows = list(CASES[case](driver.info.vocab_size))
        for first in range(0, len(rows), most := subject.max_sequences(16)):
            check_runner(driver, judge, rows[first : first + most])


def test_plan_leaves_no_residue(subject, judge):
    """A step's masks, penalties and settings are gone in the next step."""
    driver = Driver(subject, subject.model)
    size, (_, batch) = driver.info.vocab_size, one_row_each(driver, 7)
    plain = SamplingPlan(
        draw=plans.draw_settings(7, size, temperature=1, uniform=0.6),
        processed_query=plans.query(7),
    )
    before = driver.step(batch, plain)
    for case in ("masks", "penalties", "filters", "failures"):
        rows = list(CASES[case](size))[:7]
        driver.step(batch, SamplingPlan(draw=settings_of(rows), edits=edits_of(rows, replace=True)))
        judge.scenario = f"a plain step, a step with {case}, and the plain step again"
        for edits in (None, LogitEdits()):
            after = driver.step(
                batch,
                SamplingPlan(draw=plain.draw, edits=edits, processed_query=plain.processed_query),
            )
            judge.equal("token_ids", after.token_ids, before.token_ids)
            judge.same_bits(
                "the entropy", after.processed_scores.entropy, before.processed_scores.entropy
            )


def test_raw_and_processed_scores(subject, judge):
    """`raw_query` sees the logits before any edit, and `processed_query` what the draw saw."""
    driver = Driver(subject, subject.model)
    size, (seqs, batch) = driver.info.vocab_size, one_row_each(driver, 4)
    raw = np.stack([subject.model.logits(seq.tokens)[1] for seq in seqs])
    allowed = {0: [3, 8, 200], 2: [7, 100]}
    plan = SamplingPlan(
        draw=plans.draw_settings(4, size - PADDING, temperature=0.5, uniform=0.3),
        edits=LogitEdits(
            penalties=plans.presence([{3: 1}, {}, {7: 2}, {}], 1.5),
            bias=plans.sparse([{8: 2}, {5: 30}, {}, {}]),
            masks=plans.masks(allowed, size),
        ),
        raw_query=plans.query(
            4, top_k=[2, 0, -1, 5], temperature=[1, 1, 1, 0.5], normalize=[True, False, True, True]
        ),
        processed_query=plans.query(4, top_k=[3, -1, 2, 0], normalize=[True, True, False, True]),
    )
    judge.scenario = (
        "four rows at temperature 0.5; rows 0 and 2 are masked and penalised, "
        "and rows 0 and 1 biased"
    )
    result = driver.step(batch, plan)
    edited = raw.copy()
    edited[[0, 1, 0, 2], [8, 5, 3, 7]] += [2, 30, -1.5, -1.5]
    edited[:, -PADDING:] = -np.inf
    for row, ids in allowed.items():
        edited[row, ~np.isin(np.arange(size), ids)] = -np.inf
    limit, ids = subject.limit(subject.model), result.token_ids.tolist()
    judge.equal("the token of row 1", ids[1], 5)
    oracle.check_scores(judge, "raw_scores", result.raw_scores, raw, ids, plan.raw_query, limit)
    oracle.check_scores(
        judge,
        "processed_scores",
        result.processed_scores,
        edited / 0.5,
        ids,
        plan.processed_query,
        limit / 0.5,
    )


def test_read_logits(subject, judge):
    """`read_logits` returns a copy of the named rows, edited, and has no effect on `sample`."""
    driver = Driver(subject, subject.model)
    size, (seqs, batch) = driver.info.vocab_size, one_row_each(driver, 3)
    plan = driver.greedy_plan(batch)
    unread = driver.step(batch, plan)
    expected = np.stack([subject.model.logits(seqs[row].tokens)[1] for row in (0, 2)])
    expected[1, 9] += 50
    judge.scenario = (
        "three rows; read rows 0 and 2, with a penalty and a bias on row 2; overwrite them; sample"
    )
    handle = driver.runner.forward(batch)
    for edits in (
        LogitEdits(
            penalties=plans.presence([{}, {}, {9: 1}], -2), bias=plans.sparse([{}, {4: 9}, {9: 48}])
        ),
        LogitEdits(),
    ):
        rows = driver.runner.read_logits(handle, edits, ints([0, 2]))
        judge.equal("the type of the rows", rows.dtype, np.dtype(np.float32))
        judge.close("the rows", rows, expected, subject.limit(subject.model))
        expected[1, 9] -= 50
        rows.fill(0)
    driver.runner.sample(handle, plan)
    result = driver.collect(handle, batch, plan)
    judge.equal("token_ids", result.token_ids, unread.token_ids)
    judge.same_bits("top_logprobs", result.raw_scores.top_logprobs, unread.raw_scores.top_logprobs)

    judge.scenario = "three rows; read row 1, under a mask whose last word allows one id"
    handle = driver.runner.forward(batch)
    edits = LogitEdits(masks=plans.masks({1: [4, size - 2]}, size))
    [row] = driver.runner.read_logits(handle, edits, ints([1]))
    judge.equal("the ids left", np.flatnonzero(row > -np.inf).tolist(), [4, size - 2])
    driver.runner.sample(handle, plan)
    driver.collect(handle, batch, plan)

    judge.scenario = "three rows, of which rows 0 and 2 are replaced"
    replaced = Replacements(rows=ints([0, 2]), logits=np.eye(size, dtype=np.float32)[[123, 45]])
    result = driver.step(
        batch, SamplingPlan(draw=plan.draw, edits=LogitEdits(replacements=replaced))
    )
    judge.equal("token_ids", result.token_ids, ints([123, unread.token_ids[1], 45]))
