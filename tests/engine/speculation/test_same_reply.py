"""Speculation changes no result, in the places where other engines' results have changed."""

import dataclasses
import itertools
import threading

import pytest
from safetensors.numpy import load_file

from conformance_tests.engine.test_guided import KINDS, Trigger
from conformance_tests.kit.models.recipes import POISON, RECIPES
from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER, TOKENIZERS
from conformance_tests.kit.scripts.script import Seq
from fd_backends import GuidedDecodingParams as Guided
from fd_backends import SamplingParams
from fd_backends.engine.speculation import lookahead
from fd_backends.guided import bitmask
from fd_backends.guided.engines import guidance_engine
from fd_backends.guided.masks import filling as masks
from fd_backends.guided.masks.guide import Guide
from fd_backends.guided.params import constraint_of
from fd_backends.sampling import Edits, Observer, Processor, RowProcessor
from fd_backends.tokenizer.files import load_tokenizer
from tests.engine.speculation.drafting import EVERY_GUESS, dictate
from tests.scripted import drain

pytestmark = pytest.mark.usefixtures("patient_masks")

PROMPT = Seq("A", 10).tokens
PATTERNS = ("1", "0", "11011101100")


def ids(text):
    return TOKENIZER.encode(text).ids


def asked(**params):
    return SamplingParams(**{"max_tokens": 24, "seed": 5, "logprobs": 3, "entropy": True} | params)


@pytest.fixture
def both(make_llm):
    """Generates plainly, and with dictated drafts. The results must be equal, and are returned."""

    def run(params, prompt=PROMPT, patterns=PATTERNS, wrong=None, **options):
        [plain] = make_llm(**options).generate([prompt], params)
        results = []
        for pattern in patterns:
            llm = make_llm(**options, speculative_config=EVERY_GUESS)
            more = {"wrong": wrong} if wrong else {}
            dictate(llm, lambda one: plain.outputs[one.index].token_ids, pattern, **more)
            [result] = llm.generate([prompt], params)
            assert result.outputs == plain.outputs
            assert result.prompt_logprobs == plain.prompt_logprobs
            assert result.prompt_entropy == plain.prompt_entropy
            stats = llm.engine.stats()
            assert stats.num_free_blocks == stats.num_blocks
            results.append(result)
        return results

    return run


@pytest.mark.parametrize("temperature", [0, 0.7, 1.5])
def test_right_drafts_are_all_accepted_and_wrong_ones_never(both, temperature):
    right, wrong, partly = both(asked(temperature=temperature, max_tokens=21, ignore_eos=True))
    # The first token comes from the prefill, and each later step gives four drafts and one more.
    assert (right.num_drafted_tokens, right.num_accepted_tokens) == (16, 16)
    assert (wrong.num_drafted_tokens, wrong.num_accepted_tokens) == (16 * 4 + 3 + 2 + 1, 0)
    assert 0 < partly.num_accepted_tokens < partly.num_drafted_tokens


@pytest.mark.parametrize("penalty", ["repetition", "presence", "frequency"])
def test_penalties_count_the_drafts_before_a_row(both, llm, penalty):
    """Few tokens are likely here, so most of them come again within one draft."""
    params = asked(logit_bias=dict.fromkeys(ids("qrs"), 9), logprobs_mode="processed_logprobs")
    penalized = dataclasses.replace(params, **{f"{penalty}_penalty": 1.5})
    right, *_ = both(penalized)
    assert right.num_accepted_tokens > 10
    assert right.outputs != llm.generate([PROMPT], params)[0].outputs


def test_bad_words_and_min_tokens_see_the_drafts_before_a_row(both):
    bias = dict.fromkeys(ids("qr"), 30) | {EOS_IDS[0]: 60}
    right, *_ = both(asked(logit_bias=bias, bad_words=["qq", "rrr"], min_tokens=13))
    [output] = right.outputs
    assert (len(output.token_ids), output.finish_reason) == (14, "stop")
    assert "qq" not in output.text and "rrr" not in output.text and right.num_accepted_tokens > 8


@pytest.mark.parametrize("max_tokens", range(1, 8))
@pytest.mark.parametrize("limit", ["max_tokens", "max_model_len"])
def test_logprobs_are_right_up_to_the_length_limit(both, limit, max_tokens):
    if limit == "max_tokens":
        [right] = both(asked(max_tokens=max_tokens), patterns="1")
    else:
        [right] = both(asked(max_tokens=None), patterns="1", max_model_len=len(PROMPT) + max_tokens)
    assert len(right.outputs[0].logprobs) == max_tokens


@pytest.mark.parametrize(
    "mode", ["raw_logits", "temperature_logprobs", "processed_logprobs", "processed_logits"]
)
def test_every_logprobs_mode_works_beside_prompt_logprobs(both, mode):
    right, *_ = both(asked(logprobs_mode=mode, prompt_logprobs=2, temperature=0.8, top_k=20, n=2))
    assert len(right.prompt_logprobs) == len(PROMPT) and right.num_accepted_tokens > 10


@pytest.mark.parametrize("position", [2, 3, 4, 5, 6])
def test_a_stop_rule_ends_a_reply_inside_a_draft(both, llm, position):
    letters = dict.fromkeys(ids("bcdfgijklmpqvwxz"), 30)
    params = asked(logit_bias=letters, presence_penalty=2, frequency_penalty=2, temperature=0)
    [whole] = llm.generate([PROMPT], params)[0].outputs
    for rule in ({"stop": [whole.text[position - 1 : position + 1]]},
                 {"stop_token_ids": [whole.token_ids[position]]}):  # fmt: skip
        [right] = both(dataclasses.replace(params, **rule), patterns="1")
        assert right.outputs[0].token_ids == whole.token_ids[: position + 1]


def test_a_stop_string_in_a_rejected_draft_stops_nothing(both):
    [bang] = ids("!")
    params = asked(stop=["!"], logit_bias={bang: -100}, ignore_eos=True)
    [wrong] = both(params, patterns="0", wrong=lambda token: bang)
    assert wrong.outputs[0].finish_reason == "length" and wrong.num_drafted_tokens > 20


class Watches(Processor, Observer):
    """Notes every call. It edits at some positions, and may raise at one."""

    def __init__(self, edits_at=(), raises_at=None):
        self.edits_at, self.raises_at = edits_at, raises_at

    def start(self, sequence):
        self.calls = sequence.state["calls"] = []

    def edits(self, sequence):
        self.calls.append(("edits", *sequence.output_token_ids))
        if len(sequence.output_token_ids) == self.raises_at:
            raise ValueError("on purpose")
        return Edits(allow=[50]) if len(sequence.output_token_ids) in self.edits_at else None

    def observe(self, sequence, token):
        self.calls.append((token, *sequence.output_token_ids))

    def result(self, sequence):
        return self.calls


@pytest.mark.parametrize("raises_at", [None, 8])
def test_hooks_get_the_calls_of_plain_decoding_and_no_rejected_row(both, raises_at):
    hook = Watches(edits_at=(3, 4, 13), raises_at=raises_at)
    params = asked(logits_processors=[hook], observers=[hook, "entropy_summary"], ignore_eos=True)
    right, wrong, _ = both(params)
    [output] = right.outputs
    assert output.observations["entropy_summary"]["count"] == (raises_at or 24)
    assert len(output.observations["Watches"]) == (17 if raises_at else 48)
    assert output.error_code == (raises_at and "hook_failed")
    assert output.token_ids[3:5] == [50, 50]
    assert right.num_accepted_tokens > 2 and wrong.num_drafted_tokens > 2


class Reverses(RowProcessor):
    def process(self, sequence, logits):
        return logits[::-1]


@pytest.mark.parametrize("hook", [Reverses(), Watches(edits_at=range(99))], ids=["row", "sparse"])
def test_a_request_whose_hook_changes_every_row_is_not_drafted_for(both, hook):
    [result] = both(asked(logits_processors=[hook]), patterns="1")
    assert result.num_drafted_tokens == 0


# Each kind meets both engines and both tokenizers, and each engine both tokenizers.
@pytest.mark.parametrize(
    ("kind", "engine", "either_model"),
    [
        (kind, engine, [*TOKENIZERS][(number + side) % 2])
        for number, kind in enumerate(KINDS)
        for side, engine in enumerate(["xgrammar", "guidance"])
    ],
    indirect=["either_model"],
)
def test_every_kind_of_guidance(both, either_model, kind, engine):
    source, is_valid, bias = KINDS[kind]
    params = asked(
        guided_decoding=Guided(**{kind: source}),
        logit_bias=bias | {EOS_IDS[0]: 50},
        logits_processors=[Trigger()] * (kind == "structural_tag"),
        logprobs_mode="processed_logprobs",
        max_tokens=200,
        n=3,
    )
    right, *_ = both(params, folder=either_model.folder, guided_decoding_backend=engine)
    ended = [output.text for output in right.outputs if output.finish_reason == "stop"]
    assert ended and all(map(is_valid, ended)) and right.num_accepted_tokens


def test_forced_text_is_drafted_and_a_forbidden_draft_is_cut_off(both):
    [seven] = ids("7")
    params = asked(guided_decoding=Guided(regex="[qr]bcdf[qr]{6}"), enable_thinking=False)
    [result] = both(params, patterns="0", wrong=lambda token: seven)
    assert (result.num_drafted_tokens, result.num_accepted_tokens) == (4, 4)


def test_a_grammar_is_followed_on_after_a_rejected_draft(both, either_model):
    params = asked(guided_decoding=Guided(regex="[qrs]{30}"), enable_thinking=False)
    q, r = map(load_tokenizer(either_model.folder).convert_tokens_to_ids, "qr")
    [result] = both(
        params,
        patterns=["01"],
        wrong=lambda token: r if token == q else q,
        folder=either_model.folder,
    )
    assert result.num_accepted_tokens >= 8


def test_a_stop_string_ends_a_reply_inside_forced_text(both):
    guided = Guided(regex="[qr]bcdfg[qr]{6}")
    params = asked(guided_decoding=guided, stop="df", enable_thinking=False)
    [result] = both(params, patterns="0")
    assert result.outputs[0].text[1:] == "bc" and result.num_accepted_tokens >= 2


@pytest.mark.parametrize("engine", ["xgrammar", "guidance"])
def test_a_rolled_back_grammar_forgets_the_branch_that_it_had_taken(make_llm, engine):
    grammar = 'root ::= "q" gap "b" | "r" gap "c"\ngap ::= [df] gap | [df]'
    inputs = make_llm(guided_decoding_backend=engine).engine._inputs
    compiled = inputs.grammars.compile(constraint_of(Guided(grammar=grammar))).result()
    guide = Guide(compiled, inputs.grammars.vocabulary)
    for start, end, other in ("qbc", "rcb"):
        guide.rewind(0)
        for token in ids(start) + ids("d"):
            guide.advance(token)
        guide.make_mask()
        allowed = bitmask.ids(guide.waiting_mask)
        assert ids(end)[0] in allowed and ids(other)[0] not in allowed


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("marks", [("<think>", "</think>"), ("[[", "qr")], ids=["token", "pieces"])
def test_thinking_may_end_inside_a_draft(both, marks, seed):
    params = asked(
        guided_decoding=Guided(regex="[0-9]{7}"),
        logit_bias=dict.fromkeys(ids("qrs" + marks[1]), 30),
        logprobs_mode="processed_logprobs",
        enable_thinking=True,
        temperature=2,
        max_tokens=80,
        seed=seed,
    )
    right, *_ = both(params, reasoning_start=marks[0], reasoning_end=marks[1])
    [output] = right.outputs
    assert output.answer.isdigit() and output.text.endswith(marks[1] + output.answer)
    assert right.num_accepted_tokens >= 4


@pytest.mark.parametrize("budget", [1, 3, 6, 7])
def test_a_thinking_budget_runs_out_inside_a_draft(both, budget):
    params = asked(
        guided_decoding=Guided(regex="[0-9]{7}"),
        logits_processors=[("thinking_budget", {"max_tokens": budget})],
        enable_thinking=True,
    )
    right, *_ = both(params)
    assert right.outputs[0].token_ids[budget] == ids("</think>")[0] and right.num_accepted_tokens


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_a_draft_that_overflows_spoils_nothing(make_llm, models, backend):
    options = {"folder": models[RECIPES["llama"].with_poison()].folder, "backend": backend}
    params = SamplingParams(max_tokens=20, temperature=0, ignore_eos=True)
    [plain] = make_llm(**options).generate([PROMPT], params)
    llm = make_llm(**options, speculative_config=EVERY_GUESS)
    dictate(llm, lambda _: plain.outputs[0].token_ids, "110", wrong=lambda token: POISON)
    [result] = llm.generate([PROMPT], params)
    assert result.outputs == plain.outputs and result.num_drafted_tokens > 10


@pytest.mark.parametrize("block_size", [1, 4])
def test_the_prefix_cache_holds_accepted_rows_and_no_others(make_llm, block_size):
    """The follow-ups go on with the reply, and with the draft that was rejected last."""
    params, plain = asked(max_tokens=14, ignore_eos=True), make_llm(block_size=block_size)
    reply = plain.generate([PROMPT], params)[0].outputs[0].token_ids
    llm = make_llm(block_size=block_size, speculative_config=EVERY_GUESS)
    dictate(llm, lambda _: reply, "1101", wrong=lambda token: 9).generate([PROMPT], params)
    for prompt in ([*PROMPT, *reply, 7], [*PROMPT, *reply[:10], 9, *reply[11:], 7]):
        [result], [expected] = (one.generate([prompt], params) for one in (llm, plain))
        assert result.outputs == expected.outputs
        assert result.num_cached_tokens == expected.num_cached_tokens >= 20


@pytest.mark.parametrize("whose", ["the reply's", "the scout's"])
def test_a_late_mask_keeps_no_drafted_row(make_llm, monkeypatch, whose):
    """The third mask of one guide waits until the engine has gone on without it."""
    params = asked(guided_decoding=Guided(regex="[a-z]{18}"), logprobs_mode="processed_logprobs")
    [plain] = make_llm(block_size=2).generate([PROMPT], params)
    llm = make_llm(block_size=2, speculative_config=EVERY_GUESS)
    engine = dictate(llm, lambda _: plain.outputs[0].token_ids, "110").engine
    speculator, gate, calls = engine._started.speculator, threading.Event(), itertools.count()
    filler = speculator._lookahead._filler if whose == "the scout's" else engine._executor._masks
    submit, wait = filler._pool.submit, filler.wait

    def submit_late(job):
        if next(calls) != 2:
            return submit(job)
        monkeypatch.setattr(filler, "wait", wait_briefly)
        return submit(lambda: gate.wait() and job())

    def wait_briefly():
        with monkeypatch.context() as patch:
            patch.setattr(masks, "_PATIENCE_SECONDS", 0)
            found = wait()
        assert found.missing == [0]
        monkeypatch.setattr(filler, "wait", wait)
        gate.set()
        return found

    monkeypatch.setattr(filler._pool, "submit", submit_late)
    engine.add(engine.prepare(PROMPT, params))
    [result] = drain(engine).values()
    assert gate.is_set() and result.outputs == plain.outputs


def test_a_grammar_that_fails_in_a_draft_costs_only_the_drafts(both, monkeypatch):
    def fail(matcher, count):
        raise RuntimeError("on purpose")

    monkeypatch.setattr(guidance_engine._Matcher, "roll_back", fail)
    params = asked(guided_decoding=Guided(regex="[a-z]{18}"))
    [result] = both(params, patterns="1", guided_decoding_backend="guidance")
    assert (result.num_drafted_tokens, result.outputs[0].finish_reason) == (4, "stop")


def test_a_scout_that_keeps_steps_waiting_is_given_up(both, monkeypatch):
    class AlwaysLate(masks.MaskFiller):
        def wait(self):
            waits.append(1)
            return super().wait()._replace(missing=[0])

    waits = []
    monkeypatch.setattr(lookahead, "MaskFiller", AlwaysLate)
    [result] = both(asked(guided_decoding=Guided(regex="[a-z]{18}")), patterns="1")
    assert (result.num_drafted_tokens, len(waits)) == (0, 3)


def test_timing_the_steps_at_start_up_leaks_into_no_request(make_llm, llm, model):
    params = asked(observers=["entropy_summary"])
    timed = make_llm(speculative_config={"model": model.folder})
    assert timed.generate([PROMPT], params)[0].outputs == llm.generate([PROMPT], params)[0].outputs


@pytest.mark.parametrize("level", [0, 1, 2])
def test_the_draft_model_outlives_updates_and_sleep(make_llm, models, level):
    """It is the model that the update brings, so every draft is right only afterwards."""
    other, params = models[RECIPES["llama"].retrained()].folder, asked(ignore_eos=True)
    first = models[RECIPES["llama"].but("plain", tie_word_embeddings=False)].folder
    llm = make_llm(first, speculative_config={"model": other, "adaptive": False})
    [before] = llm.generate([PROMPT * 4], params)
    llm.sleep(level)
    llm.wake_up()
    llm.update_weights(load_file(other / "model.safetensors"))
    [after], [expected] = (one.generate([PROMPT * 4], params) for one in (llm, make_llm(other)))
    assert after.outputs == expected.outputs
    assert before.num_accepted_tokens < 10 < after.num_accepted_tokens == after.num_drafted_tokens
