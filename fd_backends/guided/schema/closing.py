"""The schema that the engines get, in which an object that lists its properties has no others.

JSON Schema leaves such an object open, and a model then invents keys without end. An object may be
described in several parts, by `allOf`, a `$ref` or a union beside other keywords. Closing each part
would leave no key at all, so the parts are merged first.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Final

import regex

from fd_backends.guided.grammar import GrammarError
from fd_backends.guided.schema.dialects import (
    MAX_SUBSCHEMAS,
    NAMED_SUBSCHEMA_KEYWORDS,
    SUBSCHEMA_KEYWORDS,
    UNRESOLVED,
    Node,
    map_children,
)
from fd_backends.guided.schema.literals import MAX_ALTERNATIVES
from fd_backends.guided.schema.string_formats import is_string_format

_NOTHING: Final[Node] = {"enum": []}
_UNIONS: Final = ("anyOf", "oneOf")
_COMBINING: Final = {"$defs", "$ref", "allOf", *_UNIONS}
_CONDITIONAL: Final = {"if", "dependentSchemas", "dependencies", *_UNIONS}
_OF_MEMBERS: Final = {
    "properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "required",
    "items", "prefixItems",
}  # fmt: skip
_NESTING_KEYWORDS: Final = {*SUBSCHEMA_KEYWORDS, *NAMED_SUBSCHEMA_KEYWORDS} - {"allOf"}

_Chosen = frozenset[tuple[int, str]]
"""The unions whose option has been chosen, each as the id of its node and its keyword."""


def close_objects(root: Node) -> Node:
    """Return a copy of a plain schema, with each value's parts merged and its objects closed."""
    return _Closer(root).run()


class _Closer:
    """Rebuilds a schema value by value. What is needed twice becomes one of the `$defs`."""

    def __init__(self, root: Node) -> None:
        self._root = root
        self._seen: set[object] = set()
        self._names: dict[object, str] = {}
        self._pending: list[tuple[list[Node], _Chosen]] = []
        self._count = 0

    def run(self) -> Node:
        """Do the work of `close_objects`."""
        root = self._build(self._parts([self._root]), frozenset())
        definitions = {}
        for number, (parts, chosen) in enumerate(self._pending):  # The list grows meanwhile.
            definitions[f"n{number}"] = self._build(parts, chosen)
        return root | ({"$defs": definitions} if definitions else {})

    def _parts(self, nodes: Iterable[Any]) -> list[Node]:
        """Return all the nodes that a value must fit, if it must fit these."""
        found: dict[int, Node] = {}
        stack = [*nodes][::-1]
        while stack:
            if (node := stack.pop()) is True or id(node) in found:
                continue
            node = _NOTHING if node is False else node
            found[id(node)] = node
            stack += node.get("allOf", [])[::-1]
            if reference := node.get("$ref"):
                name = reference.rpartition("/")[2]
                stack.append(self._root if reference == "#" else self._root["$defs"][name])
        return [*found.values()]

    def _value(self, nodes: Iterable[Any], chosen: _Chosen = frozenset()) -> Node:
        parts = self._parts(nodes)
        key = tuple(id(part) for part in parts if part.keys() - {"$ref", "$defs"}), chosen
        is_large = any(
            part.keys() & _NESTING_KEYWORDS or len(part.get("enum", ())) > MAX_ALTERNATIVES
            for part in parts
        )
        if not is_large or not (key in self._seen or any("$ref" in part for part in parts)):
            self._seen.add(key)
            return self._build(parts, chosen)
        if key not in self._names:
            self._names[key] = f"#/$defs/n{len(self._pending)}"
            self._pending.append((parts, chosen))
        return {"$ref": self._names[key]}

    def _build(self, parts: list[Node], chosen: _Chosen) -> Node:
        self._count += 1
        if self._count > 4 * MAX_SUBSCHEMAS:
            raise GrammarError("its unions combine into too many alternatives; simplify it")
        unions = [(part, key) for part in parts for key in _UNIONS if key in part]
        if not (left := [(part, key) for part, key in unions if (id(part), key) not in chosen]):
            return self._merge(parts)
        part, key = left[0]
        if len(left) == 1 and not any(one.keys() - _COMBINING for one in parts):
            return {key: [self._value([option]) for option in part[key]]}
        chosen |= {(id(part), key)}
        return {key: [self._value([*parts, option], chosen) for option in part[key]]}

    def _merge(self, parts: list[Node]) -> Node:
        merged: Node = {}
        for part in parts:
            if UNRESOLVED in part or part.get("enum") == []:
                return {"enum": []}
            for key, value in part.items():
                if key in _COMBINING or key in _OF_MEMBERS:
                    continue
                if key == "format" and not is_string_format(value):
                    continue
                if key == "type" and key in merged:
                    if not (shared := _shared_types(merged[key], value)):
                        return {"enum": []}
                    merged[key] = shared if len(shared) > 1 else shared[0]
                elif key not in merged:
                    merged |= self._copy(key, value)
                elif merged[key] != value:
                    merged.setdefault("allOf", []).append(self._copy(key, value))
        return merged | self._items(parts) | self._members(parts, merged)

    def _copy(self, key: str, value: Any) -> Node:
        """Copy one keyword, with the references in its subschemas leading to the new `$defs`."""
        return map_children({key: value}, lambda child: self._value([child]))

    def _items(self, parts: list[Node]) -> Node:
        def at(part: Node, index: int) -> Any:
            prefix = part.get("prefixItems", ())
            return prefix[index] if index < len(prefix) else part.get("items", True)

        merged: Node = {}
        if count := max((len(part.get("prefixItems", ())) for part in parts), default=0):
            merged["prefixItems"] = [self._value(at(p, n) for p in parts) for n in range(count)]
        if rest := [part["items"] for part in parts if "items" in part]:
            merged["items"] = False if False in rest else self._value(rest)
        return merged

    def _members(self, parts: list[Node], merged: Node) -> Node:
        names = dict.fromkeys(name for part in parts for name in part.get("properties", ()))
        required = dict.fromkeys(name for part in parts for name in part.get("required", ()))
        members: Node = {"required": [*required]} if required else {}
        if names:
            names |= required
            names |= dict.fromkeys(name for part in parts for name in self._conditional_names(part))
            unevaluated = [
                (part["unevaluatedProperties"], self._parts([part]))
                for part in parts
                if "unevaluatedProperties" in part
            ]
            members["properties"] = {
                name: self._value(
                    [schema for part in parts for schema in _schemas_of(name, part)]
                    + [rest for rest, seen in unevaluated if not _is_evaluated(name, seen)]
                )
                for name in names
            }
        patterns: dict[str, list[Any]] = {}
        for part in parts:
            for pattern, child in part.get("patternProperties", {}).items():
                patterns.setdefault(pattern, []).append(child)
        if patterns:
            members["patternProperties"] = {key: self._value(of) for key, of in patterns.items()}
        others = [part["additionalProperties"] for part in parts if "additionalProperties" in part]
        others = others or [
            p["unevaluatedProperties"] for p in parts if "unevaluatedProperties" in p
        ]
        needs_others = merged.keys() & {"enum", "const", "propertyNames"} or (
            merged.get("minProperties", 0) > len(names) and not patterns
        )
        if False in others or (names and not others and not needs_others):
            members["additionalProperties"] = False
        elif others:
            members["additionalProperties"] = self._value(others)
        return members

    def _conditional_names(self, node: Node) -> Iterator[str]:
        """Yield the keys that a node lists only under a condition, which no engine enforces."""
        seen, pending = {id(node)}, [node]
        for part in pending:  # The list grows meanwhile.
            below = [part[key] for key in ("if", "then", "else") if key in part]
            for key in ("dependentRequired", "dependentSchemas", "dependencies"):
                for name, needed in part.get(key, {}).items():
                    yield name
                    if isinstance(needed, list):
                        yield from needed
                    else:
                        below.append(needed)
            if part is not node:
                yield from [*part.get("properties", ()), *part.get("required", ())]
                below += [option for key in _UNIONS for option in part.get(key, ())]
            new = [one for one in self._parts(below) if id(one) not in seen]
            seen.update(map(id, new))
            pending += new


def _schemas_of(name: str, part: Node) -> list[Any]:
    """Return the schemas that one part of an object sets for a key."""
    found = [part["properties"][name]] if name in part.get("properties", ()) else []
    patterns = part.get("patternProperties", {})
    found += [child for pattern, child in patterns.items() if regex.search(pattern, name)]
    return found or ([part["additionalProperties"]] if "additionalProperties" in part else [])


def _is_evaluated(name: str, parts: list[Node]) -> bool:
    """Whether the first part's `unevaluatedProperties` may spare a key. The rest lie inside it."""
    return any(part.keys() & _CONDITIONAL or _schemas_of(name, part) for part in parts) or any(
        "unevaluatedProperties" in part for part in parts[1:]
    )


def _shared_types(first: str | list[str], second: str | list[str]) -> list[str]:
    one, other = ([kinds] if isinstance(kinds, str) else kinds for kinds in (first, second))
    shared = [kind for kind in one if kind in other]
    if "number" not in shared and all({"integer", "number"} & {*kinds} for kinds in (one, other)):
        shared.append("integer")
    return [*dict.fromkeys(shared)]
