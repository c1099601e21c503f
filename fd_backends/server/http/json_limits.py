"""Refuses a JSON body that would be costly to decode, by looking only at its punctuation.

Decoding holds the GIL from start to end, and makes a Python object of each value. This scan makes
none, and lets other threads run.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import InvalidRequestError
from fd_backends.server.http.errors import ApiError
from fd_backends.server.options import MAX_BRACKETS
from fd_backends.support.checks import MAX_NESTING

_CHUNK_BYTES: Final = 1 << 18
_LIMITS: Final = (
    (b"[{", MAX_BRACKETS, "opening brackets"),
    (b":", 300_000, "keys"),  # Those of a chat of 150,000 messages.
    (b",", 1 << 21, "values"),  # Twice the token ids of the longest contexts.
)
"""The marks that are counted outside strings, the most of them, and what they stand for."""


def check_json_size(body: bytes | bytearray) -> None:
    """Raise a 413 if a body has too many brackets, keys or values, and a 400 if it is too deep."""
    if len(body) <= _CHUNK_BYTES and body.count(b"[") + body.count(b"{") <= MAX_NESTING:
        return
    counts: Counter[str] = Counter()
    depth = deepest = 0
    for outside in _outside_strings(body):
        for marks, most, name in _LIMITS:
            counts[name] += int(np.count_nonzero(_is_any(outside, marks)))
            if counts[name] > most:
                raise ApiError(413, f"the body has more than {most:,} {name}")
        steps = _is_any(outside, b"[{").astype(np.int8) - _is_any(outside, b"]}")
        deepest = max(deepest, depth + int(steps.cumsum(dtype=np.int32).max(initial=0)))
        depth += int(steps.sum())
        if deepest > MAX_NESTING:
            raise InvalidRequestError("the body", f"is nested deeper than {MAX_NESTING} levels")


def _is_any(codes: NDArray[np.uint8], marks: bytes) -> NDArray[np.bool_]:
    found: NDArray[np.bool_] = np.logical_or.reduce([codes == mark for mark in marks])
    return found


def _outside_strings(body: bytes | bytearray) -> Iterator[NDArray[np.uint8]]:
    """Yield the bytes that are in no string, one chunk of the body at a time."""
    in_string, open_escape = False, b""
    for start in range(0, len(body), _CHUNK_BYTES):
        chunk = open_escape + body[start : start + _CHUNK_BYTES]
        # Once escaped backslashes and quotes are blanked, each quote opens or closes a string.
        chunk = chunk.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
        open_escape = b"\\" if chunk.endswith(b"\\") else b""
        codes = np.frombuffer(chunk, np.uint8)
        inside = np.logical_xor.accumulate(codes == ord('"')) ^ in_string
        in_string = bool(inside[-1])
        yield codes[~inside]
