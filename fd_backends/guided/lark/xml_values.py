"""Writes the Lark rules for arguments that are XML elements, in which strings have no quotes.

llguidance's lexer is greedy and never goes back, so a string is one terminal with the tag that
closes it. That terminal also takes the "<" of the next tag, since a closing tag that no other tag
follows is part of the string. `tool_calls.xml_arguments` reads what these rules allow.
"""

from __future__ import annotations

import json
from typing import Any

from fd_backends.guided.lark.calls import literal, terminal
from fd_backends.guided.lark.json_values import (
    JsonRules,
    Spelling,
    constraints_of,
    schema_of_value,
)
from fd_backends.guided.schema.dialects import Node
from fd_backends.tool_calls.formats import GAP, XmlStyle


class XmlRules:
    """Adds the rules for XML arguments to those for JSON values."""

    def __init__(self, rules: JsonRules, style: XmlStyle) -> None:
        self._rules, self._style = rules, style
        self._closing = rules.terminal(terminal((style.after_value, GAP, "<")))
        self._padding = f"{literal(style.padding)}?" if style.padding else ""
        before = literal(style.before_key.removeprefix("<"))
        after = terminal(
            (style.after_key, GAP, style.before_value) if style.before_value else (style.after_key,)
        )
        self._spelling = Spelling(
            separator="",
            key=lambda name: rules.terminal(f"{before} {literal(name)} {after}"),
            other_key=lambda text: rules.terminal(rf"{before} (({text}) & /[^<>\n]+/) {after}"),
            value=self._value,
        )

    def arguments(self, root: Node) -> str | None:
        """Return the expression for the elements, without the first "<" and with the next one."""
        options: list[str | None] = []
        for node in self._rules.options(root):
            objects = [schema_of_value(v) for v in node.get("enum", ()) if isinstance(v, dict)]
            for one in [node] if node.get("type") == "object" else objects:
                members, may_be_empty = self._rules.members(one, self._spelling)
                options += [members, '""' * may_be_empty]
        return self._rules.rule(options)

    def _value(self, schema: Any) -> str | None:
        rules, strings, words, others = self._rules, list[str](), list[str](), list[Node]()
        for node in rules.options(schema):
            if node.get("type") == "string":
                strings.append(rules.unquoted_string(node))
                continue
            values = {"null": [None], "boolean": [True, False]}.get(node.get("type", ""))
            if (values := node.get("enum", values)) is None:
                others.append(node)
                continue
            for value in values:
                if isinstance(value, dict | list):
                    others.append(schema_of_value(value))
                else:  # The two differ for true, false and null, which Python spells its own way.
                    spellings = [str(value), *[json.dumps(value)] * (not isinstance(value, str))]
                    words += map(literal, dict.fromkeys(spellings))
        if strings:  # The lexer would stay in the string, so the other values join its terminal.
            words += [self._beside_strings(node, "ANY" in strings) for node in others]
            return self._text([*strings, *words])
        options = [self._text(words)] if words else []
        if nested := rules.rule(map(rules.option, others)):
            options.append(f"{self._padding} {nested} {self._padding} {self._closing}")
        if words and nested and self._padding:
            # The padding is then a terminal of its own in both, so that the lexer ends it.
            ending = f"{self._padding} {self._closing}"
            options[0] = f"{self._padding} {rules.terminal(' | '.join(words))} {ending}"
        return rules.rule(options)

    def _beside_strings(self, node: Node, allows_any_string: bool) -> str:
        """Return a terminal for a type's values. What breaks their schema is read as a string."""
        kind = node["type"]
        if not allows_any_string and (kind in ("array", "object") or constraints_of(node)):
            self._rules.unenforced |= node.keys() - {"$defs", "type"} or {"type"}
        return str({"array": '"[" ANY "]"', "object": '"{" ANY "}"'}.get(kind, kind.upper()))

    def _text(self, options: list[str]) -> str:
        """Return the terminal for these texts with their padding, up to the next tag's "<"."""
        rules, text = self._rules, self._rules.terminal(" | ".join(options))
        if self._style.padding and "ANY" not in options:
            # The padding may be left out, unless the reader would then take some of the value.
            padding = literal(self._style.padding)
            text = rules.terminal(f"{padding} {text} | {text} & ~({padding} ANY)")
            text = rules.terminal(f"{text} {padding} | {text} & ~(ANY {padding})")
        return rules.terminal(f"({text} {self._closing}) & ~(ANY {self._closing} /(?s:.+)/)")
