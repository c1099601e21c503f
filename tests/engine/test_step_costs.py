"""What a request asks for is converted once, and not again for each token of each sample."""

import sys
from collections import Counter

import numpy as np
import pytest

from fd_backends import SamplingParams
from fd_backends.engine.outputs.detokenizer import Detokenizer
from fd_backends.sampling import plan
from fd_backends.sampling.builtin import BannedTokens
from fd_backends.sampling.history import History


def lines_run(work):
    count, earlier = 0, sys.gettrace()

    def trace(frame, event, arg):
        nonlocal count
        count += event == "line"
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def test_a_token_costs_the_same_however_many_stop_strings_may_be_starting():
    def cost(count):
        stops = ["#" * 255 + "b", *(f"#b{number}".ljust(256, "c") for number in range(count))]
        detokenizer = Detokenizer(stops, include_stop=False)
        assert detokenizer.push(b"#" * 300, may_stop=True) == ("#" * 45, None)
        return lines_run(lambda: detokenizer.push(b"####", may_stop=True))

    assert cost(127) == cost(1) < 50


def test_a_stop_string_before_min_tokens_is_released():
    detokenizer = Detokenizer(["ab", "bc"], include_stop=False)
    assert detokenizer.push(b"ab", may_stop=False) == ("a", None)
    assert detokenizer.push(b"c", may_stop=True) == ("", "bc")


@pytest.fixture
def sorted_ids(monkeypatch):
    """The number of ids that each row's edits had to be merged from."""
    counts, summed = [], plan._summed

    def counting(biases):
        counts.append(sum(len(ids) for ids, _ in biases))
        return summed(biases)

    monkeypatch.setattr(plan, "_summed", counting)
    return counts


def test_banned_ids_and_a_bias_are_not_merged_again_for_each_token(llm, sorted_ids):
    banned = [id_ for id_ in range(llm.engine.vocab_size) if id_ not in (7, 8)] * 20
    params = SamplingParams(
        n=2,
        max_tokens=4,
        logit_bias=dict.fromkeys(range(200), 50) | {7: 100},
        logits_processors=[BannedTokens(banned)],
    )
    assert [one.token_ids for one in llm.generate("a", params)[0].outputs] == [[7] * 4] * 2
    params.logit_bias = {9: 100, 8: 50}
    assert llm.generate("a", params)[0].outputs[0].token_ids == [8] * 4
    assert sorted_ids == []


def test_a_history_counts_as_a_counter_does_and_shares_the_prompts_ids():
    rng = np.random.default_rng(0)
    prompt_ids = np.unique(rng.integers(0, 400, 100, np.int32))
    history, output = History(prompt_ids), rng.integers(0, 400, 500).tolist()
    for end, token in enumerate(output, start=1):
        history.add(token)
        drafts = output[end : end + end % 3] * 2
        ids, counts = history.row(drafts)
        expected = dict.fromkeys(prompt_ids.tolist(), 0) | Counter(output[:end] + drafts)
        assert sorted(zip(ids.tolist(), counts.tolist(), strict=True)) == sorted(expected.items())
    assert lines_run(lambda: History(np.arange(50_000, dtype=np.int32))) < 50
