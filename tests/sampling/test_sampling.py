import dataclasses
import math
import re
from collections import Counter

import numpy as np
import pytest

from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER, TOKENIZER_SIZE
from conformance_tests.kit.references import oracle
from fd_backends import InvalidRequestError, SamplingParams
from fd_backends.sampling import RowProcessor
from fd_backends.sampling.uniform import uniforms
from tests.conftest import ROOT
from tests.scripted import say

PROMPT = [5, 80, 33, 120, 7]


class Logits(RowProcessor):
    def __init__(self, values):
        self.values = values

    def process(self, sequence, logits):
        logits[:] = -np.inf
        logits[list(self.values)] = list(self.values.values())
        return logits


def reply(llm, **params):
    return llm.generate([PROMPT], SamplingParams(**params))[0].outputs[0]


def test_uniform_is_the_documented_function():
    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    assert mix(0) == 0xE220A8397B1DCDAF  # SplitMix64's first output for the seed 0.
    table = re.findall(
        r"^\| (\d+) \| (\d+) \| (\d+) \| (\d+) \|$",
        (ROOT / "docs/sampling.md").read_text(),
        re.MULTILINE,
    )
    cases = [tuple(map(int, row[:3])) for row in table]
    expected = [
        (mix(mix(mix(seed) ^ index) ^ position) >> 40) / 2**24 for seed, index, position in cases
    ]
    assert uniforms(*zip(*cases, strict=True)).tolist() == expected
    assert [int(row[3]) / 2**24 for row in table] == expected


def test_samples_follow_the_distribution(llm):
    wanted = {3: 0.5, 50: 0.3, 200: 0.2}
    hook = Logits({token: math.log(p) for token, p in wanted.items()})
    [result] = llm.generate(
        [PROMPT], SamplingParams(n=100, max_tokens=40, seed=0, logits_processors=[hook])
    )
    counts = Counter(token for output in result.outputs for token in output.token_ids)
    assert [output.index for output in result.outputs] == list(range(100))
    assert (
        sum((counts[token] - 4000 * p) ** 2 / (4000 * p) for token, p in wanted.items()) < 13.8
    )  # Chi-squared, p = 0.001.


def test_seed_uses_all_64_bits_and_zero_is_a_seed(llm):
    seeds = [0, 0, 2**32, 2**63, None, None]
    replies = [tuple(reply(llm, seed=seed, ignore_eos=True).token_ids) for seed in seeds]
    assert replies[0] == replies[1] and len(set(replies)) == 5


def test_engine_seed_makes_unseeded_requests_repeatable(make_llm):
    first, second = (make_llm(seed=4).generate([PROMPT] * 2, SamplingParams()) for _ in range(2))
    assert first == second and first[0].outputs != first[1].outputs


@pytest.mark.parametrize("top_k", [0, -1, 331, 10**30])
def test_disabled_top_k_truncates_nothing(llm, top_k):
    output = reply(llm, top_k=top_k, max_tokens=1, logprobs=-1, logprobs_mode="processed_logprobs")
    assert sum(entry.logprob > -np.inf for entry in output.logprobs[0].values()) == TOKENIZER_SIZE


@pytest.mark.parametrize(
    "mode",
    [
        "raw_logprobs",
        "temperature_logprobs",
        "processed_logprobs",
        "raw_logits",
        "processed_logits",
    ],
)
def test_each_logprobs_mode_is_as_defined(llm, model, mode):
    raw = model.logits(PROMPT)[-1]
    edited = np.where(np.arange(331) < TOKENIZER_SIZE, raw + 3 * (np.arange(331) == 9), -np.inf)
    logits = {
        "raw": raw,
        "temperature": raw / 0.6,
        "processed": oracle.processed(edited, 0.6, 0.01, 20, 0.9),
    }[mode.partition("_")[0]]
    expected = oracle.log_softmax(logits) if mode.endswith("logprobs") else logits
    params = SamplingParams(
        max_tokens=1,
        temperature=0.6,
        min_p=0.01,
        top_k=20,
        top_p=0.9,
        logit_bias={9: 3},
        seed=0,
        logprobs=25,
        entropy=True,
        logprobs_mode=mode,
    )
    neighbour = SamplingParams(
        logprobs=1, logprobs_mode="processed_logits" if "raw" in mode else "raw_logits"
    )
    output = llm.generate([[1], PROMPT], [neighbour, params])[1].outputs[0]
    [entry] = output.logprobs
    assert list(entry) == list(dict.fromkeys([*output.token_ids, *oracle.order(logits)[:25]]))
    np.testing.assert_allclose(
        [found.logprob for found in entry.values()], expected[list(entry)], atol=1e-4
    )
    assert output.entropy == [pytest.approx(oracle.entropy(logits), abs=1e-4)]
    assert output.cumulative_logprob == entry[output.token_ids[0]].logprob


@pytest.mark.parametrize(("temperature", "entropy"), [(1, 0.582), (0.5, 0.365), (0, 0)])
def test_entropy_of_two_allowed_tokens(llm, temperature, entropy):
    output = reply(
        llm,
        max_tokens=1,
        temperature=temperature,
        entropy=True,
        logprobs_mode="processed_logprobs",
        logits_processors=[Logits({4: 10, 8: 9})],
    )
    assert output.entropy == [pytest.approx(entropy, abs=1e-3)] and output.logprobs is None


def test_logprobs_of_zero_reports_the_drawn_token(llm):
    output = reply(llm, max_tokens=3, logprobs=0, seed=0)
    assert [list(entry) for entry in output.logprobs] == [[token] for token in output.token_ids]


def test_min_tokens_holds_back_every_stop_token(llm):
    output = reply(
        llm,
        min_tokens=4,
        stop_token_ids=[9],
        logit_bias={EOS_IDS[0]: 90, EOS_IDS[1]: 80, 9: 70, 10: 60},
    )
    assert output.token_ids == [10, 10, 10, 10, EOS_IDS[0]]


def test_ignore_eos_draws_it_and_goes_on(llm):
    assert (
        reply(llm, max_tokens=3, ignore_eos=True, logit_bias={EOS_IDS[1]: 90}).token_ids
        == [EOS_IDS[1]] * 3
    )


@pytest.mark.parametrize(
    ("word", "text", "kept"),
    [("the", "x the", "x "), ("the", "the", ""), ("cab", "cb cab", "cb ca"), (" cab", "cab", "ca")],
)
def test_bad_word_loses_its_last_token(llm, word, text, kept):
    wanted, count = TOKENIZER.encode(text).ids, len(TOKENIZER.encode(kept).ids)
    drawn = llm.generate("x", say(text, bad_words=[word]))[0].outputs[0].token_ids
    assert drawn[:count] == wanted[:count] and drawn[count] != wanted[count]


@pytest.mark.parametrize(
    "params",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": math.inf},
        {"temperature": 1e-40},
        {"temperature": "1"},
        {"top_p": 1.1},
        {"top_p": math.nan},
        {"top_k": -2},
        {"top_k": 1.5},
        {"min_p": -0.1},
        {"n": 0},
        {"n": True},
        {"repetition_penalty": 0},
        {"presence_penalty": 3},
        {"frequency_penalty": math.nan},
        {"max_tokens": -1},
        {"min_tokens": 17},
        {"n": 2, "max_tokens": 0},
        {"seed": -2},
        {"seed": 2**64},
        {"logprobs": -2},
        {"logprobs": 332},
        {"prompt_logprobs": 332},
        {"logprobs_mode": "cooked"},
        {"logit_bias": {3: math.nan}},
        {"logit_bias": {"3": 1}},
        {"logit_bias": {TOKENIZER_SIZE: 1}},
        {"stop": [""]},
        {"stop": [3]},
        {"stop_token_ids": [999]},
        {"bad_words": [""]},
        {"ignore_eos": "no"},
        {"guided_decoding": {"regex": "a"}},
        {"logits_processors": [print]},
        {"logits_processors": ["unknown"]},
        {"logits_processors": [("thinking_budget", {"max_tokens": -1})]},
        {"observers": ["entropy_summary"] * 2},
        {"min_tokens": 5000, "max_tokens": None},
    ],
    ids=str,
)
def test_bad_value_is_refused_by_name(llm, params):
    with pytest.raises(InvalidRequestError) as refusal:
        llm.generate([PROMPT], SamplingParams(**params))
    assert isinstance(refusal.value, ValueError) and refusal.value.field == next(iter(params))


def test_params_do_not_follow_the_callers_later_changes():
    bias, stop = {1: 2.0}, ["a"]
    params = SamplingParams(logit_bias=bias, stop=stop)
    bias[1], stop[0] = math.nan, ""
    assert dataclasses.replace(params) == SamplingParams(logit_bias={1: 2.0}, stop="a")
