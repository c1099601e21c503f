"""A long text is tokenized in pieces, and a user's file is read only up to a limit."""

import random
from pathlib import Path

import pytest

from fd_backends import InvalidRequestError
from fd_backends.cli import long_texts
from fd_backends.support.text_files import read_text

WORDS = ["the", " ", "  ", "\n", "a", "是", "12345", " no", "yes,", "🙂", "<|eot|>"]


@pytest.fixture
def tokenizer(make_llm, either_model, monkeypatch):
    for name, value in {"_PIECE": 500, "_CONTEXT": 64, "_MAX_CUTS": 32}.items():
        monkeypatch.setattr(long_texts, name, value)
    return make_llm(either_model.folder).engine.tokenizer


def test_pieces_give_the_ids_of_the_whole_text(tokenizer, monkeypatch):
    encode, sizes = tokenizer.encode, []
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **how: sizes.append(len(text)) or encode(text, **how)
    )
    for text in "".join(random.Random(0).choices(WORDS, k=5000)), "the" * 999, " " * 2001:
        assert long_texts.encode_long_text(tokenizer, text) == encode(text, add_special_tokens=True)
    assert max(sizes) <= 500 + 2 * 64


def test_too_many_tokens_are_refused(tokenizer, monkeypatch):
    monkeypatch.setattr(long_texts, "MAX_TOKENS", 100)
    with pytest.raises(InvalidRequestError, match="more than 100 tokens"):
        long_texts.encode_long_text(tokenizer, "a " * 999)


def test_an_endless_file_is_refused():
    with pytest.raises(InvalidRequestError, match="more than 16,777,216 characters"):
        read_text(Path("/dev/zero"))
