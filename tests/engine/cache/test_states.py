"""Recurrent state: which rows a snapshot saves, who may share it, and what NaN does to it.

tests/engine/test_exactness.py shows that no schedule changes a bit.
"""

import dataclasses

import pytest

from conformance_tests.kit.models.recipes import POISON, RECURRENT_RECIPES
from conformance_tests.kit.scripts.script import Seq
from fd_backends import GuidedDecodingParams, SamplingParams
from fd_backends.engine.cache.states import StateCache
from tests.engine.cache.watching_states import watch_states

A, B, C, D = (Seq(name, 200).tokens for name in "ABCD")
SHORT = SamplingParams(max_tokens=3, seed=0, logprobs=0, ignore_eos=True)
SCORED = dataclasses.replace(SHORT, prompt_logprobs=1)
# As in Qwen3.5's, the generation prompt opens thinking that later turns leave out.
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|eot|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n<think>\n"
    "{% if enable_thinking is false %}\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.fixture(scope="module")
def model(models):
    return models[RECURRENT_RECIPES["qwen3.5"].with_poison()]


@pytest.fixture
def start(make_llm):
    """Each engine is watched, and its `positions` are those of the rows that it has computed."""

    def make(**options):
        llm = make_llm(chat_template=TEMPLATE, **options)
        llm.watches = watch_states(llm.engine)
        llm.positions = count_rows(llm.engine.runner)
        return llm

    return make


def count_rows(runner):
    positions, forward = [], runner.forward
    runner.forward = lambda batch: positions.extend(batch.layout.positions) or forward(batch)
    return positions


def rows_before(end, positions):
    """How many rows before a position were computed since the last call."""
    count = sum(position < end for position in positions)
    positions.clear()
    return count


def facts(results):
    return [(result.prompt_logprobs, result.outputs) for result in results]


@pytest.fixture
def uncached(make_llm):
    return make_llm(enable_prefix_caching=False, chat_template=TEMPLATE)


def rows_of_next_turns(llm, params, thinks=True):
    """For prompts that end all over a block, the shared rows that their next turns compute."""
    counts, options = [], {"chat_template_kwargs": {"enable_thinking": thinks}}
    for length in range(min(llm.engine.options.block_size, 16)):
        turns = [{"role": "user", "content": chr(65 + length) * (50 + length)}]
        [first] = llm.chat(turns, params, **options)
        turns += [{"role": "assistant", "content": "x"}, {"role": "user", "content": "y"}]
        llm.positions.clear()
        [second] = llm.chat(turns, params, **options)
        pairs = zip(first.prompt_token_ids, second.prompt_token_ids, strict=False)
        shared = next(at for at, (one, other) in enumerate(pairs) if one != other)
        assert shared > 60
        counts.append(rows_before(shared, llm.positions))
    return counts


@pytest.mark.parametrize(
    ("block_size", "params", "thinks"),
    [(16, SHORT, True), (16, SCORED, False), (2, SHORT, False), (1, SCORED, True)],
)
def test_a_chats_next_turn_computes_at_most_two_blocks_again(start, block_size, params, thinks):
    assert max(rows_of_next_turns(start(block_size=block_size), params, thinks)) <= 2 * block_size


@pytest.mark.parametrize(
    "positions",
    [
        pytest.param(lambda _, one: {len(one.prompt) // 16 * 16 - 1}, id="past the shared prefix"),
        pytest.param(lambda _, one: set(), id="only in the reply"),
    ],
)
def test_that_count_catches_a_misplaced_snapshot(start, monkeypatch, positions):
    monkeypatch.setattr(StateCache, "_prompt_positions", positions)
    assert max(rows_of_next_turns(start(), SHORT)) > 60


@pytest.mark.parametrize("params", [SHORT, SCORED, SamplingParams(max_tokens=0, prompt_logprobs=0)])
@pytest.mark.parametrize("length", [95, 96, 97])
def test_a_repeated_prompt_computes_at_most_two_blocks_again(start, params, length):
    llm = start(max_num_batched_tokens=40)
    first = llm.generate([A[:length]], params)
    llm.positions.clear()
    again = llm.generate([A[:length]], params)
    assert rows_before(length, llm.positions) <= 32 and again[0].num_cached_tokens >= length - 32
    assert facts(again) == facts(first)


@pytest.mark.parametrize("guided", [None, GuidedDecodingParams(regex="[a-z]{50}")])
@pytest.mark.parametrize("slots", [None, 5, 11])
@pytest.mark.usefixtures("patient_masks")
def test_samples_compute_their_prompt_once_however_few_slots_there_are(
    start, uncached, slots, guided
):
    """Their replies pass several blocks, whose snapshots must not evict that of the prompt."""
    params = dataclasses.replace(
        SHORT, n=5, max_tokens=40, guided_decoding=guided, enable_thinking=False
    )
    llm = start(num_state_slots=slots, max_num_batched_tokens=64)
    assert facts(llm.generate([A[:110]], params)) == facts(uncached.generate([A[:110]], params))
    assert rows_before(110, llm.positions) <= 110 + 4 * 32


def test_samples_wait_for_one_to_replace_an_evicted_snapshot(start):
    llm = start()
    llm.generate([A[:110]], SHORT)
    pool = llm.engine._scheduler.cache.states.pool
    for slot in [*pool._evictable]:
        pool.forget(slot)
    llm.positions.clear()
    llm.generate([A[:110]], dataclasses.replace(SHORT, n=4))
    assert 110 < rows_before(110, llm.positions) <= 110 + 3 * 32


@pytest.mark.parametrize("params", [SHORT, SCORED])
def test_prompts_that_come_together_compute_their_shared_start_once(start, uncached, params):
    llm, prompts = start(), [A[:100] + tail[:60] for tail in (B, C, D)]
    assert facts(llm.generate(prompts, params)) == facts(uncached.generate(prompts, params))
    assert rows_before(100, llm.positions) <= 100 + 2 * 32


def test_the_second_prompt_with_a_shared_start_leaves_a_snapshot_for_the_third(start):
    llm = start()
    results = [llm.generate([A[:100] + tail[:60]], SHORT)[0] for tail in (B, C, D)]
    assert [result.num_cached_tokens for result in results] == [0, 0, 95]


@pytest.mark.parametrize("drafts", [None, {"method": "ngram", "adaptive": False}])
def test_a_reply_leaves_one_snapshot_at_its_end(start, uncached, drafts):
    llm = start(speculative_config=drafts)
    params = dataclasses.replace(SHORT, max_tokens=70, logit_bias={40: 50, 41: 50})
    prompt = A[:40] + llm.generate([A[:40]], params)[0].outputs[0].token_ids + B[:5]
    assert len(llm.engine._scheduler.cache.states.pool._evictable) == 2  # And one of its prompt.
    assert not drafts or llm.engine.stats().num_accepted_tokens > 5
    later = llm.generate([prompt], SHORT)
    assert (later[0].num_cached_tokens, facts(later)) == (
        95,
        facts(uncached.generate([prompt], SHORT)),
    )


def test_a_recurrent_draft_model_reuses_its_own_snapshots(start, model):
    config = {"model": model.folder, "adaptive": False, "num_speculative_tokens": 3}
    llm, params = start(speculative_config=config), dataclasses.replace(SHORT, max_tokens=9, n=3)
    drafted = count_rows(llm.engine._started.draft_runner)
    llm.generate([A[:110]], params)
    assert 110 < rows_before(110, drafted) <= 110 + 2 * 32
    stats = llm.engine.stats()
    assert stats.num_accepted_tokens == stats.num_drafted_tokens > 10


def test_snapshots_are_evicted_oldest_first_and_never_shared_between_salts(start):
    llm = start(num_state_slots=5)  # One works, and four keep snapshots.
    prompts = [[first] * 50 for first in range(5)]

    def cached(prompt, salt=""):
        [result] = llm.generate(
            {"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {}), SHORT
        )
        return result.num_cached_tokens

    assert [cached(prompt) for prompt in prompts] == [0] * 5
    assert [cached(prompt) for prompt in prompts[::-1]] == [31] * 4 + [0]
    assert [cached(prompts[0], salt) for salt in ("one", "other", "one")] == [0, 0, 31]


def test_a_large_call_leaves_slots_for_a_small_one(start):
    engine = start(num_state_slots=3 * 8 + 2).engine
    engine.add(engine.prepare(A[:5], dataclasses.replace(SHORT, n=40, max_tokens=99)))
    engine.step()
    assert engine.stats().num_running == 8
    engine.add(engine.prepare(B[:5], SHORT, request_id="small"))
    ended = [one.request_id for _ in range(6) for one in engine.step() if one.finished]
    assert ended == ["small"]


def test_scoring_a_reply_gives_the_bits_of_decoding_it(start):
    llm = start(enable_prefix_caching=False)
    [output] = llm.generate([A[:9]], dataclasses.replace(SHORT, max_tokens=70))[0].outputs
    scoring = SamplingParams(max_tokens=0, prompt_logprobs=0)
    assert (
        llm.generate([A[:9] + output.token_ids], scoring)[0].prompt_logprobs[9:] == output.logprobs
    )


@pytest.mark.parametrize("rows", [16, 62, 256])
def test_a_request_that_overflows_spoils_no_other(start, uncached, rows):
    llm, bad, healthy = start(max_num_batched_tokens=rows), A[:48] + [POISON] * 9, A[:55]
    results = llm.generate([bad, healthy, healthy], [SamplingParams(n=2), SHORT, SCORED])
    assert [output.error_code for output in results[0].outputs] == ["logits_not_finite"] * 2
    assert facts(results[1:]) == facts(uncached.generate([healthy] * 2, [SHORT, SCORED]))


def test_a_spoiled_snapshot_is_replaced(start, uncached):
    llm = start()
    llm.generate([A[:70]], SHORT)
    llm.watches[0].poison([*llm.engine._scheduler.cache.states.pool._evictable])
    results = [llm.generate([A[:70]], SHORT)[0] for _ in range(2)]
    assert [result.num_cached_tokens for result in results] == [0, 47]
    assert facts(results) == facts(uncached.generate([A[:70]] * 2, SHORT))


def test_an_update_and_sleep_forget_every_snapshot(make_llm, models):
    other = models[RECURRENT_RECIPES["qwen3.5"].retrained()].folder
    config = {"model": other}
    llm, expected = make_llm(speculative_config=config), make_llm(other).generate([A[:70]], SCORED)
    llm.generate([A[:70]], SCORED)
    for change in (lambda: llm.update_weights(other), lambda: (llm.sleep(1), llm.wake_up())):
        change()
        results = llm.generate([A[:70]], SCORED)
        assert (results[0].num_cached_tokens, facts(results)) == (0, facts(expected))
