"""A JSON schema as the graph of subschemas that its root reaches, checked before it is compiled."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any, Final

import jsonschema
import referencing.exceptions
import referencing.jsonschema
import regex

from fd_backends.guided.grammar import UNSATISFIABLE, GrammarError
from fd_backends.guided.params import MAX_ENTRIES

MAX_REF_CHAIN: Final = 128
MAX_SUBSCHEMAS: Final = 30_000

Node = dict[str, Any]

_DIALECTS: Final = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)
_HOLD_BY_NAME: Final = {"properties", "patternProperties", "dependentSchemas", "dependencies"}
_HOLD: Final = {
    "items", "prefixItems", "additionalItems", "unevaluatedItems", "contains",
    "additionalProperties",
    "unevaluatedProperties", "propertyNames", "allOf", "anyOf", "oneOf", "not", "if", "then",
    "else",
}  # fmt: skip


def _map_children(node: Node, change: Callable[[Node], Any]) -> Node:
    def one(value: Any) -> Any:
        return change(value) if isinstance(value, dict) else value

    def field(key: str, value: Any) -> Any:
        if key in _HOLD_BY_NAME and isinstance(value, dict):
            return {name: one(child) for name, child in value.items()}
        if key in _HOLD:
            return [one(child) for child in value] if isinstance(value, list) else one(value)
        return value

    return {key: field(key, value) for key, value in node.items()}


def _children(node: Node) -> list[Node]:
    found: list[Node] = []
    _map_children(node, found.append)
    return found


class Schema:
    """Raises `GrammarError` if it is malformed, unsatisfiable or past a limit.

    Without a known `$schema` it is read in the newest draft under which it is well formed.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        self.root: Any = json.loads(source)
        if not isinstance(self.root, dict | bool):
            raise GrammarError(f"a schema must be a JSON object, not {source:.40}")
        if isinstance(self.root, bool):
            self.root = {} if self.root else {"enum": []}
        errors = []
        for dialect in self._candidate_dialects():
            self.dialect = dialect
            try:
                self._walk()
                self._check_nodes()
                break
            except GrammarError as error:
                errors.append(error)
        else:
            raise errors[0]
        self._check_satisfiable()

    def target(self, node: Node) -> Any:
        """What the node's `$ref` points to; True if it has none."""
        return self._targets.get(id(node), True)

    def _candidate_dialects(self) -> tuple[Any, ...]:
        unknown: Any = None
        if isinstance(self.root.get("$schema"), str) and (
            named := jsonschema.validators.validator_for(self.root, default=unknown)
        ):
            return (named,)
        return _DIALECTS

    def _walk(self) -> None:
        """Fill `nodes`, children first, without recursion."""
        spec = referencing.jsonschema.specification_with(
            self.dialect.ID_OF(self.dialect.META_SCHEMA)
        )
        self.nodes: list[Node] = []
        self._targets: dict[int, Any] = {}

        def edges(node: Node, resolver: Any) -> Iterator[tuple[Any, Any]]:
            for child in _children(node):
                yield child, resolver.in_subresource(spec.create_resource(child))
            if "$ref" in node:
                try:
                    found = resolver.lookup(node["$ref"])
                except referencing.exceptions.Unresolvable:
                    raise GrammarError(
                        f"$ref {node['$ref']!r} points to nothing in the schema, "
                        "and remote ones are never fetched"
                    ) from None
                if not isinstance(found.contents, dict | bool):
                    raise GrammarError(
                        f"$ref {node['$ref']!r} points to something that is not a schema"
                    )
                self._targets[id(node)] = found.contents
                yield found.contents, found.resolver

        chains = {id(self.root): 0}  # The most `$ref`s in a row below each node.
        try:
            resolver: Any = referencing.Registry[Any]().resolver_with_root(
                spec.create_resource(self.root)
            )
            stack = [(self.root, edges(self.root, resolver))]
            while stack:
                node, remaining = stack[-1]
                child, resolver = next(remaining, (None, None))
                if child is None:
                    linked = chains.get(id(self.target(node)), 0) + ("$ref" in node)
                    chains[id(node)] = max(
                        [linked, *(chains[id(below)] for below in _children(node))]
                    )
                    self.nodes.append(stack.pop()[0])
                elif isinstance(child, dict) and id(child) not in chains:
                    chains[id(child)] = 0
                    stack.append((child, edges(child, resolver)))
        except (AttributeError, TypeError, ValueError) as error:
            raise GrammarError(f"an $id, $ref or subschema is malformed: {error}") from error
        if chains[id(self.root)] > MAX_REF_CHAIN:
            raise GrammarError(
                f"it has a chain of {chains[id(self.root)]:,} $refs, "
                f"and the limit is {MAX_REF_CHAIN}"
            )
        if len(self.nodes) > MAX_SUBSCHEMAS:
            raise GrammarError(
                f"it has {len(self.nodes):,} subschemas, and the limit is {MAX_SUBSCHEMAS:,}"
            )

    def _check_nodes(self) -> None:
        """Each distinct node alone: the library's recursion would overflow within our limits."""
        checker, seen = self.dialect(self.dialect.META_SCHEMA), set()
        for node in self.nodes:
            shallow = _map_children(node, lambda _: {})
            for key in (
                "$defs",
                "definitions",
                "title",
                "description",
                "default",
                "examples",
                "const",
            ):
                shallow.pop(key, None)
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
                raise GrammarError(
                    "it is not a valid JSON schema: in "
                    f"`{'/'.join(map(str, error.absolute_path))}`, {error.message}"
                )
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
            if node.get("type") == "object" and isinstance(node.get("required"), list):
                needed += [node.get("properties", {}).get(name, True) for name in node["required"]]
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
                raise GrammarError(f"{UNSATISFIABLE}: no finite JSON value fits it")
