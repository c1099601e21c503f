"""State slots and blocks come from one budget, and what cannot fit is refused at start-up."""

import logging

import pytest

from conformance_tests.kit.models.recipes import RECIPES, RECURRENT_RECIPES
from fd_backends import ConfigError, SamplingParams
from fd_backends.contract import FreeMemory
from fd_backends.runner import OpsRunner

# Two layers of four heads [16, 24] with three rows of 160 inputs, and one layer of keys and values.
SLOT, BLOCK = 2 * (4 * 16 * 24 + 3 * 160) * 4, 16 * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def model(models):
    return models[RECURRENT_RECIPES["qwen3.5"]]


@pytest.fixture
def start(make_llm, monkeypatch):
    def make(free=1 << 30, on_host=False, **options):
        memory = FreeMemory(num_bytes=free, shared_with_host=on_host)
        monkeypatch.setattr(OpsRunner, "free_memory", lambda self: memory)
        return make_llm(backend="numpy", **options)

    return make


@pytest.mark.parametrize(
    ("options", "slots", "sequences"),
    [
        ({"max_model_len": 2048}, 20, 6),  # A long context keeps half for its blocks.
        ({"max_model_len": 64}, 30, 9),
        ({"max_model_len": 64, "enable_prefix_caching": False}, 30, 15),
        (
            {
                "max_model_len": 64,
                "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
            },
            30,
            8,
        ),
        ({"num_state_slots": 35}, 35, 11),
    ],
)
def test_blocks_get_what_the_slots_leave(start, options, slots, sequences):
    chosen = start(kv_cache_memory_bytes=40 * SLOT, **options).engine.options
    assert (chosen.num_state_slots, chosen.max_num_seqs) == (slots, sequences)
    assert chosen.num_blocks == (40 - slots) * SLOT // BLOCK


def test_both_stay_within_the_share_of_a_device_with_a_draft_model(start, model):
    drafts = {"model": model.folder, "adaptive": False}
    chosen = start(free=200 * SLOT, speculative_config=drafts).engine.options
    taken = 2 * (chosen.num_state_slots * SLOT + chosen.num_blocks * BLOCK)
    assert 180 * SLOT - 2 * BLOCK < taken <= 180 * SLOT


def test_a_lowered_max_num_seqs_is_reported_and_every_request_still_runs(start, caplog):
    with caplog.at_level(logging.WARNING):
        llm = start(num_state_slots=8, max_num_seqs=5)
    assert "max_num_seqs is 2 and not 5, since there are only 8 slots" in caplog.text
    results = llm.generate([[1, 2]] * 5, SamplingParams(max_tokens=2, ignore_eos=True))
    assert [len(result.outputs[0].token_ids) for result in results] == [2] * 5


def test_unused_snapshots_touch_a_sixteenth_of_the_hosts_free_memory(start):
    llm = start(free=16 * 6 * SLOT, on_host=True, max_model_len=64)
    for first in range(12):
        llm.generate([[first] * 33], SamplingParams(max_tokens=1))
    assert llm.engine._scheduler.cache.states.pool._touched == 2 + 6


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"kv_cache_memory_bytes": 5 * SLOT},
            "one sequence needs 5 slots .* only 4 slots of 16,128",
        ),
        ({"free": 5 * SLOT}, "one sequence needs 5 slots .* only 3 slots"),
        ({"free": 9 * SLOT + 4 * BLOCK, "num_blocks": 4, "num_state_slots": 10}, "=10, but only 9"),
        ({"num_state_slots": 4}, "num_state_slots=4, but one sequence needs 5"),
        ({"free": 9 * SLOT, "num_blocks": 999}, "num_blocks=999, but only 17 blocks"),
    ],
)
def test_what_cannot_fit_is_refused(start, options, words):
    with pytest.raises(ConfigError, match=words):
        start(**options)


def test_slots_are_refused_for_a_model_without_state(make_llm, models):
    with pytest.raises(ConfigError, match="the model has no recurrent state"):
        make_llm(models[RECIPES["llama"]].folder, num_state_slots=8)
