"""The number of drafts follows what is accepted and what rows cost. The costs are made up here."""

import pytest

from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams
from fd_backends.engine.speculation import costs
from fd_backends.engine.speculation.costs import StepCosts
from tests.engine.speculation.drafting import Dictated, dictate

PARAMS = SamplingParams(max_tokens=200, seed=1, ignore_eos=True)
CPU = StepCosts((1, 2, 8), (0.1, 0.11, 0.2))
GPU = StepCosts((1, 64, 128), (0.004, 0.0045, 0.006))


@pytest.fixture
def run(make_llm, monkeypatch):
    def run(pattern, step=CPU, drafter=None, count=1, **config):
        prompts = [Seq(f"P{number}", 5).tokens for number in range(count)]
        replies = {
            tuple(result.prompt_token_ids): result.outputs[0].token_ids
            for result in make_llm().generate(prompts, PARAMS)
        }
        monkeypatch.setattr(costs.TrialSteps, "measure", lambda trials: step)
        llm = make_llm(speculative_config={"method": "ngram"} | config)
        asked, speculator = [], llm.engine._started.speculator
        dictate(llm, lambda one: asked.append(one) or replies[one.prompt], pattern)
        speculator._drafter_costs = drafter
        results = llm.generate(prompts, PARAMS)
        assert [result.outputs[0].token_ids for result in results] == [*replies.values()]
        stats = llm.engine.stats()
        return stats.num_drafted_tokens, stats.num_accepted_tokens, len(asked)

    return run


@pytest.mark.parametrize(("limit", "expected"), [(1, 99), (3, 149), (7, 174)])
def test_right_drafts_grow_to_the_upper_limit(run, limit, expected):
    drafted, accepted, _ = run("1", num_speculative_tokens=limit)
    assert expected - 2 <= drafted == accepted <= expected


def test_wrong_drafts_soon_get_no_rows_and_right_ones_get_them_back(run):
    assert run("0")[0] < 30
    assert run("0" * 100 + "1" * 100)[1] > 70


def test_drafts_that_are_often_wrong_are_short(run):
    drafted, accepted, _ = run("10")
    assert accepted > 90 and drafted < 3 * accepted


def test_a_batch_whose_rows_cost_their_full_time_gets_no_drafts(run):
    linear = StepCosts((1, 4, 8), (0.1, 0.11, 0.22))
    assert run("1", linear, count=1)[1] > 140
    assert run("1", linear, count=16) == (0, 0, 0)


def test_the_same_batch_gets_drafts_on_a_gpu_unless_that_is_disabled(run):
    assert run("1", GPU, count=16)[1] > 16 * 150
    assert run("1", GPU, count=16, disable_by_batch_size=16) == (0, 0, 0)


def test_a_draft_model_that_does_not_pay_is_only_probed(run):
    small = StepCosts((1, 8), (0.01, 0.02))
    assert run("0", drafter=small)[2] < 25
    assert run("0" * 30 + "1" * 170, drafter=small)[1] > 100


@pytest.mark.parametrize(("backlog", "is_read"), [(1000, True), (8000, False)])
def test_a_draft_model_reads_no_prompt_that_the_reply_cannot_repay(
    run, monkeypatch, backlog, is_read
):
    monkeypatch.setattr(Dictated, "backlog", lambda self, sequence: backlog)
    assert (run("1", drafter=StepCosts((1, 8), (0.01, 0.02)))[2] > 0) is is_read


def test_on_a_quick_device_steps_overlap_again_while_nothing_is_accepted(run):
    assert run("0", CPU)[2] >= 198
    assert run("0", StepCosts((1, 8), (0.004, 0.008)))[2] < 80


def test_costs_lie_on_the_line_through_the_nearest_points():
    assert [CPU(rows) for rows in (1, 2, 5, 8, 14)] == pytest.approx([0.1, 0.11, 0.155, 0.2, 0.29])


def test_steps_are_timed_until_they_grow_steeply_and_noise_is_dropped(make_llm, monkeypatch):
    slow_once = {2: 9.0}
    monkeypatch.setattr(
        costs.TrialSteps, "_time", lambda trials, rows, _: slow_once.pop(rows, 1 + rows / 8)
    )
    measured = make_llm(speculative_config={"method": "ngram"}).engine._started.speculator._costs
    assert measured == StepCosts((1, 2, 4, 8, 16), (1.125, 1.25, 1.5, 2, 3))
