"""From the texts of `bad_words` to the runs of tokens that they ban."""

from __future__ import annotations

from collections import abc
from typing import Final

import numpy as np

from fd_backends.contract import Ints, InvalidRequestError
from fd_backends.tokenizer.tokenizer import Tokenizer

_MAX_BAD_WORD_TOKENS: Final = 64  # Each token of a reply is looked up once for each length.


def spell_bad_words(
    tokenizer: Tokenizer, words: abc.Sequence[str]
) -> dict[int, dict[tuple[int, ...], Ints]]:
    """Each word as the tokenizer spells it, with and without a leading space.

    The result holds the banned last tokens, by the number of tokens before them, and those tokens.
    """
    endings: dict[int, dict[tuple[int, ...], set[int]]] = {}
    pieces = tokenizer.table.pieces
    for word in words:
        for ids in _spellings(tokenizer, word):
            if not ids or max(ids) >= len(pieces):
                raise InvalidRequestError("bad_words", f"{word!r} has no tokens in the model")
            if len(ids) > _MAX_BAD_WORD_TOKENS:
                raise InvalidRequestError(
                    "bad_words", f"{word!r} has more than {_MAX_BAD_WORD_TOKENS} tokens"
                )
            if len(ids) > 1 and pieces[ids[0]] == b" ":
                ids = ids[1:]
            endings.setdefault(len(ids) - 1, {}).setdefault(ids[:-1], set()).add(ids[-1])
    return {
        length: {start: np.array([*last], np.int32) for start, last in group.items()}
        for length, group in endings.items()
    }


def _spellings(tokenizer: Tokenizer, word: str) -> abc.Iterator[tuple[int, ...]]:
    def encode(text: str) -> tuple[int, ...]:
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    bare = word.removeprefix(" ") or word
    yield encode(bare)
    yield encode(f" {word.removeprefix(' ')}")
    if tokenizer.table.drops_first_space:  # It puts a space before any text, but not mid-text.
        line, ids = encode("a\n"), encode(f"a\n{bare}")
        if ids[: len(line)] == line and ids != line:
            yield ids[len(line) :]
