"""Thinking is told from the answer when the model writes its marks with several tokens."""

import pytest

from conformance_tests.kit.models.tokenizer import EOS_IDS, TOKENIZER
from fd_backends import ConfigError, SamplingParams
from fd_backends import GuidedDecodingParams as Guided
from tests.scripted import Says

# The last letters of the closing mark also start the tokens "the" and "th".
MARKS = {"reasoning_start": "[[and", "reasoning_end": "]]t"}


@pytest.fixture
def model(either_model):
    return either_model


@pytest.fixture
def llm(make_llm):
    return make_llm(**MARKS)


def saying(*parts, hooks=(), **params):
    ids = [id_ for part in parts for id_ in TOKENIZER.encode(part).ids]
    return SamplingParams(max_tokens=40, seed=0, logits_processors=[Says(ids), *hooks], **params)


@pytest.mark.parametrize(
    ("prompt", "parts", "answer"),
    [
        ("q", ["[[and hm]]t", "yes"], "yes"),
        ("q", ["\n", "[", "[", "a", "n", "d", "]", "]", "]", "t", "yes"], "yes"),
        ("q", ["[[and]]the no"], "he no"),
        ("q", ["[[a]]t yes"], "[[a]]t yes"),
        ("q", ["[[an"], "[[an"),
        ("q [[and\n", ["hm ]] ]]t", "yes"], "yes"),
        ("q [[and\n", ["hm ]]"], ""),
        ("q [[and ]]t", ["[[and]]t"], "[[and]]t"),
        ("[[and<|turn|>q", ["no]]t"], "no]]t"),
    ],
)
def test_the_answer_is_what_follows_the_closing_mark(llm, prompt, parts, answer):
    deltas = [delta.outputs[0] for delta in llm.stream(prompt, saying(*parts))]
    [whole] = llm.generate(prompt, saying(*parts))[0].outputs
    assert (whole.text, whole.answer) == ("".join(parts), answer)
    assert "".join(delta.text for delta in deltas) == whole.text
    assert "".join(delta.answer for delta in deltas) == answer
    for mark in MARKS.values():  # The server takes each mark out of the delta that holds it.
        thought = whole.text.removesuffix(answer)
        assert sum(
            delta.text.removesuffix(delta.answer).count(mark) for delta in deltas
        ) == thought.count(mark)


@pytest.mark.parametrize(
    ("constraint", "parts", "text"),
    [
        ("yes|no", ["[[and hm]]t", "no"], "[[and hm]]tno"),
        ("yes|no", ["no"], "no"),
        (r"\[\[x\]\]", ["[[x]]"], "[[x]]"),
        (r"\[\[x\]\]", ["[[and hm]]t", "[[x]]"], "[[and hm]]t[[x]]"),
    ],
)
def test_a_grammar_holds_from_the_closing_mark_on(llm, constraint, parts, text):
    [output] = llm.generate("q", saying(*parts, guided_decoding=Guided(regex=constraint)))[
        0
    ].outputs
    assert (output.text, output.answer, output.finish_reason) == (text, parts[-1], "stop")


def test_a_reply_that_leaves_its_grammar_for_the_opening_mark_must_finish_it(llm):
    params = saying("[", "xyz", guided_decoding=Guided(choice=["no"]))
    assert llm.generate("q", params)[0].outputs[0].text.startswith("[[and")


def test_no_token_runs_from_the_closing_mark_into_a_guided_answer(llm):
    bias = {TOKENIZER.token_to_id("t"): 100, EOS_IDS[0]: 50}
    params = saying("]]the", guided_decoding=Guided(choice=["no"]), logit_bias=bias)
    [output] = llm.generate("[[and", params)[0].outputs
    assert (output.text, output.answer) == ("]]tno", "no")


def test_a_thinking_budget_forces_the_whole_mark(llm):
    params = saying("abcdef", hooks=[("thinking_budget", {"max_tokens": 2})])
    [output] = llm.generate("[[and", params)[0].outputs
    assert (output.text, output.answer) == ("ab]]tf", "f")


def test_the_usual_marks_are_found_in_the_template(make_llm, edited):
    added = TOKENIZER.get_added_tokens_decoder()
    special = [{"id": id_, **token.__getstate__()} for id_, token in added.items() if token.special]
    template = {"chat_template": "{{ messages[0].content }}<think>"}
    llm = make_llm(edited(tokenizer={"added_tokens": special}, tokenizer_config=template))
    [result] = llm.chat([{"role": "user", "content": "q"}], saying("hm<", "/think>yes"))
    assert (result.outputs[0].text, result.outputs[0].answer) == ("hm</think>yes", "yes")


def test_an_empty_mark_is_refused(make_llm):
    with pytest.raises(ConfigError, match="reasoning_end=' ' cannot be written"):
        make_llm(reasoning_end=" ")


def test_one_token_may_end_the_opening_mark_and_start_the_closing_one(make_llm):
    llm = make_llm(reasoning_start="[t", reasoning_end="he]")
    [output] = llm.generate("q", saying("[the]yes"))[0].outputs
    assert (output.text, output.answer) == ("[the]yes", "yes")
