"""A reply's text, made token by token, and its stop strings."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


class Detokenizer:
    """Turns a sample's bytes into text, and finds its stop strings.

    Text is released only once it is final: never half a character, or the start of a stop string.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool, errors: str = "replace") -> None:
        self._errors = errors
        self._undecoded = b""
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, piece: bytes, may_stop: bool) -> tuple[str, str | None]:
        """Return the text that is now final, and the stop string that has ended it, if any."""
        data = self._undecoded + piece
        text, used = codecs.utf_8_decode(data, self._errors)
        self._undecoded = data[used:]
        if not self._stops:
            return text, None
        text, seen = self._held + text, len(self._held)
        places = [
            (text.find(stop, max(0, seen - len(stop) + 1)), stop)
            for stop in self._stops
            if may_stop
        ]
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            end, start, stop = min(found)
            self._held, self._undecoded = "", b""
            return text[: end if self._include_stop else start], stop
        final = min(_start_of_prefix(text, stop) for stop in self._stops)
        self._held = text[final:]
        return text[:final], None

    def flush(self) -> str:
        """Return the text that is being held back."""
        text = self._held + self._undecoded.decode(errors=self._errors)
        self._held, self._undecoded = "", b""
        return text


def _start_of_prefix(text: str, stop: str) -> int:
    """Where the longest unfinished `stop` at the end of `text` begins."""
    at = max(0, len(text) - len(stop) + 1)
    while (at := text.find(stop[0], at)) >= 0:
        if stop.startswith(text[at:]):
            return at
        at += 1
    return len(text)
