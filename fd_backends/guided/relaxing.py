"""Widening a schema, as little as possible, until llguidance takes it. Validation does the rest."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final

from fd_backends.guided.dialects import Node
from fd_backends.guided.grammar import GrammarError, UnsatisfiableError
from fd_backends.guided.patterns import to_rust
from fd_backends.guided.schema import Schema

# What to give up, in this order, after an error that names no keyword.
_LAST_RESORTS: Final = (
    ("multipleOf",),
    ("patternProperties",),
    ("maxLength", "maxItems"),
    ("pattern", "format"),
    ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "minItems"),
)
_BESIDE_A_REF: Final = (
    "type", "properties", "required", "additionalProperties", "items", "enum", "allOf", "anyOf",
    "oneOf",
)  # fmt: skip


def relax(source: str, try_compile: Callable[[Any], object]) -> tuple[Any, list[str]]:
    """Return a schema that `try_compile` takes, and the keywords that it no longer enforces."""
    schema, dropped = Schema(source), set[str]()
    for node in schema.nodes:
        if "pattern" in node:
            node["pattern"] = to_rust(node["pattern"])
    while True:
        try:
            try_compile(schema.root)
            return schema.root, sorted(dropped)
        except GrammarError as error:
            if str(error).startswith("Unsatisfiable schema"):  # llguidance has no error codes.
                if _inline_impossible(schema, str(error)):
                    continue
                raise UnsatisfiableError(str(error).partition(":")[2].lstrip()) from error
            if not (
                keywords := next(filter(None, _remedies(schema, str(error), try_compile)), None)
            ):
                raise
            dropped |= keywords


def _inline_impossible(schema: Schema, error: str) -> bool:
    """llguidance refuses an unsatisfiable definition even where only an optional part uses it."""
    found = re.search(r"while processing \S*(#/\$defs/n\d+)", error)
    users = [node for node in schema.nodes if found and node.get("$ref") == found[1]]
    for node in users:
        del node["$ref"]
        node["enum"] = []
    return bool(users)


def _remedies(
    schema: Schema, error: str, try_compile: Callable[[Any], object]
) -> Iterator[set[str]]:
    """Each step changes the schema, and yields the keywords that it has weakened."""
    nodes = schema.nodes
    if found := re.search(r"Unimplemented keys: (\[.*?\])", error):
        yield _drop(nodes, json.loads(found[1]))
    if found := re.search(r"Unknown format: (.*)", error):
        yield _drop([node for node in nodes if node.get("format") == found[1]], ["format"])
    if "oneOf" in error:
        yield {_loosen_one_of(node) for node in nodes if "oneOf" in node}
    if "min/maxProperties" in error:
        loose = [
            node
            for node in nodes
            if set(node.get("properties", ())) - set(node.get("required", ()))
        ]
        yield _drop(loose, ["minProperties", "maxProperties"]) or _drop(
            nodes, ["minProperties", "maxProperties"]
        )
    if "circular references" in error:
        yield _drop([node for node in nodes if "$ref" in node], _BESIDE_A_REF)
        yield {
            _keep_first_of_all(node)
            for node in nodes
            if any("$ref" in part for part in node.get("allOf", ()) if isinstance(part, dict))
        }
    if "regex" in error and "patternPropert" not in error:
        yield _drop(
            [
                node
                for node in nodes
                if "pattern" in node and not _compiles(node["pattern"], try_compile)
            ],
            ["pattern"],
        )
    for keywords in _LAST_RESORTS:
        yield _drop(nodes, keywords)


def _drop(nodes: Iterable[Node], keywords: Iterable[str]) -> set[str]:
    dropped = set()
    for node in nodes:
        for keyword in node.keys() & keywords:
            del node[keyword]
            dropped.add(keyword)
            if keyword == "patternProperties":  # The keys that it matched must stay allowed.
                node.pop("additionalProperties", None)
    return dropped


def _loosen_one_of(node: Node) -> str:
    options = node.pop("oneOf")
    if "anyOf" in node:
        node.setdefault("allOf", []).append({"anyOf": options})
    else:
        node["anyOf"] = options
    return "oneOf"


def _keep_first_of_all(node: Node) -> str:
    reference = next(
        part["$ref"] for part in node["allOf"] if isinstance(part, dict) and "$ref" in part
    )
    _drop([node], _BESIDE_A_REF)
    node["$ref"] = reference
    return "allOf"


def _compiles(pattern: str, try_compile: Callable[[Any], object]) -> bool:
    with contextlib.suppress(GrammarError):
        try_compile({"type": "string", "pattern": pattern})
        return True
    return False
