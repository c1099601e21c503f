"""Finds where the JSON arguments of a call end, while they are still arriving."""

from __future__ import annotations

import re
from typing import Final

_STRUCTURE: Final = re.compile(r'["{}\[\]]')
_IN_STRING: Final = re.compile(r'"|\\.?', re.DOTALL)
_SCALAR: Final = re.compile(r"[\w.+-]+")


class JsonScanner:
    """Follows one JSON value through a growing text, and reads each character once.

    It only counts brackets and quotes, since a grammar has made sure that the value is well formed.
    """

    def __init__(self, start: int) -> None:
        self.start = start
        self._at = start
        self._depth = 0
        self._in_string = False
        self._end: int | None = None

    def find_end(self, text: str, *, last: bool) -> int | None:
        """Return the position after the value, or None if `text` does not hold all of it yet."""
        if scalar := _SCALAR.match(text, self.start):
            return scalar.end() if last or scalar.end() < len(text) else None
        while self._end is None:
            found = (_IN_STRING if self._in_string else _STRUCTURE).search(text, self._at)
            if not found or found[0] == "\\":  # A last backslash waits for what it escapes.
                self._at = found.start() if found else len(text)
                break
            self._at = found.end()
            self._in_string ^= found[0] == '"'
            self._depth += (found[0] in "{[") - (found[0] in "}]")
            if not (self._depth or self._in_string):
                self._end = self._at
        return self._end
