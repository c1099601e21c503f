"""The objects in which OpenAI's and vLLM's clients ask for guided decoding."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, WithJsonSchema

from fd_backends.contract import InvalidRequestError
from fd_backends.server.protocol.base import MISSING, RequestModel, Strings, only, refuse_fields

JsonDocument = Annotated[Any, WithJsonSchema({"type": ["object", "string", "boolean"]})]
"""A JSON schema or a structural tag, or the text of one. `GuidedDecodingParams` checks it."""


class JsonSchemaFormat(RequestModel):
    """The schema of a `response_format` whose type is `json_schema`."""

    schema_: JsonDocument = Field(default={"type": "object"}, alias="schema")
    """The JSON schema that the reply must satisfy. Without one, any JSON object does."""
    name: Any = None
    """It has no effect."""
    description: Any = None
    """It has no effect."""
    strict: Any = None
    """It has no effect, because every schema is enforced."""


class ResponseFormat(RequestModel):
    """A constraint on the reply, in OpenAI's format."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    """The kind of constraint. `text` sets none."""
    json_schema: JsonSchemaFormat | None = None
    """Required for the type `json_schema`."""
    structures: Any = None
    """For the type `structural_tag`: the tags, each with `begin`, `schema` and `end`."""
    triggers: Any = None
    """For the type `structural_tag`: the strings that start one of `structures`."""
    format: Any = None
    """For the type `structural_tag`: the constraint in xgrammar's format."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        if (kind := given.get("type")) == "json_schema":
            if "json_schema" not in given:
                raise InvalidRequestError("json_schema", MISSING)
        elif kind in ("text", "json_object", "structural_tag"):
            refuse_fields(given, ["json_schema"], "needs the type json_schema")
        if kind in ("text", "json_object", "json_schema"):
            tag_fields = "structures", "triggers", "format"
            refuse_fields(given, tag_fields, "needs the type structural_tag")


class StructuredOutputs(RequestModel):
    """A constraint on the reply, in vLLM's format."""

    json_: JsonDocument = Field(default=None, alias="json")
    """A JSON schema that the reply must satisfy."""
    regex: str | None = None
    """A regular expression that the whole reply must match."""
    choice: Strings | None = None
    """The reply must be one of these strings."""
    grammar: str | None = None
    """An EBNF grammar that starts at the rule `root`."""
    structural_tag: JsonDocument = None
    """Free text, in which tagged parts must satisfy their schemas."""
    json_object: bool = False
    """The reply must be a JSON object."""
    disable_any_whitespace: bool = False
    """Allow at most one whitespace character between two JSON tokens."""
    disable_additional_properties: Annotated[Literal[False], only(False)] = False
    """Only false is accepted."""
    disable_fallback: Any = None
    """It has no effect."""
    backend: Any = Field(default=None, alias="_backend")
    """Sent by clients that serialize vLLM's own class. It has no effect."""
    backend_was_auto: Any = Field(default=None, alias="_backend_was_auto")
    """Sent by clients that serialize vLLM's own class. It has no effect."""
