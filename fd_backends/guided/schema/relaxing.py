"""Widening a schema, as little as possible, until llguidance takes it. Validation does the rest.

llguidance seldom says where a schema troubles it. So keywords are given up wherever they stand
until the schema compiles, and then each one is put back that was not to blame.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Final, NamedTuple

from fd_backends.guided.grammar import GrammarError, UnsatisfiableError
from fd_backends.guided.schema.dialects import Node
from fd_backends.guided.schema.graph import Schema
from fd_backends.guided.schema.patterns import to_rust
from fd_backends.guided.schema.tightening import name_keys_by_pattern, tighten_for_guidance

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
# Putting keywords back takes a compilation for each try. Together they may read so much schema.
_MAX_TRIED_CHARACTERS: Final = 4 << 20


class _Edit(NamedTuple):
    """Giving up one keyword of one node, which is known by its place in `Schema.nodes`."""

    place: int
    keyword: str
    action: Callable[[Node, str], None]


def relax(source: str, try_compile: Callable[[Any], object]) -> tuple[Any, list[str]]:
    """Return a schema that `try_compile` takes, and the keywords that it no longer enforces."""
    return _Relaxer(Schema(source), try_compile).run()


class _Relaxer:
    """Searches for the fewest edits with which a schema compiles."""

    def __init__(self, schema: Schema, try_compile: Callable[[Any], object]) -> None:
        self._schema, self._try_compile = schema, try_compile
        for node in schema.nodes:
            if "pattern" in node:
                node["pattern"] = to_rust(node["pattern"])
        for node in schema.nodes:
            name_keys_by_pattern(node, schema.target)
        self._originals = [dict(node) for node in schema.nodes]
        self._needed: list[_Edit] = []
        self._tries_left = max(_MAX_TRIED_CHARACTERS // len(schema.source), 4)

    def run(self) -> tuple[Any, list[str]]:
        """Do the work of `relax`."""
        guesses: list[_Edit] = []
        while error := self._error_with(guesses):
            message = str(error)
            self._apply(guesses)
            if message.startswith("Unsatisfiable schema"):  # llguidance has no error codes.
                if not self._inline_impossible(message):
                    raise UnsatisfiableError(message.partition(":")[2].lstrip()) from error
            elif edits := self._certain_remedies(message):
                self._needed += edits
            elif edits := next(filter(None, self._possible_remedies(message)), []):
                guesses += edits
            else:
                raise error
        guesses = self._put_back(guesses)
        self._apply(guesses, tighten=True)
        return self._schema.root, sorted({edit.keyword for edit in (*self._needed, *guesses)})

    def _apply(self, guesses: list[_Edit], *, tighten: bool = False) -> None:
        """Set the schema's nodes to the originals, changed by the needed edits and by these."""
        nodes = self._schema.nodes
        for node, original in zip(nodes, self._originals, strict=True):
            node.clear()
            node.update(original)
        for place, keyword, action in (*self._needed, *guesses):
            if keyword in nodes[place]:
                action(nodes[place], keyword)
        for node in nodes if tighten else ():
            tighten_for_guidance(node)

    def _error_with(self, guesses: list[_Edit]) -> GrammarError | None:
        self._apply(guesses, tighten=True)
        try:
            self._try_compile(self._schema.root)
        except GrammarError as error:
            return error
        return None

    def _put_back(self, guesses: list[_Edit]) -> list[_Edit]:
        """Return the guesses that the schema cannot do without, which are found by halving."""
        suspects = [guesses[: len(guesses) // 2], guesses[len(guesses) // 2 :]]
        while suspects and self._tries_left:
            if not (part := suspects.pop()):
                continue
            self._tries_left -= 1
            undone = set(part)
            rest = [edit for edit in guesses if edit not in undone]
            if not self._error_with(rest):
                guesses = rest
            elif len(part) > 1:
                suspects += [part[: len(part) // 2], part[len(part) // 2 :]]
        return guesses

    def _inline_impossible(self, error: str) -> bool:
        """llguidance refuses an unsatisfiable definition even if only an optional part uses it."""
        found = re.search(r"while processing \S*(#/\$defs/n\d+)", error)
        users = [node for node in self._originals if found and node.get("$ref") == found[1]]
        for node in users:
            del node["$ref"]
            node["enum"] = []
        return bool(users)

    def _edits(
        self,
        keywords: Iterable[str],
        where: Callable[[Node], object] = lambda node: True,
        action: Callable[[Node, str], None] | None = None,
    ) -> list[_Edit]:
        return [
            _Edit(place, keyword, action or _drop)
            for keyword in keywords
            for place, node in enumerate(self._schema.nodes)
            if keyword in node and where(node)
        ]

    def _certain_remedies(self, error: str) -> list[_Edit]:
        """The edits for keywords that llguidance takes nowhere."""
        if found := re.search(r"Unimplemented keys: (\[.*?\])", error):
            return self._edits(json.loads(found[1]))
        if found := re.search(r"Unknown format: (.*)", error):
            return self._edits(["format"], lambda node: node["format"] == found[1])
        if "regex" in error and "patternPropert" not in error:
            return self._edits(["pattern"], lambda node: not self._compiles(node["pattern"]))
        return []

    def _possible_remedies(self, error: str) -> Iterator[list[_Edit]]:
        if "oneOf" in error:
            yield self._edits(["oneOf"], action=_loosen_one_of)
        if "min/maxProperties" in error:
            yield self._edits(["minProperties", "maxProperties"])
        if "circular references" in error:
            yield self._edits(_BESIDE_A_REF, lambda node: "$ref" in node)
            yield self._edits(["allOf"], _first_reference, _keep_first_of_all)
        for keywords in _LAST_RESORTS:
            yield self._edits(keywords)

    def _compiles(self, pattern: str) -> bool:
        with contextlib.suppress(GrammarError):
            self._try_compile({"type": "string", "pattern": pattern})
            return True
        return False


def _drop(node: Node, keyword: str) -> None:
    """Remove a keyword. The keys that it covered must stay allowed, with the values they had."""
    value = node.pop(keyword)
    if keyword in ("properties", "patternProperties") and "additionalProperties" in node:
        others = [node["additionalProperties"]] if node["additionalProperties"] is not False else []
        if options := [*value.values(), *others]:
            node["additionalProperties"] = {"anyOf": options}


def _loosen_one_of(node: Node, keyword: str) -> None:
    options = node.pop(keyword)
    if "anyOf" in node:
        node["allOf"] = [*node.get("allOf", ()), {"anyOf": options}]
    else:
        node["anyOf"] = options


def _first_reference(node: Node) -> str | None:
    parts = node["allOf"]
    return next((part["$ref"] for part in parts if isinstance(part, dict) and "$ref" in part), None)


def _keep_first_of_all(node: Node, keyword: str) -> None:
    reference = _first_reference(node)
    for key in _BESIDE_A_REF:
        node.pop(key, None)
    node["$ref"] = reference
