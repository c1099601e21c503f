"""`ChatOptions`: how a conversation goes through the chat template, and the checks of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from typing_extensions import TypedDict

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.tool_calls.tools import MAX_TOOLS, Tools, check_tools

Tool = Mapping[str, Any] | Callable[..., Any]
"""A tool in OpenAI's format, or a Python function with type hints and a docstring."""

_CHOICES: Final = ("none", "auto", "required")


class ChatOptions(TypedDict, total=False):
    """The options of a chat, under the same names in Python, over HTTP and in a job's line.

    None leaves an option at its default.
    """

    tools: Sequence[Tool] | None
    """The functions that the model may call."""
    tool_choice: str | Mapping[str, Any] | None
    """The default "auto", "required", "none", or OpenAI's object for one function or for some."""
    parallel_tool_calls: bool | None
    """If False, the reply ends after one call."""
    add_generation_prompt: bool | None
    """End the prompt by opening the assistant's turn. It is on unless a message is continued."""
    continue_final_message: bool | None
    """Leave the last message open, so that the model continues it."""
    chat_template: str | None
    """The text of a Jinja template to use in place of the model's."""
    chat_template_kwargs: Mapping[str, Any] | None
    """Variables for the template, such as `enable_thinking`."""
    reasoning_effort: str | None
    """A variable for the template, unless `chat_template_kwargs` sets it."""
    documents: Sequence[Mapping[str, Any]] | None
    """Documents for a template that has a place for them."""


CHAT_OPTIONS: Final = tuple(ChatOptions.__annotations__)
"""The names of the options."""


def read_flag(options: Mapping[str, Any], name: str, *, default: bool) -> bool:
    """Check one of the options that are True or False."""
    return default if options.get(name) is None else checks.boolean(name, options[name])


def template_variables(options: ChatOptions) -> dict[str, Any]:
    """Return the template's variables, with the template itself if it is not the model's."""
    if not isinstance(given := options.get("chat_template_kwargs") or {}, Mapping):
        raise checks.refuse("chat_template_kwargs", "a dict", given)
    for name in ("chat_template", "tools", "documents"):
        if name in given and options.get(name):
            raise InvalidRequestError(name, "stands in chat_template_kwargs too")
    variables = dict(given)
    if (effort := options.get("reasoning_effort")) is not None:
        variables.setdefault("reasoning_effort", checks.text("reasoning_effort", effort))
    if documents := options.get("documents"):
        variables["documents"] = documents
    if isinstance(tools := variables.get("tools"), list | tuple):
        variables["tools"] = [_definition("tools", one) if callable(one) else one for one in tools]
    if template := options.get("chat_template") or variables.get("chat_template"):
        variables["chat_template"] = checks.text("chat_template", template)
    return variables


def read_tools(options: ChatOptions) -> Tools | None:
    """Check the tools against the choice among them. Returns None if there are no tools."""
    given = checks.items("tools", options.get("tools"), MAX_TOOLS)
    definitions = [_definition(f"tools[{at}]", tool) for at, tool in enumerate(given)]
    parallel = read_flag(options, "parallel_tool_calls", default=True)
    choice: Any = options.get("tool_choice")
    match choice:
        case None:
            choice = "auto"
        case {"function": {"name": str(name)}}:
            return check_tools(definitions, "named", name, parallel=parallel)
        case {"allowed_tools": {"tools": allowed} as selection}:
            definitions, choice = _allowed(definitions, allowed), selection.get("mode") or "auto"
    checks.one_of("tool_choice", choice, _CHOICES)
    return check_tools(definitions, choice, None, parallel=parallel)


def _allowed(definitions: list[dict[str, Any]], allowed: Any) -> list[dict[str, Any]]:
    """The tools that an `allowed_tools` choice lists. The model is not shown the others."""
    listed = checks.items("tool_choice", allowed, MAX_TOOLS)
    names = {_definition("tool_choice", tool)["function"]["name"] for tool in listed}
    if unknown := names - {tool["function"]["name"] for tool in definitions}:
        problem = f"names {min(unknown)!r:.80}, which is not in tools"
        raise InvalidRequestError("tool_choice", problem)
    return [tool for tool in definitions if tool["function"]["name"] in names]


def _definition(field: str, tool: Any) -> dict[str, Any]:
    """A tool in OpenAI's format, with its keys in the caller's order, as templates print them."""
    if callable(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return dict(get_json_schema(tool))
        except Exception as error:  # Its errors share no base.
            raise InvalidRequestError(field, str(error)) from error
    if isinstance(tool, Mapping) and "name" in tool:  # The function alone, without its wrapper.
        function = {key: value for key, value in tool.items() if key != "type"}
        tool = {"type": tool.get("type", "function"), "function": function}
    match tool:
        case {"function": {"name": str(name)} as function} if name and (
            tool.get("type", "function") == "function"
            and isinstance(function.get("parameters") or {}, Mapping)
        ):
            kind = {} if "type" in tool else {"type": "function"}
            given = {key: item for key, item in function.items() if item not in (None, [])}
            return {**kind, **tool, "function": given}
    wanted = '{"type": "function", "function": {"name": ..., "parameters": ...}}, or a function'
    raise checks.refuse(field, wanted, tool)
