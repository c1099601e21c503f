"""Encodes a reply with millions of logprobs piece by piece, so that it is never held whole."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

import msgspec

_PIECE_BYTES: Final = 1 << 20


def list_of(items: Callable[[], Iterable[Any]], lazy: bool) -> Any:
    """Return a list of the items, or with `lazy`, a stand-in that only `json_pieces` can encode."""
    return _Lazy(items) if lazy else [*items()]


class _Lazy:
    """A JSON array whose items are built one at a time while it is encoded."""

    def __init__(self, items: Callable[[], Iterable[Any]]) -> None:
        self.items = items


def json_pieces(value: Any, before: bytes = b"", after: bytes = b"") -> Iterator[bytes]:
    """Yield a value's JSON in pieces of about a mebibyte. It may hold results of `list_of`."""
    piece = bytearray(before)
    for part in _parts(value):
        piece += part
        if len(piece) >= _PIECE_BYTES:
            yield bytes(piece)
            piece.clear()
    yield bytes(piece + after)


def _parts(value: Any) -> Iterator[bytes]:
    lists: list[_Lazy] = []
    placeholder = secrets.token_hex(16)

    def set_aside(lazy: _Lazy) -> str:
        lists.append(lazy)
        return placeholder

    first, *rest = msgspec.json.encode(value, enc_hook=set_aside).split(
        b'"%b"' % placeholder.encode()
    )
    yield first
    for lazy, following in zip(lists, rest, strict=True):
        yield b"["
        for number, item in enumerate(lazy.items()):
            yield b"," * (number > 0) + msgspec.json.encode(item)
        yield b"]" + following
