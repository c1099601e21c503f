"""Translates the tools of `/v1/responses` into a chat's, which are one flat list of functions."""

from __future__ import annotations

from typing import Any, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.server.protocol.responses import (
    CachedSearchTool,
    CustomTool,
    FunctionTool,
    NamespaceTool,
    ResponsesRequest,
    ToolSelection,
)


def _one_text(**constraints: str) -> dict[str, Any]:
    """Return the parameters of the function that stands for a custom tool."""
    return {
        "type": "object",
        "properties": {"input": {"type": "string", **constraints}},
        "required": ["input"],
        "additionalProperties": False,
    }


class DeclaredTool(NamedTuple):
    """A tool as the client declared it, which is how a call to it is reported."""

    name: str
    namespace: str | None
    is_custom: bool


def flat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model calls a tool."""
    if not namespace:
        return name
    return namespace + name if namespace.endswith("__") else f"{namespace}__{name}"


class ChatTools:
    """Holds a request's `tools` and `tool_choice` in the chat route's format."""

    def __init__(self, body: ResponsesRequest) -> None:
        self.definitions: list[dict[str, Any]] = []
        self.declared: dict[str, DeclaredTool] = {}
        """Each tool, by the name that the model sees."""
        self.warnings: list[str] = []
        for tool in body.tools:
            if isinstance(tool, CachedSearchTool):
                self.warnings.append("web_search is left out: this server has no cache of the web")
            elif isinstance(tool, NamespaceTool):
                for number, member in enumerate(tool.tools):
                    self._add(member, tool.name, "" if number else tool.description)
            else:
                self._add(tool, None, "")
        choice = body.tool_choice
        self.choice = choice if isinstance(choice, str) else self._selection(choice)

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None, preface: str) -> None:
        """Add a tool. `preface` is its namespace's description, which only the first one gets."""
        name, is_custom = flat_name(namespace, tool.name), isinstance(tool, CustomTool)
        self.declared[name] = DeclaredTool(tool.name, namespace, is_custom)
        function: dict[str, Any] = {"name": name, "description": tool.description}
        if isinstance(tool, FunctionTool):
            function |= {"parameters": tool.parameters, "strict": tool.strict}
            function["return"] = tool.output_schema or tool.return_
        elif tool.format and (tool.format.type, tool.format.syntax) == ("grammar", "regex"):
            function["parameters"] = _one_text(pattern=f"^(?:{tool.format.definition})$")
        else:
            function["parameters"] = _one_text()
            if tool.format and tool.format.type == "grammar":
                function["description"] += (
                    f"\n\n`input` must follow this {tool.format.syntax} grammar:\n"
                    f"{tool.format.definition}"
                )
                self.warnings.append(
                    f"the model is shown the grammar of {name!r:.80}, and is not held to it"
                )
        if preface:
            about = f"About the tools of {namespace}: {preface}"
            function["description"] = f"{about}\n\n{function['description'] or ''}".rstrip()
        self.definitions.append({"type": "function", "function": function})

    def _selection(self, choice: ToolSelection) -> dict[str, Any]:
        if choice.name:
            return self._chosen(choice.namespace, choice.name)
        allowed = [self._chosen(tool.namespace, tool.name) for tool in choice.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}

    def _chosen(self, namespace: str | None, name: str) -> dict[str, Any]:
        """A name without a namespace may also mean the one tool of that name in any namespace."""
        chosen = flat_name(namespace, name)
        if not namespace and chosen not in self.declared:
            found = [flat for flat, tool in self.declared.items() if tool.name == name]
            if len(found) > 1:
                problem = f"names {name!r:.80}, which several namespaces have; give `namespace`"
                raise InvalidRequestError("tool_choice", problem)
            chosen = found[0] if found else chosen
        return {"type": "function", "function": {"name": chosen}}
