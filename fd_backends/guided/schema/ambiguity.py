"""Finding the unions of a schema whose options a parser would have to follow side by side."""

from __future__ import annotations

import json
from typing import Any

from fd_backends.guided.schema.graph import Schema

_Start = tuple[str, ...]
"""How a value begins: its type, and for an object perhaps its first key and that key's value."""


def is_ambiguous(schema: Schema) -> bool:
    """Tell whether two options of some union could start with the same string, array or object."""
    known: dict[int, list[_Start] | None] = {}

    def starts(node: Any) -> list[_Start] | None:
        """Return the starts of a node's values, or None if two of its options share one."""
        if not isinstance(node, dict):
            return [("string",), ("array",), ("object",)] if node else []
        if id(node) not in known:
            known[id(node)] = None  # A union may hold itself.
            if "$ref" in node:
                known[id(node)] = starts(schema.target(node))
            elif "anyOf" in node:
                known[id(node)] = _if_distinct([starts(option) for option in node["anyOf"]])
            else:
                known[id(node)] = _own_starts(node, schema)
        return known[id(node)]

    return any(starts(node) is None for node in schema.nodes)  # Children come first.


def _if_distinct(options: list[list[_Start] | None]) -> list[_Start] | None:
    starts = [start for option in options for start in option or ()]
    beginnings = {start[:size] for start in starts for size in range(1, len(start))}
    is_distinct = len(set(starts)) == len(starts) and beginnings.isdisjoint(starts)
    return starts if is_distinct and None not in options else None


def _own_starts(node: dict[str, Any], schema: Schema) -> list[_Start]:
    """Constants and numbers are left out, because they are short and hold no other value."""
    if _constants(node):
        return []
    kinds = node.get("type", ["string", "array", "object"])
    kinds = [kinds] if isinstance(kinds, str) else kinds
    starts: list[_Start] = [(kind,) for kind in ("string", "array") if kind in kinds]
    if "object" not in kinds:
        return starts
    key, child = next(iter(node.get("properties", {}).items()), (None, True))
    if key is None or key not in node.get("required", ()):
        return [*starts, ("object",)]
    child = schema.target(child) if isinstance(child, dict) and "$ref" in child else child
    tagged: list[_Start] = [("object", key, tag) for tag in _constants(child)]
    return starts + (tagged or [("object", key)])


def _constants(node: Any) -> list[str]:
    if not isinstance(node, dict):
        return []
    return [*map(json.dumps, [node["const"]] if "const" in node else node.get("enum", ()))]
