"""Brings tools, earlier calls and their results into the shape that a chat template wants."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.tool_calls import formats
from fd_backends.tool_calls.detection import choose_format
from fd_backends.tool_calls.formats import CALL_NUMBER, GAP, CallFormat, Pieces, Slot, with_name
from fd_backends.tool_calls.gemma_arguments import write_gemma_value
from fd_backends.tool_calls.replay import Message, rearranged, text_of
from fd_backends.tool_calls.template import TemplateTraits
from fd_backends.tool_calls.tools import Tools

_BROKEN_KEY: Final = "invalid_arguments"


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolConversation:
    """A conversation that is ready for its chat template, and the format of the reply's calls."""

    messages: list[Message]
    template_variables: dict[str, Any]
    format: CallFormat


def prepare_conversation(
    messages: Sequence[Message],
    tools: Tools | None,
    template: str,
    parser: str,
    render: Callable[[list[Message]], str] | None = None,
) -> ToolConversation:
    """Adapt messages and tools in OpenAI's format to a template. The messages are not changed.

    `parser` is the value of `--tool-call-parser`. `render` applies the template, and is used to try
    whether one that names no role for a tool's result would show it. Raises `InvalidRequestError`
    if the model is free to write calls in a format that nothing here could find.
    """
    known = choose_format(template, parser)
    format_ = known or formats.HERMES
    traits = TemplateTraits.of(template)
    messages = rearranged(messages, format_)
    turns = [turn for message in messages for turn in _adapt(message, traits, format_)]
    role = format_.result_role
    has_unknown_role = not traits.result_role and any(turn["role"] == role for turn in turns)
    if has_unknown_role and render and not _shows_results(render, role):
        turns = _with_results_from_user(turns, role)
    if not tools:
        return ToolConversation(messages=turns, template_variables={}, format=format_)
    variables = {}
    if traits.shows_tools:
        if not known and tools.choice == "auto":
            raise InvalidRequestError(
                "tool_choice",
                "auto needs to know the format of the model's calls, and this chat template "
                "teaches none that is known; name a function, give required or none, or name the "
                "format with --tool-call-parser",
            )
        variables["tools"] = tools.definitions
        if format_.needs_descriptions:
            variables["tools"] = [
                tool | {"function": {"description": "", **tool["function"]}}
                for tool in tools.definitions
            ]
        if traits.tools_in_message:
            listed = tools.definitions
            if format_.lists_bare_functions:
                listed = [definition["function"] for definition in listed]
            _system_turn(turns).setdefault(
                "tools", _to_json(listed) if traits.tools_as_text else listed
            )
    else:
        _describe_tools(turns, tools, known or (format_ if tools.choice == "auto" else None))
    return ToolConversation(
        messages=turns, template_variables=variables, format=call_format_for(tools, known)
    )


def call_format_for(tools: Tools | None, known: CallFormat | None) -> CallFormat:
    """Return the format of a reply's calls. If the model's own is not known, it is a plain one."""
    forced = {"named": formats.PLAIN_ARGUMENTS, "required": formats.PLAIN_ARRAY}
    return known or forced.get(tools.choice if tools else "none", formats.HERMES)


def _shows_results(render: Callable[[list[Message]], str], result_role: str) -> bool:
    """Try the template on a small conversation that ends with a tool's result."""
    roles = ("user", "assistant", result_role)
    try:
        text = render([{"role": role, "content": f"(Said by the {role}.)"} for role in roles])
    except InvalidRequestError:
        return False
    return f"(Said by the {result_role}.)" in text


def _with_results_from_user(turns: list[Message], role: str) -> list[Message]:
    """Make one user turn of each run of results, for a template that has no turn for tools."""
    adapted = []
    for are_results, run in itertools.groupby(turns, lambda turn: turn["role"] == role):
        if are_results:
            results = (f"<tool_response>\n{text_of(turn)}\n</tool_response>" for turn in run)
            adapted.append({"role": "user", "content": "\n".join(results)})
        else:
            adapted.extend(run)
    return adapted


def _system_turn(turns: list[Message]) -> Message:
    if turns[0]["role"] != "system":
        turns.insert(0, {"role": "system", "content": ""})
    return turns[0]


def _describe_tools(turns: list[Message], tools: Tools, format_: CallFormat | None) -> None:
    """List the tools in a system message, for a template that has no place for them."""
    lines = ["You can call these functions:"]
    lines += [_to_json(definition["function"]) for definition in tools.definitions]
    if format_ and tools.choice != "none":
        example = {"name": "FUNCTION", "arguments": {"KEY": "VALUE"}}
        lines += ["To call one, write:", write_calls([example], format_)]
    system = _system_turn(turns)
    system["content"] = "\n\n".join(filter(None, [text_of(system), "\n".join(lines)]))


def _adapt(message: Message, traits: TemplateTraits, format_: CallFormat) -> list[Message]:
    """Return the turns that stand for one message."""
    turn = dict(message)
    if turn["role"] == "tool":
        turn["role"] = traits.result_role or format_.result_role
        if traits.demands_short_ids:
            turn["tool_call_id"] = _short_id(turn.get("tool_call_id"))
    if not (calls := turn.pop("tool_calls", None)):
        return [turn]
    if traits.shows_calls:
        if not turn.get("content") and traits.tests_for_null_content:
            turn["content"] = None
        return [turn | {"tool_calls": [_adapt_call(call, traits, format_) for call in calls]}]
    functions = [call["function"] for call in calls]
    if format_ is formats.GLM_4:
        return [turn] * bool(text_of(turn)) + [
            {"role": turn["role"], "metadata": one["name"], "content": _arguments_text(one)}
            for one in functions
        ]
    return [turn | {"content": text_of(turn) + write_calls(functions, format_)}]


def _short_id(id_: Any) -> str:
    """Turn any id into nine letters or digits. A call and its result get the same."""
    if isinstance(id_, str) and len(id_) == 9:
        return id_
    return hashlib.sha256(ascii(id_).encode()).hexdigest()[:9]


def _adapt_call(call: Message, traits: TemplateTraits, format_: CallFormat) -> Message:
    function = call["function"]
    given = function.get("arguments")
    if traits.arguments == "either" and given and isinstance(given, str) and format_.writes_json:
        arguments: Any = given  # The model then sees its own text again.
    elif traits.arguments == "text":
        arguments = _arguments_text(function)
    else:
        arguments = _arguments_object(function)
    id_ = {"id": _short_id(call.get("id"))} if traits.demands_short_ids else {}
    return {**call, **id_, "function": {**function, "arguments": arguments}}


def _arguments_object(function: Message) -> Message:
    """Templates walk through the arguments. So text that is no JSON object is put under one key."""
    text = _arguments_text(function)
    try:
        arguments = json.loads(text)
        _to_json(arguments).encode()  # An escape may stand for a lone surrogate.
    except (ValueError, RecursionError):
        return {_BROKEN_KEY: text}
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {_BROKEN_KEY: text}


def _arguments_text(function: Message) -> str:
    arguments = function.get("arguments") or {}
    return arguments if isinstance(arguments, str) else _to_json(arguments)


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def write_calls(functions: Sequence[Message], format_: CallFormat) -> str:
    """Write calls as the model itself would, for a template that cannot do it."""

    def fixed(pieces: Pieces, number: int) -> str:
        slots: dict[str | Slot, str] = {GAP: format_.gap, CALL_NUMBER: str(number)}
        return "".join(slots.get(piece, str(piece)) for piece in pieces)

    calls = [
        fixed(with_name(format_.heads[0], function["name"]), number)
        + _write_arguments(_arguments_object(function), format_)
        + fixed(format_.tails[0], number)
        for number, function in enumerate(functions)
    ]
    if format_.section_end:
        return f"{format_.opening}{format_.gap.join(calls)}{format_.section_end}"
    if format_.in_array:
        return f"{format_.opening}{format_.bracket}{', '.join(calls)}]{format_.closing}"
    text = format_.gap.join(format_.opening + format_.gap + call for call in calls)
    return text.removeprefix(format_.opening) if format_.bare_starts or format_.headers else text


def _write_arguments(arguments: Message, format_: CallFormat) -> str:
    if format_.gemma_notation:
        return write_gemma_value(arguments)
    if not (style := format_.xml):
        return _to_json(arguments)
    as_text = (str, bool, type(None)) if style.python_words else (str,)
    return "".join(
        f"{style.before_key}{key}{style.after_key}{style.before_value}{style.padding}"
        f"{value if isinstance(value, as_text) else _to_json(value)}"
        f"{style.padding}{style.after_value}{format_.gap}"
        for key, value in arguments.items()
    )
