"""Saying the same with fewer keywords, so that an engine can enforce it.

Schema generators write keywords that no engine takes, in forms that mean something simple. zod
writes an optional field as `anyOf: [{"not": {}}, X]`, which means just `X`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fd_backends.guided.schema.dialects import UNRESOLVED, Node
from fd_backends.guided.schema.literals import MAX_ALTERNATIVES


def simplify(node: Node, target_of: Callable[[Node], Any]) -> None:
    """Simplify one node of a plain schema in place, after its children. Its meaning stays.

    `target_of` gives what a node's `$ref` points to.
    """

    def resolved(child: Any) -> Any:
        return target_of(child) if isinstance(child, dict) and child.keys() == {"$ref"} else child

    def allows_all(child: Any) -> bool:
        return resolved(child) in (True, {})

    def allows_none(child: Any) -> bool:
        return resolved(child) in (False, {"enum": []})

    if "not" in node and allows_none(node["not"]):
        del node["not"]
    if resolved(node.get("propertyNames")) in (True, {}, {"type": "string"}):
        del node["propertyNames"]
    for key in ("anyOf", "oneOf"):
        if key in node:
            node[key] = [option for option in node[key] if not allows_none(option)]
            if not node.keys() & {"enum", "const"} and (values := _long_union(node[key])):
                del node[key]
                node["enum"] = values
    if UNRESOLVED not in node and (
        ("not" in node and allows_all(node["not"]))
        or [] in (node.get("anyOf"), node.get("oneOf"), node.get("enum"))
        or any(map(allows_none, node.get("allOf", ())))
    ):
        for key in node.keys() - {"$defs"}:
            del node[key]
        node["enum"] = []


def _long_union(options: list[Any]) -> list[str | int]:
    """The values of a long union of different constants, which is quicker as an `enum`."""
    values = []
    for option in options if len(options) > MAX_ALTERNATIVES else ():
        if not isinstance(option, dict) or option.keys() - {"type"} != {"const"}:
            return []
        kinds = {str: ("string",), int: ("integer", "number")}.get(type(option["const"]), ())
        if not kinds or option.get("type", kinds[0]) not in kinds:
            return []
        values.append(option["const"])
    return values if len(set(values)) == len(values) else []
