"""What the two methods guess, and at what cost."""

import logging
import random
from types import SimpleNamespace

import pytest

from conformance_tests.kit.models.recipes import RECIPES
from conformance_tests.kit.models.tokenizer import TOKENIZER
from conformance_tests.kit.scripts.script import Seq
from fd_backends import EngineError, ModelError, SamplingParams
from fd_backends import GuidedDecodingParams as Guided
from fd_backends.engine.speculation.ngram import NgramDrafter
from tests.engine.test_step_costs import lines_run

pytestmark = pytest.mark.usefixtures("patient_masks")

PARAMS = SamplingParams(max_tokens=25, seed=3, ignore_eos=True, logprobs=1)


class Sample:
    def __init__(self, prompt, output):
        self.prompt, self.output = tuple(prompt), list(output)

    @property
    def length(self):
        return len(self.prompt) + len(self.output)


def drafted(drafter, sample, most=4):
    draft = SimpleNamespace(sequence=sample, tokens=[])
    while len(draft.tokens) < most and (guess := drafter.guess([draft])[0]):
        draft.tokens.append(guess.token)
    return draft.tokens


@pytest.mark.parametrize(
    ("prompt", "outputs", "sizes", "expected"),
    [
        ("abcdefg", ["xbc"], (2, 5), "defg"),
        ("abcdefg", ["xc"], (2, 5), ""),
        ("abcdefg", ["xc"], (1, 5), "defg"),
        ("xab1 ab2.", ["xab"], (2, 5), "1 ab"),
        ("xab1 ab2.", ["yab"], (2, 5), "2.ya"),
        ("q", ["hello, he"], (2, 5), "llo,"),
        ("q", ["ababa"], (2, 5), "baba"),
        ("q", ["zzz"], (2, 2), "zzzz"),
        ("q", ["xwor", "a word."], (2, 5), "d."),
        ("pq", ["a", "abcde"], (2, 5), "bcde"),
    ],
    ids=[
        "prompt", "too short", "one token", "longest", "latest", "own output", "loop", "run",
        "other sample", "other sample's start",
    ],
)  # fmt: skip
def test_ngram_continues_the_longest_and_latest_match(prompt, outputs, sizes, expected):
    drafter = NgramDrafter(*sizes)
    drafter.add(samples := [Sample(prompt.encode(), output.encode()) for output in outputs])
    drafted(drafter, samples[0])  # Each guess also indexes one other sample, in turn.
    assert bytes(drafted(drafter, samples[0])).decode() == expected


def test_ngram_stays_with_the_passage_that_it_is_copying():
    drafter = NgramDrafter(2, 2)
    drafter.add([sample := Sample(b"xy==1. zz==2.", b"xy")])
    assert bytes(drafted(drafter, sample)) == b"==1."


def test_an_ngram_guess_runs_no_more_lines_after_a_longer_text():
    def lines(length):
        tokens = random.Random(0).choices(range(1000), k=length)
        drafter, guessed = NgramDrafter(2, 5), []
        drafter.add([sample := Sample(tokens, tokens[:-30])])
        for _ in range(100):
            drafted(drafter, sample)
        sample.output.append(tokens[-30])
        count = lines_run(lambda: guessed.extend(drafted(drafter, sample)))
        assert guessed == tokens[-29:-25]
        return count

    assert lines(50_000) == lines(100)


def test_a_later_sample_copies_from_an_earlier_one(make_llm):
    config = {"method": "ngram", "adaptive": False}
    params = SamplingParams(max_tokens=25, temperature=0, ignore_eos=True, frequency_penalty=2, n=2)
    [result] = make_llm(max_num_seqs=1, speculative_config=config).generate([[5, 6, 7]], params)
    assert result.outputs[0].token_ids == result.outputs[1].token_ids
    assert result.num_accepted_tokens >= 19


def itself(model, **more):
    return {"model": model.folder, "adaptive": False, "num_speculative_tokens": 3} | more


@pytest.mark.parametrize(
    "options",
    [{}, {"block_size": 1}, {"block_size": 4, "num_blocks": 18}, {"max_num_batched_tokens": 9}],
    ids=["plain", "small blocks", "preempted", "chunked"],
)
def test_a_model_that_drafts_for_itself_is_always_right(make_llm, model, options):
    """That holds only if its cache, its random numbers, its penalties and its masks are right."""
    prompts = [Seq("A", 33).tokens, Seq("A", 33).tokens[:20], Seq("B", 3).tokens]
    params = [
        SamplingParams(max_tokens=30, seed=1, n=3, ignore_eos=True, repetition_penalty=1.4),
        SamplingParams(max_tokens=30, seed=2, guided_decoding=Guided(regex="[b-d0-9]{20}")),
        PARAMS,
    ]
    llm = make_llm(speculative_config=itself(model), **options)
    for _ in range(2):
        results = llm.generate(prompts, params)
        assert [r.outputs for r in results] == [
            r.outputs for r in make_llm().generate(prompts, params)
        ]
    stats = llm.engine.stats()
    assert stats.num_accepted_tokens == stats.num_drafted_tokens > 100
    assert bool(stats.num_preemptions) == ("num_blocks" in options)


def test_the_draft_model_computes_a_shared_prompt_once(make_llm, model, monkeypatch):
    llm, slots = make_llm(speculative_config=itself(model)), []
    runner = llm.engine._started.draft_runner
    forward = runner.forward

    def counting(batch):
        slots.extend(batch.layout.slot_mapping[batch.layout.positions < 64])
        return forward(batch)

    monkeypatch.setattr(runner, "forward", counting)
    for _ in range(2):
        llm.generate([Seq("A", 66).tokens], SamplingParams(max_tokens=9, seed=1, n=4))
    assert len(slots) == 64


@pytest.mark.parametrize("width", [320, 400])
def test_the_draft_models_logits_may_be_padded_otherwise(make_llm, models, llm, width):
    other = models[RECIPES["qwen2"].but(f"{width}-ids", vocab_size=width)]
    params = SamplingParams(
        max_tokens=20,
        seed=1,
        guided_decoding=Guided(regex="[bc]{16}"),
        repetition_penalty=1.2,
        allowed_token_ids=range(290),
    )
    drafting = make_llm(speculative_config=itself(other, quantization="w8a8"))
    [result], [plain] = (one.generate([[5, 330, 7]], params) for one in (drafting, llm))
    assert result.outputs == plain.outputs
    assert result.num_drafted_tokens > 10


def test_an_interrupted_step_of_the_draft_model_is_still_collected(make_llm, model, monkeypatch):
    llm = make_llm(speculative_config=itself(model))
    runner, collected = llm.engine._started.draft_runner, []
    monkeypatch.setattr(runner, "collect", collected.append)
    monkeypatch.setattr(runner, "sample", lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        llm.generate([[5] * 8], PARAMS)
    assert len(collected) == 1


def test_a_draft_model_with_a_shorter_context_says_so_and_stops_there(make_llm, edited, caplog):
    short = SimpleNamespace(folder=edited(config={"max_position_embeddings": 16}))
    with caplog.at_level(logging.WARNING):
        llm = make_llm(speculative_config=itself(short))
    assert "the draft model has only 16 positions" in caplog.text
    [result], [plain] = (one.generate([[5] * 8], PARAMS) for one in (llm, make_llm()))
    assert (result.outputs, result.num_drafted_tokens) == (plain.outputs, 6)


def test_another_tokenizer_is_refused_by_name(make_llm, models, edited):
    other = models[RECIPES["llama"].with_sentencepiece()]
    with pytest.raises(ModelError, match=rf"draft model {other.folder} .* its token \d+ is b' y'"):
        make_llm(speculative_config=itself(other))
    tokenizer = type(TOKENIZER).from_str(TOKENIZER.to_str())
    tokenizer.add_tokens(["<more>"])
    tokenizer.save(str((folder := edited()) / "tokenizer.json"))
    size = TOKENIZER.get_vocab_size()
    with pytest.raises(ModelError, match=f"it has {size + 1} tokens, and the model has {size}"):
        make_llm(speculative_config={"model": folder})


def test_memory_is_sized_for_drafted_rows_and_for_both_caches(make_llm, model, monkeypatch):
    from fd_backends.contract import FreeMemory
    from fd_backends.runner import OpsRunner

    free = FreeMemory(num_bytes=10**6, shared_with_host=False)
    monkeypatch.setattr(OpsRunner, "free_memory", lambda runner: free)
    plain, drafting = (
        make_llm(max_num_seqs=5, speculative_config=c) for c in (None, itself(model))
    )
    assert drafting.engine.stats().num_blocks == plain.engine.stats().num_blocks // 2
    assert [one.engine.runner._spec.max_sampled_rows for one in (plain, drafting)] == [5, 20]
    assert drafting.engine.runner._spec.max_num_seqs == 5
