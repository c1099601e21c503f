"""Splits a reply's text into content and tool calls, delta by delta."""

from __future__ import annotations

import random
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from fd_backends.tool_calls.answer_tags import AnswerUnwrapper, start_of_held_text
from fd_backends.tool_calls.formats import (
    GAP,
    NAME,
    QUOTED_NAME,
    SLOT_PATTERNS,
    Pieces,
    Slot,
    with_name,
)
from fd_backends.tool_calls.gemma_arguments import read_gemma_arguments
from fd_backends.tool_calls.json_arguments import JsonScanner
from fd_backends.tool_calls.tools import CallRules
from fd_backends.tool_calls.xml_arguments import read_xml_arguments, skip_space


@dataclass(frozen=True, kw_only=True, slots=True)
class CallDelta:
    """A tool call, or the next piece of its arguments. Only its first delta has an id."""

    index: int
    id: str | None
    name: str
    arguments: str
    """JSON text."""


def write_call(call: CallDelta, *, stream: bool) -> dict[str, Any]:
    """Write a call, or the next piece of its arguments, in OpenAI's format."""
    index = {"index": call.index} if stream else {}
    if call.id is None:
        return {**index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {**index, "id": call.id, "type": "function", "function": function}


class CallPatterns:
    """Holds the regular expressions that find the calls of one request. Its samples share them."""

    def __init__(self, rules: CallRules) -> None:
        self.rules = rules
        format_ = rules.format
        self.starts = (format_.opening, *rules.bare_starts())
        """The texts by which a reply begins with a call."""
        slot = QUOTED_NAME if QUOTED_NAME in format_.heads[0] else NAME
        self.names = {str(with_name((slot,), name)[0]): name for name in rules.schemas}
        """The name of each function, by the text that stands for it in a call."""
        self._any_name = "|".join(map(re.escape, sorted(self.names, key=len, reverse=True)))
        tails = "|".join(map(self._pattern, format_.tails))
        self.tail = re.compile(rf"\s*(?:{tails})" if tails else "")
        # A head is whole only once its arguments begin, since one name may be the start of another.
        arguments = f"{re.escape(format_.xml.before_key)}|{tails}" if format_.xml else r"\S"
        arguments = r"\{" if format_.gemma_notation else arguments
        heads = rf"\s*(?:{'|'.join(map(self._pattern, format_.heads))})(?=\s*(?:{arguments}))"
        bracket = r"\s*\[" if format_.bracket else ""
        self.first_head = re.compile(rf"(?:\s*{re.escape(format_.opening)})?{bracket}{heads}")
        self.next_head = re.compile(rf"\s*,{heads}" if format_.in_array else heads)
        self.list_end = re.compile(rf"\s*{re.escape(format_.list_end)}")
        self.text_header = None
        """Matches the header of a message in words. Its group is the end of a message before."""
        if headers := format_.headers:
            either = f"{re.escape(headers.answer)}|{re.escape(headers.preamble)}"
            self.text_header = re.compile(rf"\s*({re.escape(format_.opening)})?(?:{either})")

    def _pattern(self, pieces: Pieces) -> str:
        name = f"({self._any_name})"
        slots = SLOT_PATTERNS | {NAME: name, QUOTED_NAME: name, GAP: r"\s*"}
        return "".join(slots[one] if isinstance(one, Slot) else re.escape(one) for one in pieces)


class _Place(Enum):
    """Where in a reply the parser stands."""

    START = auto()
    TEXT = auto()
    JSON_CONTENT = auto()
    CALL = auto()
    REST_OF_ARRAY = auto()
    AFTER_ARRAY = auto()


class ToolCallParser:
    """Finds the calls in one reply, which was written under the grammar of the same rules.

    The JSON arguments of a named function are returned as they arrive. Any other call is returned
    once it is whole, or as content if the reply ends first. Whitespace beside a call is dropped.
    The calls' ids are random, unless they follow from `id_seed`.
    """

    def __init__(self, patterns: CallPatterns, id_seed: str | None = None) -> None:
        self._ids = random.Random(id_seed)
        self.count = 0
        """How many calls it has returned so far."""
        self.is_unfinished = False
        """Whether the reply has ended inside a call."""
        self._patterns = patterns
        self._rules = rules = patterns.rules
        may_start_with_text = rules.choice == "auto" and not rules.format.headers
        self._place = _Place.START if may_start_with_text else _Place.CALL
        self._text = ""
        """What has been neither returned nor dropped. Within a call, it starts with that call."""
        tags = rules.format.answer_tags
        self._unwrapper = AnswerUnwrapper(*tags) if tags and rules.allows_text else None
        self._streams_arguments = rules.choice == "named" and rules.format.writes_json
        self._scanner: JsonScanner | None = None
        self._sent = 0
        """How many characters of the current call's arguments have been returned."""

    def read(self, text: str, *, last: bool) -> tuple[str, list[CallDelta]]:
        """Take the next delta of the reply, and return the content and the calls that it adds."""
        self._text += text
        content, calls = "", list[CallDelta]()
        if self._place is _Place.START:
            self._read_start(last)
        # Any other call is read from its start each time, so that is tried only when a tag ends.
        may_end_call = self._rules.format.writes_json or ">" in text or last
        while True:
            content += self._take_content(last)
            if not (may_end_call and self._take_call(calls, last)):
                break
        if self._unwrapper:
            content = self._unwrapper.read(content, last=last)
        if last and self._text.strip():
            self.is_unfinished = True
            content += "" if self._sent else self._text
        return content, calls

    def _read_start(self, last: bool) -> None:
        text, starts = self._text.lstrip(" \n"), self._patterns.starts
        if text.startswith(starts):
            self._place = _Place.CALL
        elif last or not any(start.startswith(text) for start in starts):
            self._place = _Place.TEXT if self._rules.allows_text else _Place.JSON_CONTENT

    def _take_content(self, last: bool) -> str:
        text, opening = self._text, self._rules.format.opening
        if self._place is _Place.JSON_CONTENT:
            self._text = ""
            return text
        if self._place is _Place.AFTER_ARRAY:
            rest, closing = text.lstrip(), self._rules.format.closing
            if closing and rest.startswith(closing):
                self._text = text = rest.removeprefix(closing)
            elif closing.startswith(rest) and not last:
                return ""
            self._place = _Place.TEXT
        if self._place is not _Place.TEXT:
            return ""
        if opening and (at := text.find(opening)) >= 0:
            self._place, end = _Place.CALL, len(text[:at].rstrip())
        elif last:
            end = len(text.rstrip() if self.count else text)
        else:
            end = start_of_held_text(text, opening)
        self._text = text[end:]
        return text[:end]

    def _take_call(self, calls: list[CallDelta], last: bool) -> bool:
        """Add what is new of the next call to `calls`, and return whether to read on after it."""
        text, patterns = self._text, self._patterns
        if self._place not in (_Place.CALL, _Place.REST_OF_ARRAY):
            return False
        if self._place is _Place.REST_OF_ARRAY and (bracket := patterns.list_end.match(text)):
            self._place, self._text = _Place.AFTER_ARRAY, text[bracket.end() :]
            return True
        if patterns.text_header and (header := patterns.text_header.match(text)):
            self._place = _Place.TEXT if self._rules.allows_text else _Place.JSON_CONTENT
            self._text = ("\n\n" if header[1] else "") + text[header.end() :]
            return True
        heads = patterns.first_head if self._place is _Place.CALL else patterns.next_head
        if not (head := heads.match(text)):
            return False
        name = (
            patterns.names[head[head.lastindex]]
            if head.lastindex
            else next(iter(self._rules.schemas))
        )
        arguments, end = self._read_arguments(name, skip_space(text, head.end()), last)
        tail = None if end is None else patterns.tail.match(text, end)
        if (tail or self._streams_arguments) and len(arguments) > self._sent:
            id_ = None if self._sent else self._new_id()
            self.count += not self._sent
            more = arguments[self._sent :]
            calls.append(CallDelta(index=self.count - 1, id=id_, name=name, arguments=more))
            self._sent = len(arguments)
        if not tail:
            return False
        self._text, self._scanner, self._sent = text[tail.end() :], None, 0
        self._place = _Place.REST_OF_ARRAY if self._rules.format.list_end else _Place.TEXT
        return True

    def _read_arguments(self, name: str, start: int, last: bool) -> tuple[str, int | None]:
        """Return the arguments so far as JSON text, and their end if they are whole."""
        if style := self._rules.format.xml:
            found = read_xml_arguments(self._text, start, style, self._rules.schemas[name])
            return found or ("", None)
        if self._rules.format.gemma_notation:
            return read_gemma_arguments(self._text, start) or ("", None)
        self._scanner = self._scanner or JsonScanner(start)
        end = self._scanner.find_end(self._text, last=last)
        return self._text[start:end], end

    def _new_id(self) -> str:
        digits = self._ids.randbytes(12).hex()
        return digits[:9] if self._rules.format.short_ids else f"call_{digits}"
