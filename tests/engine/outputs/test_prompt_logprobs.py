import numpy as np
import pytest

from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts.script import Seq
from fd_backends import SamplingParams
from fd_backends.runner import OpsRunner

PROMPT = Seq("A", 39).tokens


def score(k=0, **params):
    return SamplingParams(max_tokens=0, prompt_logprobs=k, **params)


@pytest.fixture
def rows_run(monkeypatch):
    """The size of each step that reaches the runner."""
    sizes, forward = [], OpsRunner.forward
    monkeypatch.setattr(
        OpsRunner,
        "forward",
        lambda self, batch: sizes.append(len(batch.token_ids)) or forward(self, batch),
    )
    return sizes


@pytest.mark.parametrize("k", [0, 3, -1])
def test_each_entry_has_its_own_token_first_and_then_the_top(llm, model, k):
    [result] = llm.generate([PROMPT], score(k, entropy=True))
    expected = oracle.log_softmax(model.logits(PROMPT))
    assert result.prompt_logprobs[0] is None
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([], "length")
    for token, entry, row in zip(
        PROMPT[1:], result.prompt_logprobs[1:], expected[:-1], strict=True
    ):
        order = oracle.order(row).tolist()
        assert next(iter(entry)) == token and entry[token].rank == order.index(token) + 1
        assert set(entry) == {token, *order[: None if k < 0 else k]}
        np.testing.assert_allclose(
            [found.logprob for found in entry.values()], row[list(entry)], atol=1e-4
        )
        assert [found.rank for found in entry.values()][1:] == sorted(
            found.rank for found in list(entry.values())[1:]
        )
    np.testing.assert_allclose(result.prompt_entropy[1:], oracle.entropy(expected)[:-1], atol=1e-4)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_every_split_gives_the_same_entries(make_llm, llm, max_tokens):
    params = SamplingParams(max_tokens=max_tokens, prompt_logprobs=1)
    expected = llm.generate([PROMPT[:19]], params)[0].prompt_logprobs
    for chunk in range(1, 20):
        assert (
            make_llm(max_num_batched_tokens=chunk)
            .generate([PROMPT[:19]], params)[0]
            .prompt_logprobs
            == expected
        )


def test_one_token_has_only_its_none(llm):
    assert llm.generate([[5]], score())[0].prompt_logprobs == [None]


@pytest.mark.parametrize(
    ("first", "second", "rows"),
    [
        (score(3), score(3), 8),
        (score(3), score(1), 8),
        (score(1), score(3), 39),
        (SamplingParams(max_tokens=1), score(), 39),
        (score(), score(entropy=True), 39),
        (score(), score(logprobs_mode="raw_logits"), 39),
        (score(), score(logprobs_mode="temperature_logprobs", temperature=0.5), 39),
        (score(), SamplingParams(max_tokens=1), 8),
    ],
    ids=["same", "smaller k", "larger k", "unscored", "entropy", "logits", "temperature", "plain"],
)
def test_cached_scores_are_used_only_if_they_answer_the_question(
    make_llm, llm, rows_run, first, second, rows
):
    [expected] = make_llm(enable_prefix_caching=False).generate([PROMPT], second)
    llm.generate([PROMPT], first)
    for wanted in (rows, 8):  # After a miss, the cache has the new scores.
        rows_run.clear()
        [result] = llm.generate([PROMPT], second)
        assert (result.prompt_logprobs, result.prompt_entropy) == (
            expected.prompt_logprobs,
            expected.prompt_entropy,
        )
        assert sum(rows_run) == wanted


def test_score_of_a_blocks_first_token_belongs_to_that_block(make_llm, llm):
    other = [*PROMPT[:32], 7, 8, 9]
    llm.generate([PROMPT], score())
    assert (
        llm.generate([other], score())[0].prompt_logprobs
        == make_llm().generate([other], score())[0].prompt_logprobs
    )


def test_fully_cached_prompt_needs_no_step(llm, rows_run):
    [longer] = llm.generate([PROMPT], score())
    rows_run.clear()
    assert llm.generate([PROMPT[:32]], score())[0].prompt_logprobs == longer.prompt_logprobs[:32]
    assert rows_run == []


def test_requests_that_arrive_together_compute_their_prefix_once(make_llm, llm, rows_run):
    prompts = [Seq("context", 399).tokens + Seq(name, 19).tokens for name in "ABCD"]
    cached = llm.generate(prompts, score())
    assert rows_run == [419, 3 * 20]
    assert [result.num_cached_tokens for result in cached] == [0, 399, 399, 399]
    uncached = make_llm(enable_prefix_caching=False).generate(prompts, score())
    assert [result.prompt_logprobs for result in cached] == [
        result.prompt_logprobs for result in uncached
    ]
