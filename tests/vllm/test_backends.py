"""Other backends get the plugin with no code of their own."""

import dataclasses

import pytest

from conformance_tests.kit.models.recipes import RECIPES
from fd_backends.contract import RunnerLimits
from tests.levels import FULL_VLLM
from tests.runner.strict import static_plugins
from tests.vllm.comparing import prompts, run

GREEDY = {"temperature": 0, "max_tokens": 8, "prompt_logprobs": 0}


def assert_close(results, expected):
    """Only `cpu` gives the same bits under every schedule."""
    for (tokens, _, logprobs, *_), (own, _, own_logprobs, *_) in zip(
        results, expected, strict=True
    ):
        assert tokens == own
        for token, one, other in zip(tokens, logprobs, own_logprobs, strict=True):
            assert one[token][0] == pytest.approx(other[token][0], abs=1e-4)


def test_vllms_defaults_give_way_to_a_backends_limits(llm, make_vllm, plugins, monkeypatch):
    kind = type(plugins.backends["numpy"])
    limits = RunnerLimits(max_model_len=96, max_num_batched_tokens=16, max_num_seqs=2)
    limited = dataclasses.replace(kind.capabilities, limits=limits)
    monkeypatch.setattr(kind, "capabilities", limited)
    monkeypatch.setenv("FD_BACKEND", "numpy")
    unset = dict.fromkeys(["max_model_len", "max_num_batched_tokens", "max_num_seqs", "block_size"])
    theirs = make_vllm(**unset)
    assert theirs.model_config.max_model_len == 96
    assert_close(run(theirs, prompts(4), GREEDY), run(llm, prompts(4), GREEDY))


def test_a_backend_with_buckets_meets_no_new_shape(make_llm, make_vllm, plugins, monkeypatch):
    for module in ("fd_backends_vllm.options", "fd_backends.engine.lifecycle.startup"):
        monkeypatch.setattr(f"{module}.discover", lambda: static_plugins(plugins))
    monkeypatch.setenv("FD_BACKEND", "static")
    drafts = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    theirs = make_vllm(max_num_batched_tokens=200, max_num_seqs=20, speculative_config=drafts)
    expected = run(make_llm(backend="numpy"), prompts(10), GREEDY)
    assert_close(run(theirs, prompts(10), GREEDY), expected)
    with pytest.raises(Exception, match="max allowed: 5"):
        run(theirs, prompts(1), GREEDY | {"prompt_logprobs": 6})


@FULL_VLLM
def test_a_runner_shards_by_itself(make_llm, make_vllm, models, monkeypatch):
    folder = models[RECIPES["gemma3"]].folder
    monkeypatch.setenv("FD_BACKEND", "torch-cpu")
    theirs = make_vllm(folder, dtype="float32", additional_config={"tensor_parallel_size": 2})
    assert_close(run(theirs, prompts(4), GREEDY), run(make_llm(folder), prompts(4), GREEDY))
