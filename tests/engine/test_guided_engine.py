import dataclasses
import itertools
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from fd_backends import GuidedDecodingParams as Guided
from fd_backends import InvalidRequestError, SamplingParams
from fd_backends.guided.compiling import compiler
from fd_backends.guided.compiling.engine_choice import EngineChooser
from fd_backends.guided.engines import guidance_engine, xgrammar_engine
from fd_backends.guided.masks import guide
from tests.scripted import drain, say

PLAIN = SamplingParams(max_tokens=30, seed=1, ignore_eos=True, logprobs=0)
OFF = "q<think></think>"


@pytest.fixture
def model(either_model):
    return either_model


def reply(llm, params, prompt=OFF):
    return llm.generate(prompt, params)[0].outputs[0]


def test_no_stop_id_is_drawn_inside_a_json_string(llm):
    letter = TOKENIZER.token_to_id("z")
    bias = {**dict.fromkeys(EOS_IDS, 90), letter: 95, TOKENIZER.token_to_id("y"): 50}
    params = SamplingParams(
        seed=0,
        logit_bias=bias,
        stop_token_ids=[letter],
        guided_decoding=Guided(json={"type": "string", "maxLength": 3}),
    )
    output = reply(llm, params)
    assert (output.text, output.finish_reason, output.stop_reason) == ('"yyy"', "stop", letter)


def test_whitespace_is_bounded_though_newlines_are_pushed(llm):
    bias = {TOKENIZER.encode("\n").ids[0]: 90, TOKENIZER.token_to_id("}"): 50}
    params = SamplingParams(
        max_tokens=99, seed=0, logit_bias=bias, guided_decoding=Guided(json_object=True)
    )
    assert reply(llm, params).text == "{" + "\n" * 16 + "}"


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({}, "a"),
        ({"min_tokens": 2}, "aa"),
        ({"min_tokens": 9}, "aaa"),
        ({"ignore_eos": True}, "aaa"),
    ],
)
def test_grammar_that_allows_only_a_stop_wins(llm, params, text):
    guided = Guided(regex="a{1,3}")
    # A SentencePiece reply may otherwise spend a token on the space that it drops.
    bias = {EOS_IDS[1]: 90, llm.engine.tokenizer.table.pieces.index(b"a"): 50}
    output = reply(llm, SamplingParams(logit_bias=bias, guided_decoding=guided, **params))
    assert (output.text, output.finish_reason) == (text, "stop")


def test_nothing_left_to_draw_ends_only_that_request(llm):
    stuck = SamplingParams(bad_words=["b"], guided_decoding=Guided(choice=["ab"]))
    failed, healthy = llm.generate([OFF, OFF], [stuck, PLAIN])
    assert failed.outputs[0].text == "a" and "no token is left" in failed.outputs[0].error
    assert healthy.outputs[0] == reply(llm, PLAIN)


def test_plain_request_is_unchanged_beside_and_after_a_guided_one(make_llm):
    guided = SamplingParams(guided_decoding=Guided(choice=["是"]))
    for seats in (1, 3):
        llm = make_llm(max_num_seqs=seats)
        results = llm.generate([OFF] * 3, [PLAIN, guided, PLAIN])
        assert results[0].outputs == results[2].outputs == [reply(llm, PLAIN)]
        assert results[1].outputs[0].text == "是"


@pytest.mark.parametrize(("wish", "reason"), [("[1,2]", "stop"), ("[1,1]", "error")])
def test_reply_that_breaks_an_unenforced_keyword_ends_with_an_error(llm, caplog, wish, reason):
    [result] = llm.generate(
        OFF, say(wish, guided_decoding=Guided(json={"type": "array", "uniqueItems": True}))
    )
    assert (result.outputs[0].text, result.outputs[0].finish_reason) == (wish, reason)
    assert ("`uniqueItems` at $" in (result.outputs[0].error or "")) == (reason == "error")
    assert "`uniqueItems`" in result.warnings[0] and "`uniqueItems`" in caplog.text


@pytest.mark.parametrize(("stop", "reason"), [("c", "stop"), ("b", "error")])
def test_stop_string_gives_stop_only_if_the_text_satisfies_the_constraint(llm, stop, reason):
    assert (
        reply(llm, say("abcd", stop=stop, guided_decoding=Guided(regex="ab(cd)?"))).finish_reason
        == reason
    )


@pytest.mark.parametrize(
    ("prompt", "params", "wish", "text"),
    [
        ("q<think>", {}, "hm</think>x", "hm</think>42"),
        ("q", {}, "<think>hm</think>x", "<think>hm</think>42"),
        ("q", {}, "hm", "42"),
        (OFF, {}, "<think>", "42"),
        ("<think>quoted<|eot|>", {}, "hm", "42"),
        ("q", {"enable_thinking": False}, "<think>", "42"),
        ("q", {"enable_thinking": True}, "hm</think>x", "hm</think>42"),
    ],
)
def test_grammar_starts_after_the_thinking(llm, prompt, params, wish, text):
    output = reply(llm, say(wish, guided_decoding=Guided(choice=["42"]), **params), prompt)
    assert (output.text, output.answer, output.finish_reason) == (text, "42", "stop")


def test_reply_cannot_stop_while_it_thinks(llm):
    params = say(
        "hm", [("thinking_budget", {"max_tokens": 5})], guided_decoding=Guided(choice=["42"])
    )
    output = reply(llm, params, "q<think>")
    assert output.token_ids.index(TOKENIZER.token_to_id("</think>")) == 5 and output.answer == "42"


def test_chat_with_thinking_off_is_guided_from_the_start(llm):
    params, turns = (
        say("<think>", guided_decoding=Guided(choice=["42"])),
        [{"role": "user", "content": "q"}],
    )
    assert (
        llm.chat(turns, params, chat_template_kwargs={"enable_thinking": False})[0].outputs[0].text
        == "42"
    )


def test_broken_constraint_is_refused_and_its_neighbour_finishes(llm):
    broken, engine = SamplingParams(guided_decoding=Guided(regex="(a")), llm.engine
    with pytest.raises(InvalidRequestError, match=r"guided_decoding.regex.*unclosed group"):
        llm.generate(OFF, broken)
    engine.add(engine.prepare(OFF, broken, request_id="broken"))
    engine.add(engine.prepare(OFF, PLAIN, request_id="healthy"))
    results = drain(engine)
    assert "unclosed group" in results["broken"].outputs[0].error
    assert results["healthy"].outputs[0] == reply(llm, PLAIN)


@pytest.fixture
def gate():
    event = threading.Event()
    yield event
    event.set()


def hold_up(monkeypatch, owner, name, gate):
    original = getattr(owner, name)

    def held(*arguments):
        gate.wait()
        return original(*arguments)

    monkeypatch.setattr(owner, name, held)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("slow", ["compile", "mask"])
def test_slow_grammar_stalls_nobody_and_then_gives_the_same_reply(
    make_llm, monkeypatch, gate, slow, overlap
):
    params = dataclasses.replace(PLAIN, guided_decoding=Guided(regex="[a-z]{9}"))
    quick = dataclasses.replace(PLAIN, guided_decoding=LETTERS["xgrammar"](20))
    expected, engine = reply(make_llm(), params), make_llm(async_scheduling=overlap).engine
    engine.prepare(OFF, quick).wait()
    monkeypatch.setattr(guide, "MASK_SECONDS", 1e9)
    if slow == "compile":
        hold_up(monkeypatch, EngineChooser, "compile", gate)
    request = engine.prepare(OFF, params, request_id="slow")
    if slow == "mask":
        request.wait()
        hold_up(monkeypatch, guidance_engine._Batcher, "accept", gate)
        hold_up(monkeypatch, guidance_engine._Matcher, "accept", gate)
    engine.add(request)
    engine.add(engine.prepare(OFF, quick, request_id="quick"))
    early = []
    while not any(delta.finished for delta in early):
        early += engine.step()
    assert early[-1].request_id == "quick"
    gate.set()
    assert drain(engine, early)["slow"].outputs[0] == expected


def test_grammar_past_its_time_fails_alone(llm, monkeypatch, gate):
    hold_up(monkeypatch, guidance_engine._Batcher, "accept", gate)
    hold_up(monkeypatch, guidance_engine._Matcher, "accept", gate)
    slow, healthy = llm.generate(
        [OFF, OFF], [SamplingParams(guided_decoding=Guided(regex="a+")), PLAIN]
    )
    assert "more than 1 s for one token" in slow.outputs[0].error
    assert healthy.outputs[0] == reply(llm, PLAIN)

    monkeypatch.setattr(compiler, "COMPILE_SECONDS", 0.05)
    hold_up(monkeypatch, EngineChooser, "compile", gate)
    with pytest.raises(InvalidRequestError, match="compiling it took more than"):
        llm.generate(OFF, SamplingParams(guided_decoding=Guided(regex="b+")))


LETTERS = {
    "xgrammar": lambda count: Guided(choice=[letter * count for letter in "qxz"]),
    "guidance": lambda count: Guided(regex=f"[a-z]{{{count}}}"),
}
ENGINES = {"xgrammar": xgrammar_engine, "guidance": guidance_engine}


def letters(engine, count):
    return dataclasses.replace(PLAIN, seed=count, guided_decoding=LETTERS[engine](count))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.usefixtures("patient_masks")
def test_a_steps_masks_come_from_one_call_into_the_runners_own_memory(llm, monkeypatch, engine):
    params = [letters(engine, count) for count in (20, 21, 22)]
    expected = [reply(llm, one) for one in params]
    batcher, ops = ENGINES[engine]._Batcher, llm.engine._started.runner.ops
    fill, edit, filled, uploaded = batcher.fill, ops.edit_logits, [], []
    monkeypatch.setattr(batcher, "fill", lambda *a: filled.append(a[2:]) or fill(*a))
    monkeypatch.setattr(ops, "edit_logits", lambda x, e: uploaded.append(e.masks) or edit(x, e))
    results = llm.generate([OFF] * 4, [params[0], PLAIN, *params[1:]])
    assert [results[number].outputs[0] for number in (0, 2, 3)] == expected
    # Each guide makes its first mask by itself, and with SentencePiece its second too.
    unbatched = 1 + llm.engine.tokenizer.table.drops_first_space
    (words, rows), given = filled[0], uploaded[unbatched]
    assert (rows, given.rows.tolist()) == ([0, 1, 2], [0, 2, 3])
    assert np.shares_memory(given.words, words)
    assert len(filled) == len(uploaded) - unbatched


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("trouble", ["late", "stuck", "raises"])
@pytest.mark.parametrize("engine", ENGINES)
def test_a_batch_in_trouble_changes_no_reply(make_llm, monkeypatch, gate, engine, trouble, overlap):
    monkeypatch.setattr(guide, "_SLOW_SECONDS", 60)  # A guide that seems slow joins no batch.
    llm, params = make_llm(async_scheduling=overlap), [letters(engine, n) for n in (12, 13)]
    expected = [reply(llm, one) for one in params]
    batcher, calls = ENGINES[engine]._Batcher, itertools.count()
    fill = batcher.fill

    def troubled(*arguments):
        if next(calls) == 3:
            if trouble == "raises":
                raise RuntimeError("on purpose")
            gate.wait(0.1 if trouble == "late" else None)
        fill(*arguments)

    monkeypatch.setattr(batcher, "fill", troubled)
    assert [result.outputs[0] for result in llm.generate([OFF] * 2, params)] == expected
    assert next(calls) > 4


def test_a_grammar_that_sticks_in_a_batch_fails_alone(llm, monkeypatch, gate):
    healthy, poison = letters("guidance", 20), TOKENIZER.token_to_id("7")
    expected = reply(llm, healthy)
    batched, single = guidance_engine._Batcher.accept, guidance_engine._Matcher.accept

    def sticking(accept, tokens_of):
        return lambda *a: (poison in tokens_of(a[-1]) and gate.wait()) or accept(*a)

    monkeypatch.setattr(guidance_engine._Batcher, "accept", sticking(batched, list))
    monkeypatch.setattr(guidance_engine._Matcher, "accept", sticking(single, lambda t: [t]))
    stuck = SamplingParams(guided_decoding=Guided(regex="x{5}7x{5}"))
    bad, good = (result.outputs[0] for result in llm.generate([OFF] * 2, [stuck, healthy]))
    assert (bad.text, good) == ("xxxxx7", expected)
    assert "more than 1 s for one token" in bad.error


@pytest.mark.parametrize("end", ["valid", "invalid", "abort"])
@pytest.mark.usefixtures("patient_masks")
def test_others_step_on_while_a_reply_is_validated(llm, monkeypatch, end):
    engine, verdict = llm.engine, Future()
    monkeypatch.setattr(guide.Guide, "check", lambda self, text, cut: verdict)
    guided = engine.prepare(
        OFF, SamplingParams(guided_decoding=Guided(choice=["no"])), request_id="g"
    )
    guided.wait()
    engine.add(guided)
    engine.add(engine.prepare(OFF, PLAIN, request_id="plain"))
    early = []
    while not any(delta.finished for delta in early):
        early += engine.step()
    assert [delta.request_id for delta in early if delta.finished] == ["plain"]
    if end == "abort":
        engine.abort("g")
    else:
        verdict.set_result(None if end == "valid" else "it is wrong")
    [output] = drain(engine, early)["g"].outputs
    assert (output.text, output.finish_reason, output.error, verdict.cancelled()) == {
        "valid": ("no", "stop", None, False),
        "invalid": ("no", "error", "it is wrong", False),
        "abort": ("no", "abort", None, True),
    }[end]
