import dataclasses

import numpy as np
import pytest

from conformance_tests.kit.models.tokenizer import TOKENIZER
from fd_backends import InvalidRequestError, SamplingParams
from fd_backends.sampling import Edits, Observer, Processor, RowProcessor
from tests.scripted import say

BASE = SamplingParams(max_tokens=8, seed=0, ignore_eos=True)


class Sparse(Processor):
    def __init__(self, function):
        self.function = function

    def edits(self, sequence):
        return self.function(sequence)


class Row(RowProcessor):
    def __init__(self, function):
        self.function = function

    def process(self, sequence, logits):
        return self.function(logits)


class Collects(Observer):
    def observe(self, sequence, token):
        sequence.state.setdefault("seen", []).append(token)

    def result(self, sequence):
        return sequence.state["seen"]


@pytest.mark.parametrize("backend", ["cpu", "torch-cpu", "numpy"])
def test_hooks_run_in_order_after_penalties_and_bias_and_before_bans(make_llm, model, backend):
    hooks = [
        Sparse(lambda _: Edits(bias={7: 1})),
        Row(lambda row: 2 * row),
        Sparse(lambda _: Edits(bias={7: 4}, ban=[8])),
    ]
    params = SamplingParams(
        max_tokens=1,
        repetition_penalty=4,
        logit_bias={7: 0.5},
        bad_words=["a"],
        logits_processors=hooks,
        logprobs=-1,
        logprobs_mode="processed_logits",
    )
    [entry] = make_llm(backend=backend).generate([[7]], params)[0].outputs[0].logprobs
    raw = model.logits([7])[0]
    penalised = raw[7] / 4 if raw[7] > 0 else raw[7] * 4
    expected = [2 * (penalised + 0.5 + 1) + 4, -np.inf, 2 * raw[9], -np.inf]
    np.testing.assert_allclose(
        [entry[id_].logprob for id_ in (7, 8, 9, TOKENIZER.token_to_id("a"))], expected, atol=1e-3
    )


def test_hook_sees_each_position_once_through_chunking_and_preemption(make_llm):
    calls = []
    hook = Sparse(lambda sequence: calls.append((sequence.index, len(sequence.output_token_ids))))
    llm = make_llm(num_blocks=4, max_num_batched_tokens=5, enable_prefix_caching=False)
    llm.generate(
        [[1] * 12], dataclasses.replace(BASE, n=3, max_tokens=30, logits_processors=[hook])
    )
    assert llm.engine.stats().num_preemptions > 0
    assert sorted(calls) == [(index, position) for index in range(3) for position in range(30)]


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (Sparse(lambda _: 1 / 0), "ZeroDivisionError"),
        (Sparse(lambda _: {3: 1.0}), "must return Edits or None"),
        (Sparse(lambda _: Edits(ban=[331])), "Edits.ban must hold token ids from 0 to 330"),
        (Sparse(lambda _: Edits(bias={-1: 1})), "Edits.bias must hold token ids"),
        (Sparse(lambda _: Edits(bias={1: np.nan})), "NaN"),
        (Sparse(lambda _: Edits(allow=[])), "no token is left"),
        (Sparse(lambda sequence: sequence.output_token_ids.append(1)), "AttributeError"),
        (Row(lambda row: row[:5]), "must return 331 logits"),
        (Row(lambda row: None), "must return 331 logits"),
        (Row(lambda row: row * np.nan), "NaN"),
    ],
)
def test_failing_hook_ends_only_its_own_request(llm, hook, cause):
    [alone] = llm.generate("b", BASE)
    broken, healthy = llm.generate(
        ["a", "b"], [dataclasses.replace(BASE, logits_processors=[hook]), BASE]
    )
    assert broken.outputs[0].finish_reason == "error" and cause in broken.outputs[0].error
    assert healthy.outputs == alone.outputs


def test_observer_gets_what_logprobs_would_report_and_adds_no_field(llm):
    [observed] = llm.generate(
        "a", dataclasses.replace(BASE, n=2, observers=[Collects(), "entropy_summary"])
    )
    [reported] = llm.generate("a", dataclasses.replace(BASE, n=2, logprobs=0, entropy=True))
    for quiet, loud in zip(observed.outputs, reported.outputs, strict=True):
        seen = [
            (token.token_id, token.logprob, token.rank, token.entropy)
            for token in quiet.observations["Collects"]
        ]
        assert seen == [
            (id_, entry[id_].logprob, entry[id_].rank, entropy)
            for id_, entry, entropy in zip(loud.token_ids, loud.logprobs, loud.entropy, strict=True)
        ]
        summary = {
            "count": 8,
            "mean": pytest.approx(np.mean(loud.entropy)),
            "min": min(loud.entropy),
            "max": max(loud.entropy),
        }
        assert quiet.observations["entropy_summary"] == summary
        assert quiet.logprobs is quiet.entropy is None


def test_observer_cannot_write_to_a_result(llm):
    class Meddles(Observer):
        def observe(self, sequence, token):
            token.token_id = 0

    output = llm.generate("a", dataclasses.replace(BASE, observers=[Meddles()]))[0].outputs[0]
    assert output.finish_reason == "error" and "FrozenInstanceError" in output.error


@pytest.mark.parametrize(
    ("prompt", "wish", "budget", "text"),
    [
        ("q<think>", "abcdefg", 3, "abc</think>efg"),
        ("q<think>", "abc", 0, "</think>bc"),
        ("q", "<think>abcde", 2, "<think>ab</think>de"),
        ("q<think>", "a</think>bcde", 3, "a</think>bcde"),
        ("q<think></think>", "abcde", 1, "abcde"),
        ("<think>q<|eot|>", "abcde", 1, "abcde"),
    ],
)
def test_thinking_budget_ends_only_thinking_that_runs_over(llm, prompt, wish, budget, text):
    params = say(wish, [("thinking_budget", {"max_tokens": budget})])
    output = llm.generate(prompt, params)[0].outputs[0]
    assert (output.text, output.answer) == (text, text.rpartition("</think>")[2])


def test_thinking_budget_is_refused_for_a_model_that_cannot_think(make_llm, edited):
    folder = edited()
    (folder / "tokenizer.json").write_text(
        (folder / "tokenizer.json").read_text().replace("think>", "other>")
    )
    params = say("a", [("thinking_budget", {"max_tokens": 0})], enable_thinking=None)
    with pytest.raises(InvalidRequestError, match=r"logits_processors.*reasoning_end"):
        make_llm(folder).generate("q", params)
    named = make_llm(folder, reasoning_start="<other>", reasoning_end="</other>")
    assert named.generate("q<other>", params)[0].outputs[0].text == "</other>"
