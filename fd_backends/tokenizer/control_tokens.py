"""Keeps untrusted text from spelling the tokens that open and close a turn."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Final, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.tokenizer.codec import Guard, any_of
from fd_backends.tokenizer.markers import Markers
from fd_backends.tokenizer.messages import SYSTEM_ROLES
from fd_backends.tool_calls import formats

_MAX_SPELLED_TOKENS: Final = 1 << 17
_THINKING_MARK: Final = re.compile(r"\W+\w*:?(think|thought)\w*\W+", re.IGNORECASE)
_ROLE_MARK: Final = re.compile(
    r"[<\[]\W*(system|developer|user|assistant|tool(_response|_results)?|observation|ipython)\W+",
    re.IGNORECASE,
)
"""A template may build such a token from a turn's role, and so never spell it in its source."""
_TURN_MARKS: Final = {formats.GLM_4.opening, *(formats.HARMONY.thinking_marks or ())}
"""GLM-4 starts a call by opening a turn, and harmony's thinking is a turn of its own."""
_REPLY_KEYS: Final = ("content", "reasoning_content", "reasoning")


class ControlTokenEscaper:
    """Carries one conversation's untrusted text through its template, so that it stays text.

    `escape` puts a marker in place of one character of each control token that a value spells.
    `restore` undoes that in the rendered prompt, and says which of its tokens were such text.
    """

    def __init__(self, loaded: Any, template: str, thinking_marks: Collection[str]) -> None:
        self._tokens = frozenset(
            text
            for token in loaded.backend_tokenizer.get_added_tokens_decoder().values()
            if (text := token.content).strip()
            and (
                token.special
                or (text.strip()[0] in "<[" and text in template)
                or _ROLE_MARK.fullmatch(text)
            )
        )
        """The special tokens, and added ones like `<tool_response>` that the template writes."""
        self._reply_marks = (
            frozenset(
                {"<think>", "</think>", *thinking_marks, *formats.MARKERS}
                | {token for token in self._tokens if _THINKING_MARK.fullmatch(token)}
            )
            - _TURN_MARKS
        )
        """What a model writes inside its own turn, and what templates look for there."""
        self._fragments = _fragments_of(self._tokens, template)
        self._markers = Markers()
        self._numbers: dict[str, int] = {}
        self._count = 0

    def escape_turn(self, turn: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of a message, in which only a system turn's content is still trusted."""
        role, escaped = turn["role"], {}
        for key, value in turn.items():
            is_plain_role = key == "role" and role.isidentifier()  # A token may be made of it.
            if is_plain_role or (key == "content" and role in SYSTEM_ROLES):
                escaped[key] = value
            else:
                is_reply = role == "assistant" and key in _REPLY_KEYS
                escaped[self.escape(key)] = self.escape(value, is_reply=is_reply)
        return escaped

    def escape(self, value: Any, *, is_reply: bool = False) -> Any:
        """Return a copy of a value with all its text escaped. A reply keeps its own marks."""
        try:
            return self._escape(value, is_reply)
        except RecursionError:
            raise InvalidRequestError(
                "messages", "hold a value that is nested too deeply"
            ) from None

    def restore(self, rendered: str) -> tuple[str, Guard]:
        """Return a prompt's real text, and the guard under which to encode it."""
        characters = [*self._numbers]
        parts = self._markers.pattern.split(rendered) if characters else [rendered]
        places, length = [], 0
        for at in range(1, len(parts), 2):
            parts[at] = characters[int(parts[at])]
            places.append(length + len(parts[at - 1]))
            length = places[-1] + 1
        text = "".join(parts)
        literals = {
            found.start()
            for found in (any_of(self._tokens).finditer(text, overlapped=True) if places else ())
            if bisect.bisect_left(places, found.start()) < bisect.bisect_left(places, found.end())
        }
        return text, Guard(self._tokens, literals)

    def _escape(self, value: Any, is_reply: bool) -> Any:
        if isinstance(value, str):
            return self._escape_text(value, self._reply_marks if is_reply else frozenset())
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif callable(getattr(value, "model_dump", None)):
            value = value.model_dump()
        if isinstance(value, Mapping):
            return {
                self._escape(key, False): self._escape(item, is_reply)
                for key, item in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._escape(item, is_reply) for item in value]
        return value

    def _escape_text(self, text: str, allowed: frozenset[str]) -> str:
        parts: list[str] = []
        done = 0
        for at in self._places_to_escape(text, allowed):
            if at < done:
                continue
            self._count += 1
            if self._count > _MAX_SPELLED_TOKENS:
                problem = f"spell out more than {_MAX_SPELLED_TOKENS:,} control tokens"
                raise InvalidRequestError("messages", problem)
            number = self._numbers.setdefault(text[at], len(self._numbers))
            parts += text[done:at], self._markers[number]
            done = at + 1
        return "".join([*parts, text[done:]])

    def _places_to_escape(self, text: str, allowed: frozenset[str]) -> Iterator[int]:
        """Where a control token starts in a text, or where a part of one stands at its edge.

        The next content part may complete such a part, and so may the template's own brackets. A
        template may also cut out an allowed mark, so the text before one has an edge too.
        """
        fragments, stripped = self._fragments, text.strip()
        if stripped in fragments.middles or any_of(fragments.endings).match(stripped):
            yield len(text) - len(text.lstrip())
        end = 0
        for found in any_of(self._tokens | allowed if allowed else self._tokens).finditer(text):
            if found[0] in allowed:
                yield from self._unfinished_tokens(text, end, found.start())
            else:
                yield found.start()
            end = found.end()
        yield from self._unfinished_tokens(text, end, len(text))

    def _unfinished_tokens(self, text: str, start: int, end: int) -> Iterator[int]:
        """Where a control token starts that the end of `text[start:end]` cuts off."""
        part, fragments = text[start:end].rstrip(), self._fragments
        for at in range(max(0, len(part) - fragments.max_length), len(part)):
            if part[at:] in fragments.beginnings:
                yield start + at


class _Fragments(NamedTuple):
    """The parts of control tokens that something beside a text could complete."""

    beginnings: frozenset[str]
    middles: frozenset[str]
    """Tokens without some of the brackets on both sides, such as `|im_end|`."""
    endings: frozenset[str]
    """Tokens without some of their opening brackets."""
    max_length: int


@functools.lru_cache(maxsize=8)
def _fragments_of(tokens: frozenset[str], template: str) -> _Fragments:
    middles: set[str] = set()
    endings: set[str] = set()
    for token in tokens:
        if found := re.fullmatch(r"(\W+)\w(?:.*\w)?(\W+)", token):
            for start in range(1, found.end(1) + 1):
                endings.add(token[start:])
                middles.update(token[start:end] for end in range(found.start(2), len(token)))
    # A word that the template or transformers looks up, or compares with, must reach it as it is.
    words = {"content", "text", *re.findall(r"\w+", any_of(tokens).sub(" ", template))}
    return _Fragments(
        frozenset(token[:end].rstrip() for token in tokens for end in range(1, len(token))),
        frozenset(middles - words),
        frozenset(endings),
        max(map(len, tokens), default=0),
    )
