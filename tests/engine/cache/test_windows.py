"""Blocks behind a sliding window are freed, and no result changes."""

import dataclasses
import logging
import random

import numpy as np
import pytest

from conformance_tests.kit.models.recipes import MOE_RECIPES, POISON, RECIPES
from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts.script import Seq
from fd_backends import LLM, InvalidRequestError, SamplingParams
from fd_backends.contract import CacheGroup
from fd_backends.engine.lifecycle import cache_sizing
from fd_backends.runner import OpsRunner
from tests.engine.cache.watching import Watch
from tests.engine.speculation.drafting import dictate
from tests.levels import CI
from tests.scripted import drain

MODELS = {
    "all": RECIPES["mistral"].with_poison(),  # Its window is 11.
    "mixed": RECIPES["qwen2"].but("4-layers", num_hidden_layers=4).with_poison(),  # 1 full, 3 of 9.
    "experts": MOE_RECIPES["mixtral"].with_poison(),
}
TEXTS = [Seq(name, 120).tokens for name in "AB"]
PARAMS = [
    SamplingParams(max_tokens=25, temperature=0, logprobs=1, ignore_eos=True),
    SamplingParams(max_tokens=12, seed=1, n=3, prompt_logprobs=0, logprobs=0, ignore_eos=True),
    SamplingParams(max_tokens=0, prompt_logprobs=2),
    SamplingParams(max_tokens=30, seed=2, prompt_logprobs=1, logprobs=0, stop=["ab"]),
]
SHORT = SamplingParams(max_tokens=4, seed=0, logprobs=0, ignore_eos=True)


@pytest.fixture(scope="module")
def unconstrained(models):
    """For each model, an engine with one block table that keeps every position."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_sizing, "_MAX_CACHE_GROUPS", 1)
        patch.setattr(cache_sizing, "_windows", lambda infos: (None,))
        llms = {
            name: LLM(models[recipe].folder, backend="cpu", enable_prefix_caching=False)
            for name, recipe in MODELS.items()
        }
    yield llms
    for llm in llms.values():
        llm.close()


def facts(result):
    outputs = [
        (one.token_ids, one.logprobs, one.finish_reason, np.asarray(one.routed_experts).tolist())
        for one in result.outputs
    ]
    return result.prompt_logprobs, outputs


def check_against_transformers(model, result):
    output, prompt = result.outputs[0], result.prompt_token_ids
    tokens = prompt + output.token_ids
    entries = [*(result.prompt_logprobs or [])[1:], *(output.logprobs or [])]
    expected = oracle.log_softmax(model.logits(tokens))[range(len(tokens) - 1), tokens[1:]]
    first = len(tokens) - len(entries)
    actual = [entry[token].logprob for token, entry in zip(tokens[first:], entries, strict=True)]
    np.testing.assert_allclose(actual, expected[first - 1 :], atol=1e-4)


def random_engine(rng, make_llm, folder):
    block_size, drafts = (
        rng.choice([1, 4, 4, 16]),
        rng.choice([None, None, "ngram", "model", "1101"]),
    )
    speculation = drafts and {"adaptive": False, "num_speculative_tokens": rng.randint(1, 6)} | (
        {"model": folder} if drafts == "model" else {"method": "ngram"}
    )
    llm = make_llm(
        folder,
        block_size=block_size,
        num_blocks=rng.choice([48, 64, 128, 512]) // block_size,
        max_num_batched_tokens=rng.choice([3, 16, 17, 512]),
        max_num_seqs=rng.choice([2, 3, 64]),
        enable_prefix_caching=rng.random() < 0.8,
        async_scheduling=rng.random() < 0.6,
        num_threads=1,
        speculative_config=speculation,
    )
    return llm, drafts


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(n, marks=CI) for n in range(4, 40))])
@pytest.mark.parametrize("name", MODELS)
def test_every_schedule_gives_the_bits_of_a_cache_that_frees_nothing(
    make_llm, models, unconstrained, name, seed
):
    rng, model = random.Random(f"{name}-{seed}"), models[MODELS[name]]
    llm, drafts = random_engine(rng, make_llm, model.folder)
    engine, watch, expected, stream = llm.engine, Watch(llm.engine), {}, []
    if drafts == "1101":
        dictate(llm, lambda one: expected[one.request_id].outputs[one.index].token_ids, drafts)
    for id_ in map(str, range(9)):
        params = dataclasses.replace(rng.choice(PARAMS), return_routed_experts=name == "experts")
        text = rng.randrange(2)
        prompt = TEXTS[text][: rng.choice([1, 16, 17, 32, 47, 48, 96, 110])]
        prompt += rng.choice([[], [], TEXTS[1 - text][:5], [POISON] * 5])
        prompt = prompt[: engine.max_sequence_length - params.max_tokens - 1]
        [expected[id_]] = unconstrained[name].generate([prompt], params)
        engine.add(engine.prepare(prompt, params, request_id=id_))
        for _ in range(rng.choice([0, 0, 2, 9, 40])):
            stream += engine.step() if engine.has_unfinished_requests() else []
        if POISON in prompt or rng.random() < 0.1:
            for _ in range(rng.choice([0, 20])):
                stream += engine.step() if engine.has_unfinished_requests() else []
            engine.abort(id_)
    results = drain(engine, stream)
    whole = [
        id_
        for id_, result in results.items()
        if POISON not in result.prompt_token_ids
        and "abort" not in [one.finish_reason for one in result.outputs]
    ]
    for id_ in whole:
        assert facts(results[id_]) == facts(expected[id_])
    check_against_transformers(model, results[whole[-1]])
    watch.check_owners()
    assert engine.stats().num_free_blocks == engine.stats().num_blocks


@pytest.mark.parametrize("overlaps", [False, True])
def test_a_prompt_may_be_longer_than_the_cache(make_llm, models, overlaps, caplog):
    model = models[MODELS["all"]]
    with caplog.at_level(logging.INFO, "fd_backends"):
        llm = make_llm(model.folder, num_blocks=2, max_model_len=200, async_scheduling=overlaps)
    assert "a cache of 32 tokens" in caplog.text and "fits a context of 200" in caplog.text
    Watch(llm.engine)
    [result] = llm.generate([TEXTS[0]], dataclasses.replace(PARAMS[0], prompt_logprobs=0))
    check_against_transformers(model, result)
    assert (llm.engine.max_sequence_length, llm.engine.stats().num_preemptions) == (200, 0)


def test_mixed_layers_hold_only_what_each_needs(make_llm, models):
    """Of 4 x 14 blocks, each of three windowed layers needs 4, which leaves the full one 44."""
    llm = make_llm(models[MODELS["mixed"]].folder, block_size=4, num_blocks=14)
    assert (llm.engine.max_sequence_length, llm.engine.stats().num_blocks) == (44 * 4 + 1, 14)
    prompt, watch = (TEXTS[0] + TEXTS[1])[: 44 * 4 + 1 - 4], Watch(llm.engine)
    check_against_transformers(models[MODELS["mixed"]], llm.generate([prompt], SHORT)[0])
    assert (watch.max_held, llm.engine.stats().num_preemptions) == (56, 0)
    with pytest.raises(InvalidRequestError, match="do not fit a cache of 176"):
        llm.generate([[*prompt, 5]], SHORT)


def test_a_prefix_hit_needs_only_the_window_before_its_end(make_llm, models, unconstrained):
    llm = make_llm(models[MODELS["all"]].folder, block_size=4, num_blocks=8)
    llm.generate([TEXTS[0][:100]], SHORT)
    longer, shorter = TEXTS[0][:110], TEXTS[0][:50]
    for prompt, cached in ((longer, 100), (shorter, 0)):
        [result] = llm.generate([prompt], SHORT)
        assert result.num_cached_tokens == cached
        assert facts(result) == facts(unconstrained["all"].generate([prompt], SHORT)[0])


@pytest.mark.parametrize("name", ["all", "mixed"])
def test_blocks_that_left_the_window_stay_cached_until_they_are_needed(make_llm, models, name):
    llm = make_llm(models[MODELS[name]].folder, block_size=4)
    llm.generate([TEXTS[0]], PARAMS[3])
    [result] = llm.generate([TEXTS[0][:50] + TEXTS[1][:9]], PARAMS[3])
    assert result.num_cached_tokens == 47  # The row before the first new score runs again.


def test_a_model_that_drafts_for_itself_stays_right_while_its_window_moves(make_llm, models):
    folder = models[MODELS["all"]].folder
    drafts = {"model": folder, "adaptive": False, "num_speculative_tokens": 3}
    llm = make_llm(folder, block_size=4, num_blocks=6, speculative_config=drafts)
    [result] = llm.generate([TEXTS[0][:5]], dataclasses.replace(SHORT, max_tokens=90))
    assert result.num_accepted_tokens == result.num_drafted_tokens > 60


def test_a_draft_model_without_a_window_keeps_every_block(make_llm, models, model):
    drafts = {"model": model.folder, "adaptive": False}
    llm = make_llm(models[MODELS["all"]].folder, num_blocks=4, speculative_config=drafts)
    assert llm.engine.max_sequence_length == 65


def test_a_runner_that_reports_no_groups_gets_one_whole_table(make_llm, models, monkeypatch):
    load, forward, tables = OpsRunner.load_model, OpsRunner.forward, []

    def loading(runner, spec):
        info = load(runner, dataclasses.replace(spec, max_cache_groups=1))
        return dataclasses.replace(info, cache_groups=(CacheGroup(),))

    def recording(runner, batch):
        tables.append((batch.layout.block_tables[0].tolist(), batch.other_layouts))
        return forward(runner, batch)

    monkeypatch.setattr(OpsRunner, "load_model", loading)
    monkeypatch.setattr(OpsRunner, "forward", recording)
    make_llm(models[MODELS["mixed"]].folder).generate([TEXTS[0][:100]], SHORT)
    assert tables[-1] == ([*range(7)], ())


def test_groups_come_back_after_sleep_and_an_update(make_llm, models, unconstrained):
    folder = models[MODELS["mixed"]].folder
    llm = make_llm(folder, block_size=4, num_blocks=14)
    llm.sleep()
    llm.wake_up()
    [result], [expected] = (
        one.generate([TEXTS[0]], SHORT) for one in (llm, unconstrained["mixed"])
    )
    assert facts(result) == facts(expected)
    other = models[dataclasses.replace(MODELS["mixed"].retrained(), poisoned=False)]
    llm.sleep(level=2)
    llm.wake_up()
    llm.update_weights(other.folder)
    check_against_transformers(other, llm.generate([TEXTS[0]], SHORT)[0])
