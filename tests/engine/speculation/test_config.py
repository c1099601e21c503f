"""The option, in both engines' spellings, and the counts that come back."""

import json
from pathlib import Path

import pytest

from fd_backends import LLM, ConfigError, EngineOptions, SamplingParams
from fd_backends.engine.speculation.config import SpeculativeConfig, read_speculative_config
from tests.server.conftest import chunks_of, running


def ngram(**fields):
    return SpeculativeConfig(method="ngram", **fields)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"method": "ngram", "num_speculative_tokens": 4}, ngram(num_speculative_tokens=4)),
        ({"method": "ngram_match", "model": None}, ngram()),
        ({"model": "[ngram]"}, ngram()),
        ({"method": "ngram", "prompt_lookup_max": 1}, ngram(min_ngram_size=1, max_ngram_size=1)),
        ({"method": "ngram", "prompt_lookup_min": 7}, ngram(min_ngram_size=7, max_ngram_size=7)),
        (
            {"method": "ngram", "min_ngram_size": 3, "max_ngram_size": 4},
            ngram(min_ngram_size=3, max_ngram_size=4),
        ),
        (
            {"model": Path("a/b"), "draft_tensor_parallel_size": 1, "quantization": "w8a8"},
            SpeculativeConfig(method="draft_model", model="a/b", quantization="w8a8"),
        ),
    ],
)
def test_spellings(given, expected):
    assert read_speculative_config(given) == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        *[
            ({"method": m, "model": "x"}, f"method '{m}' is not")
            for m in ("mtp", "eagle", "suffix")
        ],
        ({"method": ["ngram"]}, "is not supported"),
        ({}, "needs the key 'method'"),
        ("ngram", "must be a dict"),
        ({"method": "draft_model"}, "needs the key 'model'"),
        ({"method": "ngram", "model": "a/b"}, "'ngram' has no key 'model'"),
        ({"model": "a/b", "prompt_lookup_max": 3}, "no key 'prompt_lookup_max'"),
        ({"method": "ngram", "benchmark_mode": True}, "no key 'benchmark_mode'"),
        (
            {"method": "ngram", "num_speculative_tokens": 0},
            "tokens: must be an integer from 1 to 64",
        ),
        ({"method": "ngram", "prompt_lookup_min": 4, "max_ngram_size": 3}, "=4 exceeds max_ngram"),
        ({"method": "ngram", "prompt_lookup_max": 4, "max_ngram_size": 3}, "two values"),
        ({"model": "a/b", "draft_tensor_parallel_size": 2}, "is not sharded"),
    ],
)
def test_refusals_name_their_cause(given, words):
    with pytest.raises(ConfigError, match=f"speculative_config.*{words}"):
        EngineOptions(speculative_config=given)


def test_steps_without_room_for_a_draft_are_refused(make_llm):
    with pytest.raises(ConfigError, match="raise max_num_batched_tokens"):
        make_llm(max_num_batched_tokens=1, speculative_config={"method": "ngram"})


def test_the_flag_takes_json(cli, model, monkeypatch):
    counts, close = [], LLM.close
    monkeypatch.setattr(
        LLM,
        "close",
        lambda llm: counts.append(llm.engine.stats().num_accepted_tokens) or close(llm),
    )
    command = ["generate", "the", "--model", model.folder, "--seed=1", "--max-tokens=9"]
    config = json.dumps({"model": str(model.folder), "adaptive": False})
    assert cli(*command, "--speculative-config", config)[:2] == cli(*command)[:2]
    assert (counts[0], counts[-1]) == (7, 0)
    status, _, errors = cli(*command, "--speculative-config", "ngram")
    assert status and "--speculative-config is not valid JSON" in errors
    status, _, errors = cli("bench", "--ops", "--speculative-config", config)
    assert status and "takes no --speculative-config" in errors


def test_streams_usage_and_metrics_report_the_counts(make_llm, model):
    config = {"model": model.folder, "adaptive": False, "num_speculative_tokens": 3}
    llm, fields = make_llm(speculative_config=config), {"max_tokens": 9, "ignore_eos": True}
    deltas = [*llm.stream("the", SamplingParams(**fields))]
    assert deltas[-1].num_accepted_tokens == 6
    with running(make_llm(speculative_config=config)) as server:
        whole = server.complete(n=2, **fields).json()
        streamed = server.complete(stream=True, stream_options={"include_usage": True}, **fields)
        counts = [server.metric(f"spec_decode_num_{n}_tokens_total") for n in ("draft", "accepted")]
    assert [
        one["usage"]["completion_tokens_details"] for one in (whole, chunks_of(streamed)[-1])
    ] == [
        {"accepted_prediction_tokens": count, "rejected_prediction_tokens": 0} for count in (12, 6)
    ]
    assert counts == [18, 18]
