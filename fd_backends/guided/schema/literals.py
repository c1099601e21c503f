"""Long lists of strings for xgrammar, written as a trie in EBNF.

xgrammar follows each alternative of a rule by itself, so that with thousands of them one mask takes
seconds. In a trie, only the alternatives for the next character are alive.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable
from typing import Any, Final

from fd_backends.guided.schema.dialects import Node, map_subschemas

MAX_ALTERNATIVES: Final = 100
"""A longer list of values becomes a trie."""


def trie(name: str, texts: Iterable[str]) -> str:
    """Return EBNF rules, the first of which has this name and matches exactly these texts."""
    rules, pending = [], [(name, sorted(set(texts)))]
    for rule, endings in pending:  # The list grows meanwhile.
        options = []
        for _, found in itertools.groupby(endings, key=lambda text: text[:1]):
            shared = os.path.commonprefix(group := list(found))  # noqa: RUF071  Not paths.
            options.append(json.dumps(shared, ensure_ascii=False))
            if len(group) > 1:
                pending.append((f"{name}_{len(pending)}", [text[len(shared) :] for text in group]))
                options[-1] += f" {pending[-1][0]}"
        rules.append(f"{rule} ::= {' | '.join(options)}\n")
    return "".join(rules)


class LongEnums:
    """Takes long enums out of schemas, and puts them into the schemas' grammar as tries."""

    def __init__(self) -> None:
        self.values: dict[str, list[Any]] = {}
        """Each enum that has been taken out, by the string that stands in its place."""

    def take_out(self, schema: Node) -> Node:
        """Return a copy of a plain schema in which one marker stands for each long enum."""
        return map_subschemas(schema, self._mark)

    def _mark(self, node: Node) -> Node:
        has_other_keywords = node.keys() - {"enum", "type", "$defs"}
        if len(node.get("enum", ())) <= MAX_ALTERNATIVES or has_other_keywords:
            return node
        marker = f"fd_long_enum_{len(self.values)}_values"
        self.values[marker] = node["enum"]
        return {key: node[key] for key in node.keys() & {"$defs"}} | {"const": marker}

    def put_back(self, ebnf: str) -> str | None:
        """Return the grammar with a trie for each marker, or None if one cannot be replaced."""
        rules: list[str] = []
        for marker, values in self.values.items():
            as_json = [json.dumps(v, ensure_ascii=False, separators=(",", ":")) for v in values]
            # In the XML styles of a structural tag, a string is written without quotes.
            bare = [v if isinstance(v, str) else t for v, t in zip(values, as_json, strict=True)]
            for literal, texts in ((f'"\\"{marker}\\""', as_json), (f'"{marker}"', bare)):
                if literal in ebnf:
                    name = f"long_enum_{len(rules)}"
                    ebnf = ebnf.replace(literal, name)
                    rules.append(trie(name, texts))
        return None if any(marker in ebnf for marker in self.values) else ebnf + "".join(rules)
