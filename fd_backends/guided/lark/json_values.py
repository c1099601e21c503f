"""Writes the Lark rules for the JSON values of a tool call.

Both engines' own rules for JSON fix the order of an object's keys, so a key that the model writes
too late is lost. These rules note in a rule's parameter which keys have been written. Only strings
and numbers with constraints are left to llguidance's `%json`.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final

from llguidance import regex_to_lark

from fd_backends.guided.grammar import GrammarError, UnsatisfiableError
from fd_backends.guided.lark.calls import literal
from fd_backends.guided.schema.dialects import Node
from fd_backends.guided.schema.graph import Schema
from fd_backends.guided.schema.patterns import to_whole_match
from fd_backends.guided.schema.string_formats import PATTERNS
from fd_backends.guided.schema.tightening import name_keys_by_pattern
from fd_backends.guided.schema.validation import fitting

_BOUNDS: Final = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
KEYWORDS: Final = {
    "null": (),
    "boolean": (),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": ("minLength", "maxLength", "pattern", "format"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "patternProperties", "additionalProperties", "required"),
}
"""The keywords that these rules enforce, for each type."""
_ENFORCED: Final = {"$defs", "type", "allOf", *(key for keys in KEYWORDS.values() for key in keys)}
_PARAMETER_BITS: Final = 64
_SURROGATES: Final = r"[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_CODE: Final = rf"[0-9a-cefA-CEF][0-9a-fA-F]{{3}}|[dD][0-7][0-9a-fA-F]{{2}}|{_SURROGATES}"
_TERMINALS: Final = (
    r"ANY: /(?s:.*)/",
    rf'STRING: /"([^"\\\x00-\x1F]|\\(["\\\/bfnrt]|u({_CODE})))*"/',
    r"INTEGER: /-?(0|[1-9][0-9]*)/",
    r"NUMBER: INTEGER /(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
)

Scalar = Callable[[Node], tuple[str, list[str]]]
"""Gives the `%json` expression for a string or a number, and the keywords that it leaves out."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Spelling:
    """Says how the members of an object are written. Each function returns Lark."""

    separator: str
    key: Callable[[str], str]
    """For a listed key."""
    other_key: Callable[[str], str]
    """For the keys whose text matches a terminal."""
    value: Callable[[Any], str | None]
    """For what follows a key, or None if no value fits the schema."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Notation:
    """Says how values with JSON's structure are written: as JSON itself, or in a family's way."""

    members: Spelling
    any_value: str
    """The rule for a value that has no constraints."""
    spellings: Callable[[Any], list[str]]
    """The texts that stand for one string, number, boolean or null."""
    string: Callable[[Node], str] | None = None
    """Gives the expression for a schema's strings, if they are not JSON's."""


class JsonRules:
    """Collects the rules for the values of several schemas, in `lines`.

    `check` compiles a Lark grammar, and raises `GrammarError` if it cannot.
    """

    def __init__(self, max_whitespace: int, scalar: Scalar, check: Callable[[str], object]) -> None:
        self.lines = [*_TERMINALS, rf"WS: /[ \t\r\n]{{1,{max_whitespace}}}/"]
        self.unenforced: set[str] = set()
        """The keywords that the rules let a reply break."""
        self._scalar, self._check = scalar, check
        self._names: dict[str, str] = {}
        self._scalars: dict[str, str | None] = {}
        self._references: dict[str, str] = {}
        self._pending: list[tuple[str, Node]] = []
        self._schema: Schema
        self._in_order = False
        members = Spelling(
            separator='WS? "," WS?',
            key=lambda name: literal(_dumps(name)),
            other_key=self._other_key,
            value=lambda node: (value := self.value(node)) and f'WS? ":" WS? {value}',
        )
        self._json = Notation(members=members, any_value="any", spellings=lambda v: [_dumps(v)])
        self._notation = self._json
        self.lines += [
            'any: STRING | NUMBER | "true" | "false" | "null" | any_array | any_object',
            'any_array: "[" WS? (any (WS? "," WS? any)* WS?)? "]"',
            'any_member: STRING WS? ":" WS? any',
            'any_object: "{" WS? (any_member (WS? "," WS? any_member)* WS?)? "}"',
        ]

    def write(
        self,
        schema: Schema,
        root: Callable[[Node], str | None],
        *,
        in_order: bool,
        notation: Notation | None = None,
    ) -> str:
        """Return the expression that `root` makes for a schema, and add the rules that it needs."""
        self._notation = notation or self._json
        self._schema, self._in_order, self._references = schema, in_order, {}
        if (expression := root(schema.root)) is None:
            raise UnsatisfiableError("no value fits the schema of a tool or of the reply")
        while self._pending:  # Not by recursion, which a long chain of references would overflow.
            name, node = self._pending.pop()
            if (body := self.value(node)) is None:
                raise UnsatisfiableError("no value fits one of the schema's definitions")
            self.lines.append(f"{name}: {body}")
        return expression

    def rule(self, options: Iterable[str | None]) -> str | None:
        """Return the name of a rule for any of these expressions, or None if there are none."""
        body = " | ".join(dict.fromkeys(option for option in options if option))
        return self._define("rule", body) if body else None

    def terminal(self, body: str) -> str:
        """Return the name of a terminal with this definition."""
        return self._define("TERMINAL", body)

    def _define(self, kind: str, body: str) -> str:
        if (key := f"{kind}: {body}") not in self._names:
            self._names[key] = f"{kind}_{len(self.lines)}"
            self.lines.append(f"{self._names[key]}: {body}")
        return self._names[key]

    def _other_key(self, text: str) -> str:
        # Only a key that no pattern constrains may hold an escape. `\u` could spell a listed key.
        escapes = r'|\\["\\bfnrt]' if text.startswith("ANY") else ""
        return self.terminal(rf'"\"" (({text}) & /([^"\\\x00-\x1F]{escapes})*/) "\""')

    def _reserve(self) -> str:
        """Return a name for a rule that has to be used before it is defined."""
        self.lines.append("")
        return f"rule_{len(self.lines) - 1}"

    def pattern(self, pattern: str, keyword: str) -> str:
        """Return a terminal for the texts that hold a match. It is `ANY` if llguidance refuses."""
        terminal = f"/{regex_to_lark(to_whole_match(pattern), '')}/"
        try:
            self._check(f"start: {terminal}")
        except GrammarError:
            self.unenforced.add(keyword)
            return "ANY"
        return terminal

    def options(self, node: Any) -> list[Node]:
        """Split a schema into nodes that each have one type, or an `enum` of valid values."""
        found, seen, stack = [], set(), [node]
        while stack:
            node = stack.pop()
            if node is False or id(node) in seen:
                continue
            seen.add(id(node))
            node = {} if node is True else node
            if "$ref" in node:
                stack.append(self._schema.target(node))
            elif "anyOf" in node or "oneOf" in node:
                self.unenforced |= node.keys() & {"oneOf"}
                stack += node.get("anyOf", node.get("oneOf"))[::-1]
            elif "enum" in node or "const" in node:
                values = [node["const"]] if "const" in node else node["enum"]
                found.append({"enum": fitting(values, node, self._schema.root)})
            else:
                kinds = node.get("type", [*KEYWORDS])
                found += [
                    node | {"type": k} for k in ([kinds] if isinstance(kinds, str) else kinds)
                ]
        return found

    def value(self, node: Any) -> str | None:
        """Return the expression for a schema's values, or None if it has none."""
        if node in (True, {}):
            return self._notation.any_value
        if node is False or "$ref" not in node:
            return self.rule(map(self.option, self.options(node)))
        if node["$ref"] not in self._references:
            self._references[node["$ref"]] = name = self._reserve()
            self._pending.append((name, self._schema.target(node)))
        return self._references[node["$ref"]]

    def option(self, node: Node) -> str | None:
        """Return the expression for one of `options`."""
        if "enum" in node:
            nested = [value for value in node["enum"] if isinstance(value, dict | list)]
            scalars = self._constants(v for v in node["enum"] if not isinstance(v, dict | list))
            return self.rule([scalars, *(self.option(schema_of_value(v)) for v in nested)])
        kind = node["type"]
        if kind == "object":
            members, may_be_empty = self.members(node, self._notation.members)
            return self.rule(
                [members and f'"{{" WS? {members} WS? "}}"', '"{" WS? "}"' * may_be_empty]
            )
        self.note_unenforced(node)
        if kind == "array":
            return self._array(node)
        if kind in ("null", "boolean"):
            return self._constants([None] if kind == "null" else [True, False])
        if kind == "string" and self._notation.string:
            return self._notation.string(node)
        if not (parts := constraints_of(node)):
            return str(kind.upper())
        scalar = {"type": kind, **parts[0]} | ({"allOf": parts[1:]} if parts[1:] else {})
        if (key := _dumps(scalar)) not in self._scalars:
            self._scalars[key] = self._constrained(scalar)
        return self._scalars[key]

    def _constants(self, values: Iterable[Any]) -> str | None:
        texts = [literal(text) for value in values for text in self._notation.spellings(value)]
        return self.terminal(" | ".join(texts)) if texts else None

    def unquoted_string(self, node: Node) -> str:
        """Return a terminal's body for a schema's strings, written without quotes and escapes."""
        terminals = []
        self.note_unenforced(node)
        for part in constraints_of(node):
            if part.keys() & {"minLength", "maxLength"}:
                low, high = part.get("minLength", 0), part.get("maxLength", "")
                terminals.append(f"/(?s:.{{{low},{high}}})/")
            if "pattern" in part:
                terminals.append(self.pattern(part["pattern"], "pattern"))
            if part.get("format") in PATTERNS:
                terminals.append(self.pattern(f"^({PATTERNS[part['format']]})$", "format"))
            elif "format" in part:
                self.unenforced.add("format")
        return " & ".join(terminals) or "ANY"

    def note_unenforced(self, node: Node) -> None:
        """Note the keywords of one of `options` that no rule enforces."""
        self.unenforced |= node.keys() - _ENFORCED
        enforced = () if node["type"] in ("array", "object") else _ENFORCED
        self.unenforced.update(
            k for part in node.get("allOf", ()) for k in part if k not in enforced
        )

    def _constrained(self, node: Node) -> str | None:
        try:
            expression, dropped = self._scalar(node)
        except UnsatisfiableError:
            return None
        self.unenforced.update(dropped)
        scientific = _scientific(node)
        return self.rule([expression, scientific and self.terminal(scientific)])

    def _array(self, node: Node) -> str | None:
        prefix, rest = node.get("prefixItems", []), self.value(node.get("items", True))
        low, high = node.get("minItems", 0), node.get("maxItems", math.inf)
        items = [self.value(child) for child in prefix] or [rest]
        if None in items or rest is None:
            high = min(high, [*items, None].index(None))
        if low > high:
            return None
        count, comma = min(len(items), high), self._notation.members.separator
        tail = ""
        if high > count:
            limit = "" if high == math.inf else high - count
            tail = f"({comma} {rest}){{{max(low - count, 0)},{limit}}}"
        for index in reversed(range(count)):
            name = self.rule(
                [f"{comma * bool(index)} {items[index]} {tail}" + " WS?" * (not index)]
            )
            tail = f"{name}?" if index >= low else str(name)
        return f'"[" WS? {tail} "]"'

    def members(self, node: Node, spelling: Spelling) -> tuple[str | None, bool]:
        """Return the expression for one or more members of an object, and whether none will do."""
        node = dict(node)
        name_keys_by_pattern(node, self._schema.target)
        low, high = node.pop("minProperties", 0), node.pop("maxProperties", math.inf)
        self.note_unenforced(node)
        required, rest = node.get("required", []), node.get("additionalProperties", True)
        unlisted = [name for name in required if name not in node.get("properties", ())]
        listed = node.get("properties", {}) | dict.fromkeys(
            unlisted, True if "patternProperties" in node else rest
        )
        members = {}
        for name, child in listed.items():
            if value := spelling.value(child):
                members[name] = f"{spelling.key(name)} {value}"
            elif name in required:
                return None, False
        other = self._other_members(node, listed, spelling)
        may_be_empty = not required and not low
        if high == 0 or not (members or other):
            return None, may_be_empty
        is_counted = not other and not self._in_order and len(members) <= _PARAMETER_BITS
        if not is_counted and low > max(len(required), 1):
            self.unenforced.add("minProperties")
        if not is_counted and high < (math.inf if other else len(members)):
            self.unenforced.add("maxProperties")
        if self._in_order:
            return self._in_sequence(members, required, other, spelling.separator), may_be_empty
        counts = (low, high) if is_counted else (0, math.inf)
        return self._in_any_order(members, required, other, spelling, counts), may_be_empty

    def _other_members(self, node: Node, listed: Iterable[str], spelling: Spelling) -> str | None:
        taken, options = [*map(literal, listed)], []
        for pattern, child in node.get("patternProperties", {}).items():
            options.append((self.pattern(pattern, "patternProperties"), child, taken))
        if any(child != options[0][1] for _, child, _ in options):
            self.unenforced.add("patternProperties")  # A key that matches two must fit both.
        patterns = [keys for keys, *_ in options if keys != "ANY"]
        options.append(("ANY", node.get("additionalProperties", True), [*taken, *patterns]))
        return self.rule(
            f"{spelling.other_key(keys + (f' & ~({but})' if but else ''))} {value}"
            for keys, child, excluded in options
            for but in [" | ".join(excluded)]
            if (value := spelling.value(child))
        )

    def _in_sequence(
        self, members: dict[str, str], required: list[str], other: str | None, separator: str
    ) -> str | None:
        """Build from the end: `later` follows a member, and `first` starts the object."""
        later = f"({separator} {other})*" if other else ""
        first = other and f"{other} {later}"
        for name, member in reversed(members.items()):
            is_required = name in required
            first = self.rule([f"{member} {later}", None if is_required else first])
            later = str(self.rule([f"({separator} {member}){'' if is_required else '?'} {later}"]))
        return first

    def _in_any_order(
        self,
        members: dict[str, str],
        required: list[str],
        other: str | None,
        spelling: Spelling,
        counts: tuple[int, float],
    ) -> str:
        """The first 64 keys each have a bit, and the required ones have the lowest."""
        names = sorted(members, key=lambda name: name not in required)
        if len(required) > _PARAMETER_BITS:
            self.unenforced.add("required")
        low, high = counts
        one, more, needed = self._reserve(), self._reserve(), min(len(required), _PARAMETER_BITS)
        options = []
        for bit, name in enumerate(names[:_PARAMETER_BITS]):
            is_free = f"bit_clear({bit})"
            if high < len(names) and bit >= needed:
                is_free = f"and({is_free}, bit_count_lt([{needed}:64], {max(high - needed, 0)}))"
            options.append(f"{self.rule([members[name]])} {more}::set_bit({bit}) %if {is_free}")
        if rest := self.rule([*(members[name] for name in names[_PARAMETER_BITS:]), other]):
            if not options:
                return f"{rest} ({spelling.separator} {rest})*"
            options.append(f"{rest} {more}::_")
        is_whole = f"is_ones([0:{needed}])" if needed else "true"
        # A separator must not lead into a dead end.
        has_room = "true" if rest else f"bit_count_lt(_, {min(high, len(names))})"
        self.lines += [
            f"{one}::_ : " + "\n | ".join(options),
            f'{more}::_ : "" %if and({is_whole}, bit_count_ge(_, {min(low, _PARAMETER_BITS)}))'
            f"\n | {self.rule([spelling.separator]) or ''} {one}::_ %if {has_room}",
        ]
        return f"{one}::0x0"


def constraints_of(node: Node) -> list[Node]:
    """Return the keywords that constrain a string or a number. Each may be in several parts."""
    keywords = KEYWORDS[node["type"]]
    parts = ({k: part[k] for k in keywords if k in part} for part in (node, *node.get("allOf", ())))
    return [part for part in parts if part]


def schema_of_value(value: dict[str, Any] | list[Any]) -> Node:
    """Return the schema that allows only this object or array."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "items": False}
    properties = {key: {"const": item} for key, item in value.items()}
    closed = {"required": [*value], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _scientific(node: Node) -> str | None:
    """Return a terminal for the numbers in range that templates write with an exponent, as 1e-05.

    Under a bound, llguidance allows only plain decimals, and would make 1 of that.
    """
    if node["type"] != "number" or node.keys() & {"multipleOf", "allOf"}:
        return None
    options = []
    exponents = [*range(-99, -4), *range(16, 100)]
    for sign in ("", "-"):
        ends = {e: [float(f"{sign}{digits}e{e}") for digits in (1, 10)] for e in exponents}
        inside = set(fitting([end for pair in ends.values() for end in pair], node, {}))
        if whole := [f"{e:+}" for e in exponents if inside.issuperset(ends[e])]:
            powers = "|".join(f"[{e[0]}]{'?' * (e[0] == '+')}0?{e[1:]}" for e in whole)
            options.append(rf"/{sign}[1-9](\.[0-9]+)?[eE]({powers})/")
    bounds = fitting([node[key] for key in ("minimum", "maximum") if key in node], node, {})
    return " | ".join([*options, *(literal(repr(bound)) for bound in bounds)]) or None


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
