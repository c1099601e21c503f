"""The one parser of a chat's reply, which splits it into reasoning, text and tool calls.

The translation of a chat says how its reply is marked up, in a `ReplyFormat`. Python's results and
every route read the `ReplyParts` of that format's parser, and know no family's marks.

To add a family, describe its calls and its thinking with a `CallFormat` in `tool_calls/formats.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from fd_backends.engine.outputs.results import CompletionOutput, FinishReason
from fd_backends.engine.outputs.thinking_text import ThinkingText
from fd_backends.tool_calls.answer_tags import AnswerUnwrapper
from fd_backends.tool_calls.parser import CallDelta, CallPatterns, ToolCallParser


class ReplyParts(Struct, gc=False):
    """What a delta adds to each part of a reply. Joined, they do not depend on how it was cut."""

    reasoning: str | None
    """The thinking, without its marks. None if the delta holds neither."""
    answer: str
    """All that follows the thinking, calls included, without the tags around it."""
    content: str
    """The answer without its calls."""
    calls: Sequence[CallDelta]
    finish_reason: FinishReason | Literal["tool_calls"] | None
    """As OpenAI reports it: "tool_calls" for a reply that has made some and stopped."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ReplyFormat:
    """Says how the replies to one request are marked up. The default is plain text."""

    thinking_marks: tuple[str, ...] = ()
    """The texts that open and end the thinking. The last one ends it."""
    answer_tags: tuple[str, str] | None = None
    """The tags around an answer that is free text."""
    call_patterns: CallPatterns | None = None
    """Finds the tool calls, if the reply may make some."""

    @property
    def answer_is_plain(self) -> bool:
        """Whether all that follows the thinking is content, just as it was written."""
        return not (self.answer_tags or self.call_patterns)

    def new_parser(self, id_seed: str | None, *, streams_content: bool = True) -> ReplyParser:
        """Make the parser for one sample. Its calls' ids are random, or follow from `id_seed`.

        Without `streams_content`, the content and the calls come whole with the last delta, which
        is less work.
        """
        return ReplyParser(self, id_seed, streams_content)

    def count_reasoning_tokens(self, ids: Sequence[int], piece: Callable[[int], bytes]) -> int:
        """How many tokens a reply that starts by thinking has, up to the end of its last mark."""
        mark, recent = self.thinking_marks[-1].encode(), b""
        for count, id_ in enumerate(ids, start=1):
            if mark in (recent := recent[-len(mark) :] + piece(id_)):
                return count
        return len(ids)


class ReplyParser:
    """Parses one sample's reply, given whole or delta by delta.

    Where the thinking ends is decided as the tokens are drawn, because a grammar starts there. So
    each delta comes with its `answer` already told from the rest of its `text`.
    """

    def __init__(self, format_: ReplyFormat, id_seed: str | None, streams_content: bool) -> None:
        tags, patterns = format_.answer_tags, format_.call_patterns
        self._thinking = ThinkingText(format_.thinking_marks)
        self._unwrapper = AnswerUnwrapper(*tags) if tags else None
        self._calls = ToolCallParser(patterns, id_seed) if patterns else None
        self._held_answer: list[str] | None = None if streams_content else []

    def read(self, delta: CompletionOutput) -> ReplyParts:
        """Take the sample's next delta, and return what is now certain of each part."""
        written, reason = delta.answer, delta.finish_reason
        last, reasoning = reason is not None, None
        if len(delta.text) > len(written) or self._thinking.held:
            thinking = delta.text[: len(delta.text) - len(written)]
            reasoning = self._thinking.read(thinking, last=last or bool(written))
        answer = self._unwrapper.read(written, last=last) if self._unwrapper else written
        content = written if self._calls else answer
        if self._held_answer is not None:
            self._held_answer.append(content)
            if not last:
                return ReplyParts(reasoning, answer, "", (), None)
            content = "".join(self._held_answer)
        if not self._calls:
            return ReplyParts(reasoning, answer, content, (), reason)
        content, calls = self._calls.read(content, last=last)
        has_called = reason == "stop" and self._calls.count > 0
        return ReplyParts(reasoning, answer, content, calls, "tool_calls" if has_called else reason)
