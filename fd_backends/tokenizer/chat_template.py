"""Renders a conversation with a chat template, so that users' text stays text and none is lost."""

from __future__ import annotations

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, SupportsIndex

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.tokenizer.codec import Guard, any_of
from fd_backends.tokenizer.messages import checked_message

Turn = dict[str, Any]

_MOST_MESSAGES: Final = 100_000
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

    def found_in(self, text: str) -> set[int]:
        """The numbers of the markers in a text."""
        return {*map(int, self.pattern.findall(text))}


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
    if not (given := checks.items("messages", messages, _MOST_MESSAGES)):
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
        prompt.warnings = (f"the model's chat template leaves out {names}{more}",)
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
            text = render([new or turn for new, turn in zip(marked, turns, strict=True)])
        except InvalidRequestError:
            return None
        shown = markers.found_in(text)
        missing = [at for at, new in enumerate(marked) if new and at not in shown]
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


def _marked(turn: Turn, marker: str, extra_key: str) -> Turn | None:
    """A copy of a turn with a marker in what the prompt must show of it. None if it is empty."""
    calls, content = turn.get("tool_calls"), turn.get("content")
    if isinstance(content, list) and content:
        content = [*content[:-1], {**content[-1], extra_key: ""}]
    if isinstance(calls, list) and calls and isinstance(call := calls[0], Mapping):
        function = call.get("function")
        if isinstance(function, Mapping):
            call = {**call, "function": {**function, "name": f"{function.get('name')}{marker}"}}
        else:
            call = {**call, "name": f"{call.get('name')}{marker}"}
        return turn | {"tool_calls": [call, *calls[1:]]} | ({"content": content} if content else {})
    if isinstance(content, list) and content:
        content[-1]["text"] += marker
        return turn | {"content": content}
    return turn | {"content": f"{content}{marker}"} if content else None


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
    """Render with a marker in place of each control token that a user or a tool spelled out."""
    markers, pattern = _Markers(), any_of(tokens)
    numbers: dict[str, int] = {}

    def hide(value: Any) -> Any:
        if isinstance(value, str):
            return pattern.sub(lambda one: markers[numbers.setdefault(one[0], len(numbers))], value)
        if isinstance(value, Mapping):
            return {hide(key): hide(item) for key, item in value.items()}
        return [*map(hide, value)] if isinstance(value, list | tuple) else value

    text = render([turn if turn["role"] in _TRUSTED_ROLES else hide(turn) for turn in turns])
    spellings, parts = [*numbers], markers.pattern.split(text)
    literals, length = set(), 0
    for at in range(1, len(parts), 2):
        parts[at] = spellings[int(parts[at])]
        literals.add(length := length + len(parts[at - 1]))
        length += len(parts[at])
    prompt = ChatPrompt("".join(parts))
    prompt.guard = Guard(tokens, literals)
    return prompt
