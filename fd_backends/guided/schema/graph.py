"""A JSON schema in its plain form, as a graph that is checked before any engine sees it."""

from __future__ import annotations

import json
from typing import Any, Final

import jsonschema
import regex

from fd_backends.guided.grammar import GrammarError, UnsatisfiableError
from fd_backends.guided.params import MAX_ENTRIES
from fd_backends.guided.schema.closing import close_objects
from fd_backends.guided.schema.dialects import Node, map_children, to_plain
from fd_backends.guided.schema.keywords import unwrap
from fd_backends.guided.schema.simplifying import simplify

MAX_REF_CHAIN: Final = 128


def _children(node: Node) -> list[Node]:
    found: list[Node] = []
    map_children(node, found.append)
    return found


def _without_subschemas(held: Any) -> Any:
    """Keep only the entries that may be malformed. The metaschema is slow even over `{}`."""
    if isinstance(held, dict):
        return {name: child for name, child in held.items() if child != {}}
    if isinstance(held, list) and all(child == {} for child in held):
        return held[:1]
    return held


class Schema:
    """Parses a JSON schema into its plain form, and checks it before an engine sees it.

    The constructor raises `GrammarError` if the schema is malformed, unsatisfiable or past a limit.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        given = unwrap(json.loads(source))
        if not isinstance(given, dict | bool):
            raise GrammarError(f"a schema must be a JSON object, not {source:.40}")
        self.root, self.unresolved, self.ignored = to_plain(
            given if isinstance(given, dict) else {"allOf": [given]}
        )
        self.nodes: list[Node] = []
        """Children first."""
        self._walk()
        self._check_nodes()
        self._check_satisfiable()
        self._simplify()
        self.for_validation = self.root
        """Allows exactly what the given schema does. `root` is for the engines, and allows less."""
        self.root, self.nodes = close_objects(self.root), []
        self._walk()
        self._simplify()
        self._check_satisfiable()

    def _simplify(self) -> None:
        for node in self.nodes:
            simplify(node, self.target)
        self.nodes = []
        self._walk()  # Some nodes are no longer part of the schema.
        if "$defs" in self.root:
            used = {id(node) for node in self.nodes}
            self.root["$defs"] = {k: v for k, v in self.root["$defs"].items() if id(v) in used}
        for node in self.nodes:  # Engines can enforce `anyOf`, which here means the same.
            if "oneOf" in node and "anyOf" not in node and self._is_tagged_union(node["oneOf"]):
                node["anyOf"] = node.pop("oneOf")

    def target(self, node: Node) -> Any:
        """Return what the node's `$ref` points to, or True if it has none."""
        if (reference := node.get("$ref")) is None:
            return True
        return self.root if reference == "#" else self.root["$defs"][reference.rpartition("/")[2]]

    def _is_tagged_union(self, options: list[Any]) -> bool:
        """Whether all are objects that need one key, each with strings of its own for it."""

        def tags(option: Any) -> dict[str, list[str]]:
            if isinstance(option, dict) and "$ref" in option:
                option = self.target(option)
            if not isinstance(option, dict) or option.get("type") != "object":
                return {}
            fields = {
                name: option.get("properties", {}).get(name) for name in option.get("required", ())
            }
            values = {
                name: [field["const"]] if "const" in field else field.get("enum")
                for name, field in fields.items()
                if isinstance(field, dict)
            }
            return {
                name: found
                for name, found in values.items()
                if found and all(isinstance(value, str) for value in found)
            }

        each = [tags(option) for option in options]
        shared = (
            [value for one in each for value in one[name]]
            for name in each[0]
            if all(name in one for one in each)
        )
        return any(len(set(values)) == len(values) for values in shared)

    def _walk(self) -> None:
        """Without recursion, which a long chain would overflow."""
        chains = {id(self.root): 0}  # The most `$ref`s in a row below each node.
        stack = [(self.root, [*_children(self.root), self.target(self.root)])]
        while stack:
            node, remaining = stack[-1]
            if not remaining:
                linked = chains.get(id(self.target(node)), 0) + ("$ref" in node)
                chains[id(node)] = max([linked, *(chains[id(below)] for below in _children(node))])
                self.nodes.append(stack.pop()[0])
            elif (child := remaining.pop()) is not True and id(child) not in chains:
                chains[id(child)] = 0
                stack.append((child, [*_children(child), self.target(child)]))
        if (longest := chains[id(self.root)]) > MAX_REF_CHAIN:
            raise GrammarError(
                f"it has a chain of {longest:,} $refs, and the limit is {MAX_REF_CHAIN}"
            )

    def _check_nodes(self) -> None:
        """Each distinct node alone: the library's recursion would overflow within our limits."""
        checker, seen = (
            jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA),
            set(),
        )
        for node in self.nodes:
            shallow = map_children(node, lambda _: {})
            for key in ("$defs", "$ref", "const"):
                shallow.pop(key, None)
            for key in shallow.keys() & {"anyOf", "oneOf", "properties"}:
                shallow[key] = _without_subschemas(shallow[key])
            if isinstance(values := shallow.get("enum"), list):
                if len(values) > MAX_ENTRIES:
                    raise GrammarError(
                        f"an enum has {len(values):,} entries, and the limit is {MAX_ENTRIES:,}"
                    )
                del shallow["enum"]
            if (key := json.dumps(shallow)) in seen:
                continue
            seen.add(key)
            if error := jsonschema.exceptions.best_match(checker.iter_errors(shallow)):
                place = "/".join(map(str, error.absolute_path))
                raise GrammarError(f"it is not a valid JSON schema: in `{place}`, {error.message}")
            for pattern in [node.get("pattern", ""), *node.get("patternProperties", ())]:
                try:
                    regex.compile(pattern)
                except (regex.error, RecursionError) as problem:
                    raise GrammarError(f"the pattern {pattern!r} is malformed: {problem}") from None

    def _check_satisfiable(self) -> None:
        """Finds the need for an endless or impossible value. The engines find clashing bounds."""
        possible = {id(True)}

        def has_value(node: Node) -> bool:
            needed = [self.target(node), *node.get("allOf", ())]
            if node.get("type") == "object":
                needed += [
                    node.get("properties", {}).get(name, True) for name in node.get("required", ())
                ]
            if (
                node.get("type") == "array"
                and node.get("minItems")
                and isinstance(node.get("items"), dict)
                and "prefixItems" not in node
            ):
                needed.append(node["items"])
            return (
                node.get("enum") != []
                and node.get("not") not in ({}, True)
                and all(id(child) in possible for child in needed)
                and all(
                    any(id(child) in possible for child in node.get(key, [True]))
                    for key in ("anyOf", "oneOf")
                )
            )

        while id(self.root) not in possible:
            count = len(possible)
            for node in self.nodes:
                if id(node) not in possible and has_value(node):
                    possible.add(id(node))
            if len(possible) == count:
                cause = (
                    f"it needs the $ref {self.unresolved[0]!r}, "
                    "and other documents are never fetched"
                    if self.unresolved
                    else "no finite JSON value fits it"
                )
                raise UnsatisfiableError(cause)
