import contextlib
import dataclasses
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance_tests.kit.models.recipes import POISON, RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from fd_backends import (
    LLM,
    ConfigError,
    EngineError,
    GuidedDecodingParams,
    InvalidRequestError,
    SamplingParams,
)
from fd_backends.contract import FreeMemory
from fd_backends.engine.cache.block_pool import BlockPool
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.runner import OpsRunner
from tests.scripted import Says, drain, say

LONG = SamplingParams(max_tokens=40, seed=1, ignore_eos=True)


def test_stream_never_splits_a_character(llm):
    params = say("a😀是b")
    chunks = [delta.outputs[0].text for delta in llm.stream("x", params)]
    assert chunks == ["a", "", "😀", "是", "b", ""]


def test_unfinished_character_is_flushed_at_the_end(llm):
    output = llm.generate("x", say("a😀", max_tokens=2, logprobs=0))[0].outputs[0]
    assert output.text == "a\ufffd"
    assert output.logprobs[1][output.token_ids[1]].token_bytes == "😀".encode()[:3]


@pytest.mark.parametrize(
    ("params", "text", "reason"),
    [
        ({"stop": "bc"}, "a bx a", "bc"),
        ({"stop": "bc", "include_stop_str_in_output": True}, "a bx abc", "bc"),
        ({"stop": ["abcd", "bc"]}, "a bx a", "bc"),
        ({"stop": "th"}, "a bx abcd ", "th"),
        ({"stop": "a", "min_tokens": 2}, "a bx ", "a"),
        ({"stop": "the end"}, "a bx abcd the", None),
    ],
)
def test_stop_string_is_cut_and_never_streamed(llm, params, text, reason):
    outputs = [delta.outputs[0] for delta in llm.stream("x", say("a bx abcd the", **params))]
    assert "".join(output.text for output in outputs) == text
    assert (outputs[-1].finish_reason, outputs[-1].stop_reason) == ("stop", reason)


def test_stop_token_ends_the_reply_even_with_ignore_eos(llm):
    comma = TOKENIZER.token_to_id(",")
    script = [*TOKENIZER.encode("a").ids, EOS_IDS[1], comma, comma]
    params = SamplingParams(
        logits_processors=[Says(script)], stop_token_ids=[comma], ignore_eos=True
    )
    output = llm.generate("x", params)[0].outputs[0]
    assert (output.token_ids, output.text, output.stop_reason) == (script[:3], "a", comma)
    shown = llm.generate("x", dataclasses.replace(params, skip_special_tokens=False))[0]
    assert shown.outputs[0].text == "a<|eot|>"


def test_reply_ends_at_the_context_limit(make_llm):
    llm = make_llm(max_model_len=20)
    for max_tokens in (None, 500):
        output = llm.generate([[1] * 15], dataclasses.replace(LONG, max_tokens=max_tokens))[
            0
        ].outputs[0]
        assert (len(output.token_ids), output.finish_reason) == (5, "length")
    assert (
        len(
            llm.generate([[1] * 20], SamplingParams(max_tokens=0, prompt_logprobs=0))[
                0
            ].prompt_logprobs
        )
        == 20
    )


def test_chat_applies_the_template(llm):
    turns = [{"role": "user", "content": [{"type": "text", "text": "{{ 1 + 1 }}"}]}]
    first, second = llm.chat([turns, turns])
    assert first.prompt == second.prompt == "<|turn|>user\n{{ 1 + 1 }}<|eot|><|turn|>assistant\n"
    assert first.prompt_token_ids == TOKENIZER.encode(first.prompt).ids


@pytest.mark.parametrize(
    ("prompt", "problem"),
    [
        ("", "is empty"),
        ([], "is empty"),
        ([1, 331], "from 0 to 330, not 331"),
        ([-1], "not -1"),
        ([1.5], "not 1.5"),
        ([1] * 65, "65 tokens.*max_model_len=64"),
        ([1] * 64, "no room for a reply"),
        ([1] * 40, "do not fit a cache of 32"),
        ("x" * 20_000_000, "far more tokens"),
        ("a\ud800", "lone surrogate"),
        (None, "text or a list of token ids"),
    ],
    ids=range(11),
)
def test_bad_prompt_is_refused_before_anything_is_queued(make_llm, prompt, problem):
    llm = make_llm(max_model_len=64, num_blocks=2)
    with pytest.raises(InvalidRequestError, match=f"^prompt: .*{problem}.*request 1"):
        llm.generate(["fine", prompt])
    assert not llm.engine.has_unfinished_requests()


@pytest.mark.parametrize(
    "steps", [0, 1, 3, 9, 200], ids=["queued", "launched", "prefill", "decode", "ended"]
)
@pytest.mark.parametrize("guided", [None, GuidedDecodingParams(regex="a+")])
@pytest.mark.usefixtures("patient_masks")
def test_abort_in_any_state_returns_every_block(make_llm, steps, guided):
    engine = make_llm(max_num_batched_tokens=8, num_blocks=20).engine
    params = dataclasses.replace(LONG, n=2, prompt_logprobs=0, guided_decoding=guided)
    request = engine.prepare(list(range(40)), params, request_id="doomed")
    if steps:
        request.wait()
    engine.add(request)
    early = [delta for _ in range(steps) for delta in engine.step()]
    engine.abort("doomed")
    engine.abort("never added")
    [result] = drain(engine, early).values()
    assert [output.finish_reason for output in result.outputs] == [
        "length" if steps == 200 else "abort"
    ] * 2
    stats = engine.stats()
    assert (stats.num_running, stats.num_waiting, stats.num_preemptions) == (0, 0, 0)
    assert stats.num_free_blocks == stats.num_blocks == 20


def test_closing_a_stream_frees_its_blocks(make_llm):
    llm = make_llm(num_blocks=20)
    stream = llm.stream([[1] * 40], LONG)
    next(stream)
    assert llm.engine.stats().num_free_blocks == 17
    stream.close()
    assert llm.engine.stats().num_free_blocks == 20


def test_decode_goes_on_beside_a_chunked_prefill(make_llm):
    engine = make_llm(max_num_batched_tokens=8, async_scheduling=False).engine
    engine.add(engine.prepare([1, 2], LONG, request_id="short"))
    engine.step()
    engine.add(engine.prepare(list(range(21)), LONG, request_id="long"))
    assert [[delta.request_id for delta in engine.step()] for _ in range(3)] == [
        ["short"],
        ["short"],
        ["short", "long"],
    ]


@pytest.fixture
def poisoned(make_llm, models):
    return make_llm(models[RECIPES["llama"].with_poison()].folder)


def test_row_with_nan_fails_alone(poisoned):
    [alone] = poisoned.generate([[1, 2, 3]], LONG)
    broken, healthy = poisoned.generate([[1, POISON], [1, 2, 3]], LONG)
    assert broken.outputs[0].finish_reason == "error" and "NaN" in broken.outputs[0].error
    assert healthy.outputs == alone.outputs


@pytest.mark.parametrize(
    ("raised", "seen"),
    [(MemoryError("device"), EngineError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_engine_works_again_after_a_failed_step(llm, monkeypatch, raised, seen):
    [before] = llm.generate([[1] * 40], LONG)

    def sample(*_):
        raise raised

    with monkeypatch.context() as patch, pytest.raises(seen):
        patch.setattr(OpsRunner, "sample", sample)
        llm.generate([[1] * 40, [2] * 9], LONG)
    assert llm.generate([[1] * 40], LONG)[0].outputs == before.outputs
    assert llm.engine.stats().num_free_blocks == llm.engine.stats().num_blocks


def test_prompt_whose_scores_are_nan_is_an_error(poisoned):
    [result] = poisoned.generate(
        [[5, POISON, 6, 7]], SamplingParams(max_tokens=0, prompt_logprobs=2)
    )
    assert result.prompt_logprobs is None and "NaN" in result.outputs[0].error


@pytest.mark.parametrize("prompt", [{"prompt_token_ids": "5 6"}, {"prompt": [5, 6]}])
def test_prompt_must_be_what_its_key_says(llm, prompt):
    with pytest.raises(InvalidRequestError, match=f"^{next(iter(prompt))}: must be"):
        llm.generate(prompt)


def test_dropped_llm_frees_its_runner_at_once(model):
    llm = LLM(model.folder)
    llm.generate("a")
    runner = weakref.ref(llm.engine._started.runner)
    del llm
    assert runner() is None


def test_closed_engine_says_so(llm):
    llm.close()
    with pytest.raises(EngineError, match="closed"):
        llm.generate("x")


def test_threads_share_an_llm(llm):
    prompts = [[number] * (3 + number) for number in range(12)]
    expected = [result.outputs for result in llm.generate(prompts, LONG)]
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda prompt: llm.generate([prompt], LONG)[0].outputs, prompts))
            == expected
        )


def test_step_touches_no_more_sequences_for_a_longer_queue(make_llm, monkeypatch):
    def touched(waiting):
        engine, seen = make_llm(max_num_seqs=4).engine, set()
        for _ in range(waiting):
            engine.add(engine.prepare([1] * 40, LONG))
        with monkeypatch.context() as patch:
            patch.setattr(
                Sequence,
                "__getattribute__",
                lambda self, name: seen.add(id(self)) or object.__getattribute__(self, name),
            )
            for _ in range(50):
                engine.step()
        return len(seen)

    assert touched(2000) == touched(20) == 8


def test_pool_evicts_old_prefixes_before_it_touches_more_memory():
    pool, touched = BlockPool(1000, spare_blocks=7), set()
    for round_ in range(50):
        blocks = [pool.allocate(), pool.allocate()]
        for block in blocks:
            pool.remember(block, b"%d-%d" % (round_, block), None)
        pool.release(blocks)
        touched.update(blocks)
    assert touched == set(range(9))
    assert pool.find(b"49-%d" % blocks[0]) == blocks[0]
    assert pool.find(b"0-0") is None


@pytest.mark.parametrize(
    ("options", "used", "blocks"),
    [
        ({}, 100, 540),
        ({"gpu_memory_utilization": 0.3}, 100, 200),
        ({"gpu_memory_utilization": 0.7}, 100, 600),
        ({"gpu_memory_utilization": 0.9}, 100, 540),
        ({"gpu_memory_utilization": 0.1}, 100, 0),
        ({"gpu_memory_utilization": 0.75}, None, 350),
        ({"gpu_memory_utilization": 0.3, "kv_cache_memory_bytes": "80K"}, 100, 10),
    ],
)
def test_the_cache_keeps_the_engine_within_its_own_share(
    make_llm, monkeypatch, options, used, blocks
):
    """Of 1,000 blocks' memory the model takes 100, and a trainer 300."""
    block = 16 * 2 * 2 * 2 * 16 * 4  # Tokens, layers, keys and values, heads, their size, bytes.
    sizes = {
        "num_bytes": 600 * block,
        "total_bytes": 1000 * block,
        "used_bytes": used and used * block,
    }
    free = FreeMemory(**sizes, shared_with_host=False)
    monkeypatch.setattr(OpsRunner, "free_memory", lambda self: free)
    with contextlib.nullcontext() if blocks else pytest.raises(ConfigError, match="too few"):
        assert make_llm(backend="numpy", **options).engine.stats().num_blocks == blocks


def test_memory_that_other_programs_take_does_not_count_against_the_share(make_llm, monkeypatch):
    def blocks_when_free(num_bytes):
        free = FreeMemory(num_bytes=num_bytes, total_bytes=10**9, shared_with_host=False)
        monkeypatch.setattr("fd_backends.ops.NumpyOps.free_memory", lambda self: free)
        return make_llm(backend="numpy", gpu_memory_utilization=0.3).engine.stats().num_blocks

    assert 0 < blocks_when_free(5 * 10**8) == blocks_when_free(10**9) < 3 * 10**8 // 8192


def test_a_short_request_runs_beside_prefills_that_take_many_steps(make_llm):
    engine = make_llm(max_num_batched_tokens=16).engine
    params = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True)
    for name, token in (("long", 5), ("second", 6)):
        engine.add(engine.prepare([token] * 400, params, request_id=name, stream=False))
    engine.step()
    engine.add(engine.prepare([7, 8], params, request_id="short", stream=False))
    ended = {out.request_id: step for step in range(1, 60) for out in engine.step()}
    assert ended["short"] == 4  # A step for each token, and one more to collect the last.
    assert ended["long"] <= 400 // 16 + 4 and ended["second"] > ended["long"]
