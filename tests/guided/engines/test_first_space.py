"""Grammars over a SentencePiece vocabulary, whose decoding drops an answer's first space."""

import numpy as np
import pytest

from fd_backends import GuidedDecodingParams
from fd_backends.guided import bitmask
from fd_backends.guided.compiling.compiler import GrammarCompiler
from fd_backends.guided.grammar import Vocabulary
from fd_backends.guided.masks import filling as masks
from fd_backends.guided.masks.guide import Guide, accepts, next_tokens
from fd_backends.guided.params import constraint_of

# Byte fallback gives some bytes a second id. "<f>" and "</f>" stand for added tokens.
PIECES = [" ", "  ", "Y", "e", "s", "Yes", " Yes", "  Yes", " No", " Y", "es", "{", " {", ' {"']
PIECES += ['{"', "{}", " {}", "  {", '"', ' "', "1", " 1", "\n", " \n", "是", " 是", "<f>", "</f>"]
TOKENS = [b"", *(bytes([byte]) for byte in range(256)), *map(str.encode, PIECES)]
SPACED, PLAIN = Vocabulary(TOKENS, drops_first_space=True), Vocabulary(TOKENS)
COMPILERS = {
    (vocabulary, backend): GrammarCompiler(vocabulary, backend)
    for vocabulary in (SPACED, PLAIN)
    for backend in ("xgrammar", "guidance")
}
TAG = {"structures": [{"begin": "<f>", "schema": {}, "end": "</f>"}], "triggers": ["<f>"]}
BOTH = pytest.mark.parametrize("backend", ["xgrammar", "guidance"])


def grammar_of(vocabulary, backend, **constraint):
    params = GuidedDecodingParams(**constraint)
    return COMPILERS[vocabulary, backend].compile(constraint_of(params)).result()


def after(grammar, vocabulary, tokens):
    """The ids that may follow and whether the reply may end, or None if a token is refused."""
    matcher = grammar.new_matcher()
    if not all(map(matcher.accept, tokens)):
        return None
    mask, may_end = next_tokens(matcher, vocabulary)
    return bitmask.ids(mask).tolist(), may_end


@BOTH
@pytest.mark.parametrize(
    "constraint",
    [
        {"choice": ["Yes", "No", "是"]},
        {"choice": [" Yes", ""]},
        {"regex": " ?Ye*s?|1*"},
        {"grammar": 'root ::= "Yes" | " " root "1"'},
        {"json": {"type": ["string", "integer"]}},
        {"json_object": True},
        {"structural_tag": TAG},
    ],
    ids=str,
)
def test_first_token_is_judged_by_its_text_without_one_space(backend, constraint):
    spaced, plain = (grammar_of(v, backend, **constraint) for v in (SPACED, PLAIN))
    expected = {
        id_: after(plain, PLAIN, [byte + 1 for byte in token.removeprefix(b" ")])
        for id_, token in enumerate(TOKENS)
        if token not in (b"", b"\xff")  # llguidance keeps 0xFF to mark special tokens.
    }
    expected = {id_: state for id_, state in expected.items() if state}
    first, may_end = after(spaced, SPACED, [])
    assert ([id_ for id_ in first if id_ != 256], may_end) == (
        [*expected],
        after(plain, PLAIN, [])[1],
    )
    assert {id_: after(spaced, SPACED, [id_]) for id_ in expected} == expected


@BOTH
@pytest.mark.parametrize("vocabulary", [SPACED, PLAIN], ids=["spaced", "plain"])
def test_every_tokenization_of_a_valid_answer_is_allowed(backend, vocabulary):
    """Byte tokens, their twins, words and added tokens: no engine may insist on one split."""
    text = '<f>{"Yes": "是"}</f>'.encode()
    grammar = grammar_of(vocabulary, backend, structural_tag=TAG)
    forced = grammar_of(vocabulary, backend, choice=[text.decode()])
    for one in (grammar, forced):
        for at in range(1, len(text)):
            fitting = {id_ for id_, t in enumerate(TOKENS) if t and text.startswith(t, at)}
            assert fitting <= set(after(one, vocabulary, [byte + 1 for byte in text[:at]])[0])


@BOTH
def test_accepts_takes_the_text_that_the_user_gets(backend):
    grammar = grammar_of(SPACED, backend, choice=["Yes", " No"])
    texts = ["Yes", " Yes", "No", " No"]
    assert [text for text in texts if accepts(grammar, SPACED, text)] == ["Yes", " No"]


@BOTH
@pytest.mark.usefixtures("patient_masks")
def test_batched_masks_follow_either_kind_of_first_token(backend):
    grammar = grammar_of(SPACED, backend, choice=["Yes1"])
    replies = [[b" Y", b"e", b"s", b"1"], [b"Y", b"e", b"s", b"1"], [b" ", b"Y", b"es", b"1"]]
    guides = [Guide(grammar, SPACED) for _ in replies]
    filler = masks.MaskFiller(lambda *shape: np.zeros(shape, np.int32))
    for step in range(5):
        filler.start(guides)
        words, may_end, missing = filler.wait()
        assert (missing, may_end.tolist()) == ([], [step == 4] * 3)
        for one, mask, reply in zip(guides, words, replies, strict=True):
            assert bitmask.ids(mask).tolist() == after(grammar, SPACED, one.tokens)[0]
            if step < 4:
                one.advance(TOKENS.index(reply[step]))
