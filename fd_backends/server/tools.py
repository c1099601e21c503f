"""Tool calls: the grammar that makes them valid, and finding them in a reply's text."""

from __future__ import annotations

import json
import uuid
from dataclasses import dataclass
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.server.constraints import RequestedConstraint
from fd_backends.server.protocol.chat import ChatFields, NamedToolChoice

OPENING, CLOSING = "<tool_call>", "</tool_call>"
_NO_PARAMETERS: Final = {"type": "object", "properties": {}, "additionalProperties": False}
_DECODER: Final = json.JSONDecoder()


@dataclass(frozen=True, kw_only=True, slots=True)
class Tools:
    """Holds a request's tools, and builds the constraint that makes every call to them valid."""

    definitions: list[dict[str, Any]]
    choice: str
    """"none", "auto", "required" or "named"."""
    schemas: dict[str, Any]
    """The schema of the arguments of each function that may be called, by its name."""
    parallel: bool

    def constraints(self, on_content: list[RequestedConstraint]) -> list[RequestedConstraint]:
        """Combine the request's other constraints with the one on its tool calls.

        A JSON `response_format` applies to content, and a reply that makes calls has no content. So
        it is left out if calls are forced, and becomes an alternative to calls under `auto`.
        """
        if self.choice == "none":
            return on_content
        format_ = on_content[0] if len(on_content) == 1 else None
        if not (format_ and format_.field.startswith("response_format") and "json" in format_.kind):
            return on_content + self._on_calls()
        if self.choice != "auto":
            return self._on_calls()
        some = {"type": "tags_with_separator", "separator": "\n", "at_least_one": True}
        some |= self._tagged_calls()
        content = _json(format_.value if format_.kind == "json" else {"type": "object"})
        either = {"format": {"type": "or", "elements": [content, some]}}
        return [RequestedConstraint("response_format", "structural_tag", either)]

    def _tagged_calls(self) -> dict[str, Any]:
        tags = [
            {
                "type": "tag",
                "begin": f'{OPENING}\n{{"name": {json.dumps(name)}, "arguments": ',
                "content": _json(schema),
                "end": f"}}\n{CLOSING}",
            }
            for name, schema in self.schemas.items()
        ]
        return {"tags": tags, "stop_after_first": not self.parallel}

    def _on_calls(self) -> list[RequestedConstraint]:
        if self.choice == "named":
            return [RequestedConstraint("tools", "json", *self.schemas.values())]
        if self.choice == "auto":
            triggered = {"type": "triggered_tags", "triggers": [OPENING], **self._tagged_calls()}
            return [RequestedConstraint("tools", "structural_tag", {"format": triggered})]
        calls = [
            {
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": _embedded(schema, number)},
                "required": ["name", "arguments"],
                "additionalProperties": False,
            }
            for number, (name, schema) in enumerate(self.schemas.items())
        ]
        limits = {"minItems": 1} | ({} if self.parallel else {"maxItems": 1})
        array = {"type": "array", "items": {"anyOf": calls}, **limits}
        return [RequestedConstraint("tools", "json", array)]

    def description(self) -> str:
        """Describe the tools in a system message, for a template that has no place for them."""
        listed = "\n".join(json.dumps(d["function"], ensure_ascii=False) for d in self.definitions)
        how = f'{OPENING}\n{{"name": ..., "arguments": {{...}}}}\n{CLOSING}'
        return f"You can call these functions:\n{listed}" + (
            f"\nTo call one, write:\n{how}" if self.choice == "auto" else ""
        )


def _json(schema: Any) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": schema}


def _embedded(schema: dict[str, Any], number: int) -> dict[str, Any]:
    """An `$id` makes the schema the root of its own references."""
    return {"$id": f"urn:tool:{number}", **schema} if '"$ref"' in json.dumps(schema) else schema


def read_tools(body: ChatFields) -> Tools | None:
    """Check the request's tools against its `tool_choice`. Returns None if it has no tools."""
    definitions, schemas = [], {}
    for number, tool in enumerate(body.tools or ()):
        function = tool.function
        if (name := function.name) in schemas:
            raise InvalidRequestError(
                f"tools[{number}].function.name", f"{name!r:.80} is defined twice"
            )
        schemas[name] = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
        fields = {
            "name": name,
            "description": function.description,
            "parameters": function.parameters,
        }
        given = {key: value for key, value in fields.items() if value is not None}
        definitions.append({"type": "function", "function": given})
    if isinstance(body.tool_choice, NamedToolChoice):
        if (name := body.tool_choice.function.name) not in schemas:
            raise InvalidRequestError("tool_choice", f"names {name!r:.80}, which is not in tools")
        choice, schemas = "named", {name: schemas[name]}
    elif (choice := body.tool_choice) == "required" and not schemas:
        raise InvalidRequestError("tool_choice", "is required, and there are no tools")
    if not schemas:
        return None
    return Tools(
        definitions=definitions, choice=choice, schemas=schemas, parallel=body.parallel_tool_calls
    )


class ToolCallParser:
    """Splits one reply's text, delta by delta, into content and tool calls."""

    def __init__(self, tools: Tools) -> None:
        self.count = 0
        self._tools = tools
        self._text = ""

    def _call(self, name: str, arguments: str) -> dict[str, Any]:
        self.count += 1
        return {
            "index": self.count - 1,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": arguments},
        }

    def read(self, text: str, *, last: bool) -> tuple[str, list[dict[str, Any]]]:
        """Take the next delta, and return the content and the calls that it completes.

        The arguments of a named function are returned as they arrive. Any other call is returned
        once it is whole, or as content if the reply ends first.
        """
        if self._tools.choice == "named":
            if self.count:
                return "", [{"index": 0, "function": {"arguments": text}}] if text else []
            return "", [self._call(*self._tools.schemas, text)] if text else []  # type: ignore[call-arg]
        self._text += text
        content, calls = "", []
        while True:
            content += self._take_content()
            if not ({"}", ">"} & {*text} and (call := self._take_call())):
                break
            calls.append(call)
        return content + (self._text if last else ""), calls

    def _take_content(self) -> str:
        if self._tools.choice == "required":
            self._text = self._text.lstrip("[], \t\r\n")
            return ""
        if (start := self._text.find(OPENING)) < 0:
            start = self._text.rfind("<")
            start = start if OPENING.startswith(self._text[start:]) else len(self._text)
        content, self._text = self._text[:start], self._text[start:]
        return content

    def _take_call(self) -> dict[str, Any] | None:
        tagged = self._tools.choice == "auto"
        closing = f"\n{CLOSING}" * tagged
        try:
            call, end = _DECODER.raw_decode(self._text, (len(OPENING) + 1) * tagged)
        except (ValueError, RecursionError):
            return None
        if not self._text.startswith(closing, end):
            return None
        # The arguments keep the text that the grammar allowed: 1.10 must not become 1.1.
        after_name = _DECODER.raw_decode(self._text, self._text.index('"', self._text.index(":")))[
            1
        ]
        arguments = self._text[self._text.index(":", after_name) + 1 : end - 1].strip()
        self._text = self._text[end + len(closing) :]
        return self._call(call["name"], arguments)
