"""Tokenizing a long text in pieces, since a tokenizer needs far more memory than its text."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Final

from fd_backends.contract import InvalidRequestError
from fd_backends.tokenizer import Tokenizer

MAX_TOKENS: Final = 4 << 20
_PIECE: Final = 1 << 18
_CONTEXT: Final = 1 << 10  # A cut is judged with this many characters on each side of it.
_MAX_CUTS: Final = 512  # Tried for each piece. It is more than the longest token's characters.
_AGREEING_TOKENS: Final = 4


def encode_long_text(tokenizer: Tokenizer, text: str) -> list[int]:
    """Return the ids that the tokenizer gives the whole text, with its special tokens."""
    if len(text) <= _PIECE:
        return tokenizer.encode(text, add_special_tokens=True)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    (ids, closing), start = tokenizer.frame(), 0
    while start < len(text):
        piece, start = _next_piece(encode, text, start)
        ids += piece
        if len(ids) > MAX_TOKENS:
            raise InvalidRequestError("the text", f"has more than {MAX_TOKENS:,} tokens; split it")
    return ids + closing


def _next_piece(encode: Callable[[str], list[int]], text: str, start: int) -> tuple[list[int], int]:
    """Return the ids from `start` to a cut that no token spans, and that cut.

    A piece is tokenized behind the text before it, so that it is not treated as a text's start.
    """
    first = max(0, start - _CONTEXT)
    skipped, end = len(encode(text[first:start])), start + _PIECE
    if end >= len(text):
        return encode(text[first:])[skipped:], len(text)
    ids = encode(text[first : end + _CONTEXT])
    for cut in range(end, end - _MAX_CUTS, -1):
        before = encode(text[cut - _CONTEXT : cut])
        around = encode(text[cut - _CONTEXT : end + _CONTEXT])
        after = len(around) - len(before)
        shared = after + _AGREEING_TOKENS
        if around[: len(before)] == before and around[-shared:] == ids[-shared:]:
            return ids[skipped : len(ids) - after], cut
    raise InvalidRequestError(
        "the text", f"has no break between tokens near character {end:,}; split it there"
    )
