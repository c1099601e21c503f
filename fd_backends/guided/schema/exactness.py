"""Which schemas the engines enforce exactly. For xgrammar, it lists what is known to be right."""

from __future__ import annotations

from typing import Any, Final

from fd_backends.guided.schema.dialects import UNRESOLVED, Node
from fd_backends.guided.schema.graph import Schema

# The keywords of the lower end and of the upper end, each with the step to the last value allowed.
_BOUNDS: Final = ({"minimum": 0, "exclusiveMinimum": 1}, {"maximum": 0, "exclusiveMaximum": -1})
_ITEM_BOUNDS: Final = ({"minItems": 0}, {"maxItems": 0})
_TYPE_NAMES: Final = {
    str: ("string",),
    int: ("integer", "number"),
    bool: ("boolean",),
    type(None): ("null",),
}
_LARGEST_INT64: Final = 2**63 - 1
# With more than these, one of xgrammar's masks can take seconds.
_MAX_ITEMS: Final = 100
_MAX_PROPERTIES: Final = 200


def inexact_in_xgrammar(schema: Schema) -> list[str]:
    """Return the keywords that xgrammar may let a reply break."""
    keywords: set[str] = set()
    for node in schema.nodes:
        present = node.keys() - {"$defs", UNRESOLVED}
        keywords |= present - _exact_keywords(node, present)
    return sorted(keywords)


def inexact_in_guidance(schema: Schema) -> list[str]:
    """Return the keywords that llguidance takes, and may still let a reply break."""
    keywords = set()
    for node in schema.nodes:
        # It counts the keys that are written, and an open object may repeat one.
        if node.get("minProperties", 0) > max(len(node.get("required", ())), 1):
            keywords.add("minProperties")
        # It reads each number as a float. A bound past 64 bits is out of its reach anyway.
        for key in node.keys() & {*_BOUNDS[0], *_BOUNDS[1]}:
            is_rounded = key.startswith("exclusive") or _is_rounded(node[key])
            if is_rounded and 2**53 <= abs(node[key]) < _LARGEST_INT64:
                keywords.add(key)
        keywords |= {key for key in ("enum", "const") if _is_rounded(node.get(key))}
    return sorted(keywords)


def _is_rounded(value: Any) -> bool:
    """Whether a JSON value holds an integer that a float cannot."""
    if isinstance(value, dict | list):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    return type(value) is int and (abs(value) > _LARGEST_INT64 or float(value) != value)


def _small_integer(value: Any, most: int = 2**31) -> bool:
    return type(value) is int and abs(value) <= most


def _exact_keywords(node: Node, present: set[str]) -> set[str]:
    if "$ref" in present:
        return {"$ref"}
    if "const" in present or "enum" in present:
        return _exact_values(node)
    if "anyOf" in present:
        return set() if False in node["anyOf"] else {"anyOf"}
    kind = node.get("type")
    if kind == "integer":
        return {"type", *_exact_range(node, _BOUNDS, 2**31)}
    if kind == "array" and isinstance(node.get("items"), dict):
        return {"type", "items", *_exact_range(node, _ITEM_BOUNDS, _MAX_ITEMS)}
    if kind == "object":
        return _exact_members(node)
    return {"type"}


def _exact_range(node: Node, ends: tuple[dict[str, int], ...], most: int) -> set[str]:
    """At most one small bound at each end, and a value between them."""
    low, high = (
        {key: node[key] + step for key, step in end.items() if _small_integer(node.get(key), most)}
        for end in ends
    )
    if len(low) > 1 or len(high) > 1 or (low and high and min(low.values()) > max(high.values())):
        return set()
    return {*low, *high}


def _exact_values(node: Node) -> set[str]:
    key, values = ("const", [node["const"]]) if "const" in node else ("enum", node["enum"])
    if not values or not all(
        type(value) in _TYPE_NAMES
        and (type(value) is not int or _small_integer(value, _LARGEST_INT64))
        for value in values
    ):
        return {"type"}
    kinds = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    typed = all(any(name in kinds for name in _TYPE_NAMES[type(value)]) for value in values)
    return {key, "type"} if typed else {key}


def _exact_members(node: Node) -> set[str]:
    exact, properties = {"type"}, node.get("properties", {})
    if len(properties) <= _MAX_PROPERTIES and all(
        isinstance(child, dict) for child in properties.values()
    ):
        exact.add("properties")
    if isinstance(node.get("required"), list) and all(
        name in properties for name in node["required"]
    ):
        exact.add("required")
    # Beside open extra keys, a listed key written with an escape would dodge its own schema.
    if node.get("additionalProperties") is False or not properties:
        exact.add("additionalProperties")
    return exact
