"""A reply's text, made token by token, and its stop strings."""

from __future__ import annotations

import bisect
import codecs
from collections.abc import Sequence


class Detokenizer:
    """Turns a sample's bytes into text, and finds its stop strings.

    Text is released only once it is final: never half a character, or the start of a stop string.
    No Python statement runs for each stop string, so many of them cost a step little more than one.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool, errors: str = "replace") -> None:
        self._errors = errors
        self._undecoded = b""
        self._stops = tuple(sorted(stops))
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
        for end in range(seen + 1, len(text) + 1) if may_stop else ():
            if text.endswith(self._stops, 0, end):
                stop = max(filter(text[:end].endswith, self._stops), key=len)
                self._held, self._undecoded = "", b""
                return text[: end if self._include_stop else end - len(stop)], stop
        final = _start_of_prefix(text, self._stops)
        self._held = text[final:]
        return text[:final], None

    def flush(self) -> str:
        """Return the text that is being held back."""
        text = self._held + self._undecoded.decode(errors=self._errors)
        self._held, self._undecoded = "", b""
        return text


def _start_of_prefix(text: str, stops: tuple[str, ...]) -> int:
    """Where the longest unfinished one of the sorted `stops` begins, at the end of `text`."""
    for at in range(len(text)):
        following = bisect.bisect_right(stops, tail := text[at:])
        if following < len(stops) and stops[following].startswith(tail):
            return at
    return len(text)
