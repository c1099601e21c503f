"""Renders a conversation with a chat template, so that users' text stays text and none is lost."""

from __future__ import annotations

import functools
import itertools
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, SupportsIndex

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.tokenizer.codec import Guard, any_of
from fd_backends.tokenizer.messages import MOST_MESSAGES, checked_message, is_text_parts

Turn = dict[str, Any]

_MOST_SPELLED_TOKENS: Final = 1 << 17
_TRUSTED_ROLES: Final = ("system", "developer", "assistant")
_TEMPLATE_ARGUMENTS: Final = (
    "tokenize", "conversation", "return_tensors", "return_dict", "add_generation_prompt",
    "continue_final_message",
)  # fmt: skip


class ChatPrompt(str):
    """A rendered conversation. It is the prompt's text, with what encoding and replying need."""

    guard: Guard | None = None
    """Which of the control tokens in it are only a user's text."""
    opens_reply: bool = True
    """Whether the reply starts a new text. Otherwise it continues the last message."""
    warnings: tuple[str, ...] = ()

    def __getitem__(self, key: SupportsIndex | slice) -> str:
        """Return a part of the text. In a slice, a user's control tokens are still only text."""
        text = super().__getitem__(key)
        if not (self.guard and isinstance(key, slice) and key.step is None):
            return text
        part, start = ChatPrompt(text), key.indices(len(self))[0]
        literals = {at for at in range(len(text)) if start + at in self.guard.literals}
        part.guard = self.guard._replace(literals=literals)
        return part


class _Markers:
    """Makes numbered markers that pass through a template unchanged, and finds them again.

    They are all digits, so no filter such as `trim`, `upper` or `tojson` alters them. They are
    random, so no user can write one.
    """

    def __init__(self) -> None:
        self._prefix = f"{secrets.randbits(80):025}"
        self.pattern = re.compile(rf"{self._prefix}(\d{{7}})")

    def __getitem__(self, number: int) -> str:
        return f"{self._prefix}{number:07}"

    def found_in(self, text: str) -> Counter[int]:
        """How often each number's marker stands in a text."""
        return Counter(map(int, self.pattern.findall(text)))


def render_chat(
    loaded: Any,
    messages: Sequence[Mapping[str, Any]],
    *,
    add_generation_prompt: bool,
    continue_final_message: bool,
    options: Mapping[str, Any],
    guards_control_tokens: bool,
) -> ChatPrompt:
    """Do the work of `Tokenizer.render_chat` with the transformers tokenizer `loaded`."""
    if not (template := options.get("chat_template") or loaded.chat_template):
        raise InvalidRequestError(
            "messages",
            "this model has no chat template; give it a plain prompt (--raw, or `generate`)",
        )
    if taken := options.keys() & _TEMPLATE_ARGUMENTS:
        names = ", ".join(sorted(taken))
        raise InvalidRequestError("chat_template_kwargs", f"may not hold {names}")
    if not (given := checks.items("messages", messages, MOST_MESSAGES)):
        raise InvalidRequestError("messages", "is empty")

    def render(turns: list[Turn], continues: bool = False) -> str:
        try:
            text = loaded.apply_chat_template(
                turns,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continues,
                **options,
            )
        except Exception as error:  # A template may raise anything.
            problem = f"the chat template refused them: {error}"
            raise InvalidRequestError("messages", problem) from error
        return str(text)

    turns, dropped = _choose_turns(given, render)
    if guards_control_tokens:
        tokens = _control_tokens(loaded, str(template))
        prompt = _render_guarded(turns, tokens, lambda own: render(own, continue_final_message))
    else:
        prompt = ChatPrompt(render(turns, continue_final_message))
    prompt.opens_reply = not continue_final_message
    if dropped:
        names = ", ".join(f"messages[{at}] ({turns[at]['role']!r:.40})" for at in dropped[:5])
        more = f" and {len(dropped) - 5:,} more" if len(dropped) > 5 else ""
        prompt.warnings = (f"the model's chat template leaves out all or part of {names}{more}",)
    return prompt


# Whether the template shows every turn


def _choose_turns(
    given: Sequence[Any], render: Callable[[list[Turn]], str]
) -> tuple[list[Turn], list[int]]:
    """Return the turns to render, and the numbers of those that the template leaves out.

    Content may be a list of text parts, or None. A template that understands those forms gets them
    as they are. One that would fail, or print them as Python values, gets plain strings.
    """
    plain, markers = [checked_message(message) for message in given], _Markers()
    extra_key = len(plain)  # The number of a marker that shows only if a whole part is printed.

    def trial(turns: list[Turn]) -> tuple[str, list[int]] | None:
        marked = [_marked(turn, markers[at], markers[extra_key]) for at, turn in enumerate(turns)]
        try:
            text = render([turn for turn, _ in marked])
        except InvalidRequestError:
            return None
        shown = markers.found_in(text)
        missing = [at for at, (_, count) in enumerate(marked) if shown[at] < count]
        return None if extra_key in shown else (text, missing)

    as_strings = trial(plain)
    turns = [dict(message) for message in given]
    if any(not isinstance(turn.get("content"), str) for turn in turns):
        unchanged = trial(turns)
        if unchanged and not (
            as_strings
            and (
                len(unchanged[1]) > len(as_strings[1])
                or unchanged[0].count("None") > as_strings[0].count("None")
            )
        ):
            return turns, unchanged[1]
    return plain, as_strings[1] if as_strings else []


def _marked(turn: Turn, marker: str, extra_key: str) -> tuple[Turn, int]:
    """A copy of a turn with a marker in its content and in each call, and how many that makes."""
    calls, content, turn = turn.get("tool_calls"), turn.get("content"), dict(turn)
    if is_text_parts(content) and content:
        last = {**content[-1], "text": content[-1]["text"] + marker, extra_key: ""}
        turn["content"] = [*content[:-1], last]
    elif isinstance(content, Mapping) and content:
        turn["content"] = {**content, marker: ""}
    elif content:
        turn["content"] = [*content, marker] if isinstance(content, list) else f"{content}{marker}"
    if not (isinstance(calls, list) and all(isinstance(call, Mapping) for call in calls)):
        return turn, int(bool(content))

    def named(call: Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(function := call.get("function"), Mapping):
            return {**call, "function": named(function)}
        return {**call, "name": f"{call.get('name')}{marker}"}

    return turn | {"tool_calls": [*map(named, calls)]}, bool(content) + len(calls)


# Keeping users' text as text


def _control_tokens(loaded: Any, template: str) -> frozenset[str]:
    """The special tokens, and added ones like `<tool_response>` that the template writes."""
    return frozenset(
        text
        for token in loaded.backend_tokenizer.get_added_tokens_decoder().values()
        if (text := token.content).strip()
        and (token.special or (text.strip()[0] in "<[" and text in template))
    )


def _render_guarded(
    turns: list[Turn], tokens: frozenset[str], render: Callable[[list[Turn]], str]
) -> ChatPrompt:
    """Render with a marker for the first character of each control token in untrusted text."""
    markers, pattern = _Markers(), any_of(tokens)
    numbers: dict[str, int] = {}
    count = itertools.count(1)

    def hide(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {hide(key): hide(item) for key, item in value.items()}
        if not isinstance(value, str):
            return [*map(hide, value)] if isinstance(value, list | tuple) else value
        parts: list[str] = []
        done = 0
        for at in _control_token_starts(value, tokens):
            if next(count) > _MOST_SPELLED_TOKENS:
                problem = f"spell out more than {_MOST_SPELLED_TOKENS:,} control tokens"
                raise InvalidRequestError("messages", problem)
            parts += value[done:at], markers[numbers.setdefault(value[at], len(numbers))]
            done = at + 1
        return "".join([*parts, value[done:]])

    text = render([turn if turn["role"] in _TRUSTED_ROLES else hide(turn) for turn in turns])
    characters, parts = [*numbers], markers.pattern.split(text) if numbers else [text]
    places, length = [], 0
    for at in range(1, len(parts), 2):
        parts[at] = characters[int(parts[at])]
        places.append(length + len(parts[at - 1]))
        length = places[-1] + 1
    prompt = ChatPrompt("".join(parts))
    prompt.guard = Guard(tokens, {at for at in places if pattern.match(prompt, at)})
    return prompt


def _control_token_starts(text: str, tokens: frozenset[str]) -> Iterator[int]:
    """Where a control token starts in a text, in order.

    One that is cut off by the text's end counts too, since the next content part may complete it.
    """
    end = 0
    for found in any_of(tokens).finditer(text):
        yield found.start()
        end = found.end()
    (beginnings, longest), text = _beginnings(tokens), text.rstrip()
    yield from (
        at for at in range(max(end, len(text) - longest), len(text)) if text[at:] in beginnings
    )


@functools.lru_cache(maxsize=8)
def _beginnings(tokens: frozenset[str]) -> tuple[frozenset[str], int]:
    """Every unfinished control token, and the length of the longest whole one."""
    beginnings = {token[:end].rstrip() for token in tokens for end in range(1, len(token))}
    return frozenset(beginnings), max(map(len, tokens), default=0)
