"""vLLM schedules and our runner computes. The results are our own engine's, bit for bit."""

import json
import re

import pytest
import vllm
from vllm.sampling_params import StructuredOutputsParams

from conformance_tests.kit.models.kinds import KINDS
from conformance_tests.kit.models.quantized import quantized_checkpoint
from conformance_tests.kit.models.recipes import ALL_RECIPES, POISON, RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS, THINKING, TOKENIZER, TOKENIZER_SIZE
from fd_backends.runner import OpsRunner
from tests.levels import FULL_VLLM
from tests.vllm.comparing import Counts, prompts, run

NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
FEW = {"allowed_token_ids": [30, 31, 32]}  # So that many drafts are right, and many wrong.
SETTINGS = [
    {"temperature": 0, "prompt_logprobs": 3, "ignore_eos": True, "max_tokens": 50},
    {"temperature": 0.7, "top_k": 9, "top_p": 0.8, "min_p": 0.1, "logprobs": None},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": -1, **FEW},
    {"logit_bias": {EOS_IDS[1]: 100}, "min_tokens": 7, "prompt_logprobs": 0},
    {"logit_bias": {44: 4}, "stop_token_ids": [44], "min_tokens": 3, "logprobs": -1},
    {"logit_bias": {TOKENIZER.get_vocab()["a"]: 9}, "bad_words": ["aa"], "seed": 2**63 - 1},
    {"max_tokens": 50, "logprobs": 0, **FEW},
    {"max_tokens": 50, "ignore_eos": True},
]


@pytest.fixture
def steps_keep_the_contract(monkeypatch):
    """`cpu` forgives a step whose sequences read each other's writes, but others may not."""
    forward = OpsRunner.forward

    def checked(runner, batch):
        for layout in batch.layout, *batch.other_layouts:
            starts, written = layout.query_starts, layout.slot_mapping // 8
            for number, length in enumerate(layout.seq_lens):
                others = {*written[: starts[number]], *written[starts[number + 1] :]}
                assert not others & {*layout.block_tables[number, : -(-length // 8)]}
        return forward(runner, batch)

    def start_checking():
        monkeypatch.setattr(OpsRunner, "forward", checked)

    return start_checking


@pytest.mark.parametrize("drafts", [None, NGRAM], ids=["plain", "drafts"])
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
def test_no_schedule_changes_a_bit(
    make_llm, make_vllm, models, steps_keep_the_contract, family, drafts
):
    folder = models[ALL_RECIPES[family]].folder
    ids, settings = prompts(24), SETTINGS * 3
    expected = run(make_llm(folder), ids, settings)
    blocks = {"gemma3": 17}.get(family, 24)
    llm = make_vllm(
        folder, speculative_config=drafts and dict(drafts), num_gpu_blocks_override=blocks
    )
    counts = Counts(llm)
    steps_keep_the_contract()
    assert run(llm, ids, settings) == expected
    assert counts["num_preemptions"] > 0
    assert (counts["prefix_cache_hits"] > 0) == (family != "qwen3.5")
    if drafts:
        accepted = counts["spec_decode_num_accepted_tokens"]
        assert 0 < accepted < counts["spec_decode_num_draft_tokens"]


def test_requests_that_arrive_together_share_a_prefix_once_it_is_written(
    llm, make_vllm, steps_keep_the_contract
):
    ids = [prompts(2)[1]] * 3
    expected, theirs = run(llm, ids, {}), make_vllm(max_num_batched_tokens=128)
    counts = Counts(theirs)
    steps_keep_the_contract()
    assert run(theirs, ids, {}) == expected
    assert counts["prefix_cache_hits"] == 2 * ((len(ids[0]) - 1) // 8 * 8)


QUICK_KINDS = ("deepseek-v3", "gptq", "qwen2-moe", "w4a8")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in QUICK_KINDS else FULL_VLLM)
        for name, kind in KINDS.items()
        if kind.stored != "gguf"
    ],
)
def test_each_family_and_format(make_llm, make_vllm, models, name):
    kind = KINDS[name]
    model = models[ALL_RECIPES[kind.families[0]]]
    folder = (quantized_checkpoint(model, kind.stored) if kind.stored else model).folder
    ids, settings = prompts(4), SETTINGS[:4]
    cache = {"kv_cache_dtype": kind.cache} if kind.cache else {}
    ours = make_llm(folder, quantization=kind.mode, **cache)
    theirs = make_vllm(folder, quantization=kind.mode, additional_config=cache)
    assert run(theirs, ids, settings) == run(ours, ids, settings)


def test_processed_logprobs_and_sampling_masks(make_llm, make_vllm):
    mode = {"logprobs_mode": "processed_logprobs"}
    theirs = make_vllm(return_sampling_mask=True, speculative_config=dict(NGRAM), **mode)
    ids = prompts(3)
    settings = [{"top_k": 12, "top_p": 0.7}, {"top_k": 2, **FEW}, {"top_k": 5, "logprobs": None}]
    asking = [one | {"return_sampling_mask": True} for one in settings]
    assert run(theirs, ids, settings) == run(make_llm(**mode), ids, asking)


def test_vllms_own_parameters(llm, make_vllm):
    theirs, ids = make_vllm(reasoning_parser="deepseek_r1"), prompts(2)[1:]
    [(tokens, _, whole, scores, _)] = run(llm, ids, {"logprobs": -1, "prompt_logprobs": 1})
    [(_, _, chosen, _, _)] = run(theirs, ids, {"logprobs": None, "logprob_token_ids": [7, 90]})
    assert [{id_: score for id_, (score, _) in one.items()} for one in chosen] == [
        {id_: one[id_][0] for id_ in (token, 7, 90)}
        for token, one in zip(tokens, whole, strict=True)
    ]
    late = {"prompt_logprobs": 1, "prompt_logprob_start": 19, "skip_reading_prefix_cache": False}
    assert run(theirs, ids, late)[0][3] == [None] * 20 + scores[20:]
    assert run(theirs, ids, {"n": 2}) == run(llm, ids * 2, [{"seed": 5}, {"seed": 6}])
    start, end = (TOKENIZER.get_vocab()[mark] for mark in THINKING)
    [(thought, *_)] = run(theirs, [[30, start]], {"thinking_token_budget": 4, "ignore_eos": True})
    assert thought.index(end) == 4


def test_structured_outputs_hold_with_drafts(make_vllm):
    compact = {"backend": "xgrammar", "disable_any_whitespace": True}
    llm = make_vllm(speculative_config=dict(NGRAM), structured_outputs_config=compact)
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 6, "maxItems": 6}
    kinds = [{"regex": "[ab]{20}"}, {"json": schema}, None, {"regex": "a{1,9}"}]
    eager_to_stop = {"logit_bias": dict.fromkeys(EOS_IDS, 50), "seed": 1, "max_tokens": 100}
    params = [
        vllm.SamplingParams(
            structured_outputs=one and StructuredOutputsParams(**one),
            min_tokens=30,
            **eager_to_stop,
        )
        for one in kinds
    ]
    counts = Counts(llm)
    letters, array, free, short = (one.outputs[0] for one in llm.generate(["abab"] * 4, params))
    assert re.fullmatch("[ab]{20}", letters.text)
    assert len(numbers := json.loads(array.text)) == 6 and {*numbers} <= {1, 2}
    assert len(free.token_ids) == 31
    assert (short.text, short.finish_reason) == ("a" * 9, "stop")
    assert counts["spec_decode_num_accepted_tokens"] > 0


def test_a_request_that_fails_harms_no_other(make_llm, make_vllm, models):
    folder = models[RECIPES["llama"].with_poison()].folder
    good = prompts(2)[1]
    ids = [[*good, POISON], good, good[::-1], good, good[::-1], good]
    settings = [
        {"prompt_logprobs": 0},
        {},
        {"logit_bias": {TOKENIZER_SIZE: 1}},  # vLLM caches its blocks, which are never computed.
        {"allowed_token_ids": [EOS_IDS[0]], "min_tokens": 2},
        {},
        {},
    ]
    results = run(make_vllm(folder), ids, settings)
    assert [results[number][:2] for number in (0, 2, 3)] == [([], "error")] * 3
    expected = run(make_llm(folder), [good, good[::-1], good], {})
    assert [results[number] for number in (1, 4, 5)] == expected
