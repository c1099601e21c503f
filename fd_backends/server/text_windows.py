"""Tokenizes a long text one window at a time, because a tokenizer needs 300 bytes for a token.

No rule says where any tokenizer would cut a text. So neighbouring windows overlap, and they are
joined at a token of the overlap on which both of them, and the overlap by itself, agree.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile
from typing import Final

from fd_backends.contract import InvalidRequestError

Encode = Callable[[str], list[int]]

_WINDOW: Final = 1 << 16
_LONGEST_WINDOW: Final = 1 << 19
_OVERLAP: Final = 1 << 11
_SHIFTS: Final = 256  # A run of one character is cut into tokens of up to about this length.
_AGREEING_TOKENS: Final = 4


def encode_in_windows(field: str, text: str, encode: Encode) -> Iterator[list[int]]:
    """Yield the ids that `encode` would give for the whole text of a request's `field`, in runs."""
    start, end, handed_out = 0, _WINDOW, 0
    ids = encode(text[:end])
    while end < len(text):
        if joint := _find_joint(text, end, ids[handed_out:], encode):
            start, surplus, following, skipped = joint
            yield ids[handed_out : len(ids) - surplus]
            ids, handed_out, end = following, skipped, end + _WINDOW
        elif end - start < _LONGEST_WINDOW:
            ids = encode(text[start : (end := end + _WINDOW)])
        else:
            raise InvalidRequestError(
                field,
                f"from character {start:,} on, it has a run of more than {_LONGEST_WINDOW:,} "
                "characters that cannot be tokenized in parts; send a shorter text",
            )
    yield ids[handed_out:]


def _find_joint(
    text: str, end: int, ids: list[int], encode: Encode
) -> tuple[int, int, list[int], int] | None:
    """Find where the window that ends at `end` with these ids meets the next one.

    Returns the next window's start, how many of `ids` lie past the joint, the next window's ids,
    and how many of those lie before the joint.
    """
    # In a run such as "0000", the tokens depend on where it is entered, so try several starts.
    for start in range(end - _OVERLAP, end - _OVERLAP - _SHIFTS, -1):
        overlap = encode(text[start:end])
        agrees_from = len(overlap) - _matching(reversed(ids), reversed(overlap))
        if len(overlap) - agrees_from > max(_AGREEING_TOKENS, len(overlap) // 2):
            following = encode(text[start : end + _WINDOW])
            agrees_until = _matching(overlap, following)
            if agrees_until - agrees_from < _AGREEING_TOKENS:
                return None
            joint = (agrees_from + agrees_until) // 2
            return start, len(overlap) - joint, following, joint
    return None


def _matching(first: Iterable[int], second: Iterable[int]) -> int:
    """The length of the prefix that two sequences share."""
    return sum(takewhile(bool, map(int.__eq__, first, second)))
