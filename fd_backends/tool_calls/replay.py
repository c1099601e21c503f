"""Rearranges earlier replies for the templates that cannot take them as OpenAI's clients send them.

Each step is switched on by a field of `formats.Replay`. No message is changed in place.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from fd_backends.tool_calls.formats import THINK_TAGS, CallFormat

Message = dict[str, Any]


def text_of(turn: Message) -> str:
    """Return a turn's content as one string. It may be text, None or a list of text parts."""
    content = turn.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)


def rearranged(messages: Sequence[Message], format_: CallFormat) -> list[Message]:
    """Return the messages in the order and with the keys that this format's templates read."""
    if not (replay := format_.replay):
        return [*messages]
    turns: list[Message] = []
    numbers = itertools.count()
    for message, results in _with_results(messages):
        turn = _with_thinking_apart(message, format_) if message["role"] == "assistant" else message
        if not (calls := turn.get("tool_calls")):
            turns += [turn, *results]
            continue
        results = _in_order_of(calls, results)
        if replay.numbered_id:
            calls = [
                call | {"id": replay.numbered_id.format(call["function"]["name"], next(numbers))}
                for call in calls
            ]
            results[: len(calls)] = [
                result | {"tool_call_id": call["id"]}
                for call, result in zip(calls, results, strict=False)
            ]
        if format_.allows_parallel:
            turns += [turn | {"tool_calls": calls}, *results]
            continue
        for at, call in enumerate(calls):
            start = {"role": "assistant", "content": ""} if at else turn
            turns += [start | {"tool_calls": [call]}, *results[at : at + 1]]
        turns += results[len(calls) :]
    return turns


def _with_results(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Yield each message with the tools' results that follow it."""
    starts = [at for at, message in enumerate(messages) if not at or message["role"] != "tool"]
    for start, end in itertools.pairwise([*starts, len(messages)]):
        yield messages[start], [*messages[start + 1 : end]]


def _in_order_of(calls: list[Message], results: list[Message]) -> list[Message]:
    """These templates show no ids, so only its place says which call a result answers."""
    places = {repr(call.get("id")): at for at, call in enumerate(calls)}
    return sorted(results, key=lambda one: places.get(repr(one.get("tool_call_id")), len(calls)))


def _with_thinking_apart(turn: Message, format_: CallFormat) -> Message:
    """Move a reply's thinking to the key that the template reads, from wherever the caller has it.

    An output's `text` holds the thinking with its marks, and callers replay that as the content.
    """
    assert format_.replay
    if not (format_.thinking_marks and (key := format_.replay.thinking_key)):
        return turn
    (start, end), content = format_.thinking_marks, text_of(turn)
    thoughts = [turn.get(key) or turn.get("reasoning_content")]
    is_opened = content.lstrip().startswith(start) or (start, end) == THINK_TAGS  # By the prompt.
    if is_opened and end in content:
        thought, _, content = content.lstrip().removeprefix(start).partition(end)
        thoughts.append(thought)
    if format_.headers:
        content = content.removeprefix(format_.headers.answer)
    if turn.get("tool_calls") and format_.replay.has_no_text_before_calls:
        thoughts, content = [*thoughts, content], ""
    thinking = "\n\n".join(str(thought) for thought in thoughts if thought)
    own = {name: value for name, value in turn.items() if name not in (key, "reasoning")}
    return own | {"content": content} | ({key: thinking} if thinking else {})
