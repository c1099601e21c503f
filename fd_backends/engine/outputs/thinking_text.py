"""Takes the marks out of a reply's thinking, delta by delta."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Final

from fd_backends.tool_calls import formats

_HEADER_STARTS: Final = ("<|end|>", "<|channel|>")
_HEADER_START: Final = re.compile("|".join(map(re.escape, _HEADER_STARTS)))
_HEADER_END: Final = "<|message|>"


class ThinkingText:
    """Removes the marks that open and end thinking. In harmony, those are whole headers."""

    def __init__(self, marks: Sequence[str]) -> None:
        self._marks = marks
        self._has_headers = tuple(marks) == formats.HARMONY.thinking_marks
        self._is_in_header = False
        self.held = ""
        """The end of the thinking so far, if the next delta may complete it to a mark."""

    def read(self, thinking: str, *, last: bool) -> str | None:
        """Take the next delta, and return the words that it adds.

        None stands for a delta of headers alone, since a harmony reply has one without thinking.
        """
        text, self.held = self.held + thinking, ""
        if self._has_headers:
            return self._without_headers(text, last) or None
        if not any(mark[0] in text for mark in self._marks):
            return text
        *earlier, rest = re.split("|".join(map(re.escape, self._marks)), text)
        self.held = "" if last else _start_of_a_mark(rest, self._marks)
        return "".join(earlier) + rest.removesuffix(self.held)

    def _without_headers(self, text: str, last: bool) -> str:
        words, at = list[str](), 0
        while True:
            if self._is_in_header:
                if (end := text.find(_HEADER_END, at)) < 0:
                    self.held = "" if last else _start_of_a_mark(text, [_HEADER_END])
                    return "".join(words)
                at = end + len(_HEADER_END)
            found = _HEADER_START.search(text, at)
            self._is_in_header = bool(found)
            if not found:
                self.held = "" if last else _start_of_a_mark(text[at:], _HEADER_STARTS)
                return "".join(words) + text[at:].removesuffix(self.held)
            words.append(text[at : found.start()])
            at = found.end()


def _start_of_a_mark(text: str, marks: Sequence[str]) -> str:
    """The longest end of a text with which one of the marks begins."""
    starts = (mark[:size] for mark in marks for size in range(len(mark)))
    return max(filter(text.endswith, starts), key=len)
