"""Brings a conversation's messages into one form, whichever front end they came through."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.tokenizer.messages import (
    MAX_MESSAGES,
    SYSTEM_ROLES,
    checked_message,
    content_text,
)

Turn = dict[str, Any]

_KEY_ORDER: Final = (
    "role", "content", "name", "tool_call_id", "reasoning_content", "reasoning", "tool_calls",
)  # fmt: skip
"""Some templates print a whole message, so the order of its keys must not depend on the caller."""


def read_turns(messages: Any, template: str) -> list[Turn]:
    """Check messages in OpenAI's format, and return copies that this template can take.

    `developer` becomes `system`, unless the template names that role.
    """
    if not (given := checks.items("messages", messages, MAX_MESSAGES)):
        raise InvalidRequestError("messages", "is empty")
    knows_developer = re.search(r"""['"]developer['"]|<\|developer\|>""", template) is not None
    return [_turn(message, knows_developer) for message in given]


def _turn(message: Any, knows_developer: bool) -> Turn:
    if not isinstance(message, Mapping):
        raise checks.refuse("messages", "a list of dicts with `role` and `content`", message)
    turn = dict(message)
    if isinstance(content := turn.get("content"), list):
        turn["content"] = [*map(_part, content)] or None
    checked_message(turn)
    turn = {key: value for key, value in turn.items() if value is not None}
    if turn["role"] == "developer" and not knows_developer:
        turn["role"] = "system"
    if turn.get("reasoning"):
        turn.setdefault("reasoning_content", turn["reasoning"])
    if calls := checks.items("messages", turn.pop("tool_calls", None), MAX_MESSAGES):
        turn["tool_calls"] = [*map(_call, calls)]
    turn.setdefault("content", None if calls else "")
    return {key: turn[key] for key in _KEY_ORDER if key in turn} | turn


def _part(part: Any) -> Any:
    match part:
        case {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"text": str(text)} if part.get("type", "text") == "text":
            return {"type": "text", "text": text, **part}
    return part


def _call(call: Any) -> dict[str, Any]:
    """A call in OpenAI's format. transformers also takes the function without its wrapper."""
    match call:
        case {"function": {"name": str()} as function} | ({"name": str()} as function):
            id_ = {} if call.get("id") is None else {"id": call["id"]}
            called = {"name": function["name"], "arguments": function.get("arguments")}
            return id_ | {"type": "function", "function": called}
    raise checks.refuse("messages", "a list whose `tool_calls` each name a function", call)


def stricter_forms(turns: list[Turn]) -> Iterator[list[Turn]]:
    """Yield the forms to try on a template that refuses these turns, or drops a system turn.

    The first has one system turn, at its start. In the second, no user's turn follows another.
    """
    if system := [turn for turn in turns if turn["role"] in SYSTEM_ROLES]:
        others = [turn for turn in turns if turn["role"] not in SYSTEM_ROLES]
        if len(system) > 1 or turns[0]["role"] != "system":
            turns = [_joined(system) | {"role": "system"}, *others]
            yield turns
    alternating: list[Turn] = []
    for role, group in itertools.groupby(turns, lambda turn: turn["role"]):
        run = [*group]
        alternating += [_joined(run)] if role == "user" and len(run) > 1 else run
    if len(alternating) < len(turns):
        yield alternating


def with_system_in_last_user_turn(turns: list[Turn]) -> list[Turn] | None:
    """Return the form for a template that drops even a lone system turn, if a user has spoken.

    Mistral's templates put the system's text there themselves, but only if no turn follows it.
    """
    others = [turn for turn in turns if turn["role"] not in SYSTEM_ROLES]
    if not (places := [at for at, turn in enumerate(others) if turn["role"] == "user"]):
        return None
    system = [turn for turn in turns if turn["role"] in SYSTEM_ROLES]
    user = others[places[-1]]
    others[places[-1]] = user | {"content": _joined([*system, user])["content"]}
    return others


def _joined(turns: list[Turn]) -> Turn:
    text = "\n\n".join(filter(None, (content_text(turn["content"]) for turn in turns)))
    return {key: value for turn in turns for key, value in turn.items()} | {"content": text}
