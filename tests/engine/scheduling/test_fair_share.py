"""A large call keeps no small one waiting, and gets the same replies for making way."""

import dataclasses

import pytest

from fd_backends import SamplingParams
from fd_backends.contract import FreeMemory
from fd_backends.engine.outputs.queues import BlockingOutputQueue
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.runner import OpsRunner
from tests.scripted import drain

LONG = SamplingParams(max_tokens=40, seed=1, ignore_eos=True, logprobs=0)
ONE = dataclasses.replace(LONG, max_tokens=1)
SAMPLES = dataclasses.replace(LONG, n=24)
LARGE_CALLS = {
    "samples": ([[5, 6, 7]], SAMPLES, {}),
    "prompts": ([[number] * 3 for number in range(24)], LONG, {}),
    "prompts that fill each step": ([[number] * 70 for number in range(40)], ONE, {}),
    "samples that fill the cache": ([[5] * 5], SAMPLES, {"num_blocks": 8}),
    "prompts that fill the cache": ([[n] * 50 for n in range(6)], LONG, {"num_blocks": 8}),
}


def add_call(engine, name, prompts, params):
    requests = [
        engine.prepare(prompt, params, request_id=f"{name} {number}")
        for number, prompt in enumerate(prompts)
    ]
    for request in BlockingOutputQueue(requests, stream=True).requests:
        engine.add(request)


def replies(results, name):
    return {key: result.outputs for key, result in results.items() if key.startswith(name)}


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", LARGE_CALLS)
def test_a_small_call_runs_in_the_next_steps_and_changes_no_reply(make_llm, kind, overlap):
    prompts, params, options = LARGE_CALLS[kind]
    options = {"max_num_seqs": 16, "max_num_batched_tokens": 64, **options}
    engine = make_llm(async_scheduling=overlap, **options).engine
    add_call(engine, "large", prompts, params)
    deltas = [delta for _ in range(4) for delta in engine.step()]
    add_call(engine, "small", [[9, 8]], dataclasses.replace(LONG, max_tokens=3))
    deltas += [delta for _ in range(3 + overlap) for delta in engine.step()]
    assert [delta.request_id for delta in deltas if delta.finished].count("small 0") == 1
    beside = drain(engine, deltas)
    assert engine.stats().num_free_blocks == engine.stats().num_blocks
    add_call(alone := make_llm().engine, "large", prompts, params)
    assert replies(beside, "large") == replies(drain(alone), "large")


def test_the_longest_sequence_leaves_room_for_a_small_call(make_llm, monkeypatch):
    free = FreeMemory(num_bytes=9 * 8192, shared_with_host=False)  # Nine tenths are eight blocks.
    monkeypatch.setattr(OpsRunner, "free_memory", lambda self: free)
    engine = make_llm(backend="numpy").engine
    assert engine.stats().num_blocks == 8
    longest = [5] * (engine.max_sequence_length - 8)
    add_call(engine, "large", [longest], dataclasses.replace(LONG, max_tokens=8))
    engine.step()
    add_call(engine, "small", [[9, 8]], ONE)
    assert [delta.request_id for delta in engine.step() if delta.finished] == ["small 0"]


def test_large_calls_end_up_with_equal_places_and_keep_them(make_llm):
    engine = make_llm(max_num_seqs=16, async_scheduling=False).engine
    for name in "ab":
        add_call(engine, name, [[5, 6]], SAMPLES)
        engine.step()
    for _ in range(10):
        assert [len(delta.outputs) for delta in engine.step()] == [8, 8]
    assert engine.stats().num_preemptions == 8


def test_calls_within_their_share_run_whole_and_in_order_of_arrival(make_llm):
    engine = make_llm(max_num_seqs=16).engine
    for number in range(24):
        add_call(engine, number, [[5, 6]], dataclasses.replace(LONG, n=2, max_tokens=3))
    deltas = [delta for _ in range(20) for delta in engine.step()]
    assert {len(delta.outputs) for delta in deltas} == {2}
    assert [d.request_id for d in deltas if d.finished] == [f"{n} 0" for n in range(24)]
    assert engine.stats().num_preemptions == 0


def test_the_samples_of_a_long_prompt_hash_it_once_before_any_step(make_llm, monkeypatch):
    engine, read, tokens = make_llm(max_num_batched_tokens=64).engine, [], Sequence.tokens
    monkeypatch.setattr(Sequence, "tokens", lambda *a: read.append(a[2] - a[1]) or tokens(*a))
    add_call(engine, "large", [[5] * 321], dataclasses.replace(ONE, n=16))
    assert sum(read) == 320
    drain(engine)
    assert sum(read) == 320 + 321 + 15  # For the hashes, the prefill, and each other first row.
