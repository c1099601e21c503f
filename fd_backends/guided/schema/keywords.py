"""Finding what a schema's author meant to have an effect, and JSON Schema would ignore."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Final

from fd_backends.guided.schema.string_formats import is_known_format

# Annotations, and the keywords that are rewritten into others.
_UNDERSTOOD: Final = {
    "$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary",
    "$comment", "$defs", "definitions", "$ref", "$dynamicRef", "$recursiveRef", "title",
    "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly",
    "contentEncoding", "contentMediaType", "contentSchema", "discriminator", "markdownDescription",
    "externalDocs", "additionalItems", "nullable",
}  # fmt: skip
_WRAPPER_KEYS: Final = {"name", "description", "strict", "schema"}


def unwrap(given: Any) -> Any:
    """Return the schema inside OpenAI's `response_format` or its `json_schema`, or else `given`."""
    if not isinstance(given, dict):
        return given
    keys = given.keys() - ({"type"} if given.get("type") == "json_schema" else set())
    if keys == {"json_schema"}:
        return unwrap(given["json_schema"])
    return given["schema"] if "schema" in keys and keys <= _WRAPPER_KEYS else given


def ignored_in(node: Mapping[str, Any], assertions: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yield each keyword or format of one node that has no meaning, as its kind and its name."""
    for key in node:
        if key not in assertions and key not in _UNDERSTOOD and not key.startswith("x-"):
            yield "keyword", key
    if isinstance(name := node.get("format"), str) and not is_known_format(name):
        yield "format", name


def describe_ignored(kind: str, name: str, assertions: Collection[str]) -> str:
    """Name an unknown keyword or format, with the keyword that may have been meant."""
    known = {key.lower(): key for key in (*assertions, "$ref")} if kind == "keyword" else {}
    close = difflib.get_close_matches(name[:80].lower(), known, n=1, cutoff=0.75)
    hint = f" (did you mean `{known[close[0]]}`?)" if close else ""
    return f"the {kind} `{name:.80}`{hint}"
