"""Reads a request's tools, and combines the constraint on their calls with its others."""

from __future__ import annotations

from fd_backends.server.constraints import RequestedConstraint
from fd_backends.server.protocol.chat import ChatFields, NamedToolChoice
from fd_backends.tool_calls.formats import CallFormat
from fd_backends.tool_calls.tools import CallRules, Tools, check_tools


def read_tools(body: ChatFields) -> Tools | None:
    """Check the request's tools against its `tool_choice`. Returns None if it has no tools."""
    definitions = [tool.as_given() for tool in body.tools or ()]
    choice, parallel = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, NamedToolChoice):
        return check_tools(definitions, "named", choice.function.name, parallel=parallel)
    return check_tools(definitions, choice, None, parallel=parallel)


def constrain_calls(
    tools: Tools, format_: CallFormat, on_content: list[RequestedConstraint]
) -> tuple[CallRules, list[RequestedConstraint]]:
    """Return the rules for the reply's calls, and all of the request's constraints.

    A JSON `response_format` applies to content, and a reply that makes calls has no content. So it
    is left out if calls are forced, and becomes an alternative to calls under `auto`.
    """
    field, schema = "tools", None
    match on_content:
        case [only] if only.field.startswith("response_format") and "json" in only.kind:
            schema, on_content = only.value if only.kind == "json" else {"type": "object"}, []
            field = "response_format" if tools.choice == "auto" else field
    rules = CallRules.of(tools, format_, schema)
    on_calls = RequestedConstraint(field, "structural_tag", rules.as_structural_tag())
    return rules, [*on_content, on_calls]
