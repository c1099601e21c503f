"""A request's tools, and the rules that its reply's calls must follow."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

from fd_backends.contract import InvalidRequestError
from fd_backends.tool_calls.formats import CallFormat, with_name

Choice = Literal["none", "auto", "required", "named"]

MAX_TOOLS: Final = 512
_NO_PARAMETERS: Final = {"type": "object", "properties": {}, "additionalProperties": False}
_KEYWORDS_OF_AN_EMPTY_OBJECT: Final = {
    "type",
    "properties",
    "required",
    "title",
    "description",
    "$schema",
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Tools:
    """Holds the functions that a request offers, and says whether the model must call them."""

    definitions: list[dict[str, Any]]
    """Every tool in OpenAI's format, as the chat template gets it."""
    choice: Choice
    schemas: dict[str, Any]
    """The schema of the arguments of each function that may be called, by its name."""
    parallel: bool
    strict: tuple[str, ...] = ()
    """The names of the functions that are marked as strict."""


def check_tools(
    definitions: Sequence[dict[str, Any]], choice: Choice, name: str | None, *, parallel: bool
) -> Tools | None:
    """Check a request's tools against its choice. Returns None if it has no tools.

    `name` is the function to call, if the choice is "named".
    """
    schemas = {}
    for number, definition in enumerate(definitions):
        function = definition["function"]
        if function["name"] in schemas:
            raise InvalidRequestError(
                f"tools[{number}].function.name", f"{function['name']!r:.80} is defined twice"
            )
        parameters = function.get("parameters") or _NO_PARAMETERS
        lists_none = parameters.get("properties") == {} and not parameters.get("required")
        if lists_none and parameters.keys() <= _KEYWORDS_OF_AN_EMPTY_OBJECT:
            parameters = _NO_PARAMETERS
        schemas[function["name"]] = {"type": "object", **parameters}
    if choice == "named":
        if name not in schemas:
            raise InvalidRequestError("tool_choice", f"names {name!r:.80}, which is not in tools")
        schemas = {name: schemas[name]}
    elif choice == "required" and not schemas:
        raise InvalidRequestError("tool_choice", "is required, and there are no tools")
    if not schemas:
        return None
    strict = tuple(one["function"]["name"] for one in definitions if one["function"].get("strict"))
    return Tools(
        definitions=[*definitions], choice=choice, schemas=schemas, parallel=parallel, strict=strict
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class CallRules:
    """Says what one reply may hold. Its grammar and its parser are both made from this."""

    format: CallFormat
    schemas: Mapping[str, Any]
    choice: Choice
    parallel: bool
    """Whether the reply may hold more than one call."""
    content_schema: Any = None
    """Under "auto", the JSON schema that a reply without calls must fit. None allows any text."""
    strict: tuple[str, ...] = ()
    """The functions whose arguments keep the order of their schema."""

    @classmethod
    def of(cls, tools: Tools, format_: CallFormat, content_schema: Any = None) -> CallRules:
        """Make the rules for a reply that calls these tools in this format."""
        return cls(
            format=format_,
            schemas=tools.schemas,
            choice=tools.choice,
            parallel=tools.parallel and format_.allows_parallel and tools.choice != "named",
            content_schema=content_schema if tools.choice == "auto" else None,
            strict=tools.strict,
        )

    @property
    def allows_text(self) -> bool:
        """Whether free text may stand around the calls, or in their place."""
        return self.choice == "auto" and self.content_schema is None

    def bare_starts(self) -> list[str]:
        """Return the beginnings by which a reply is a call even though it has no opening."""
        return [
            "".join(map(str, with_name(start, name)))
            for start in self.format.bare_starts
            for name in self.schemas
        ]
