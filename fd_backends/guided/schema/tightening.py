"""Rewriting the keywords that the engines read more loosely than validation does.

The result is for an engine alone. Replies are validated against the schema as it was given.
"""

from __future__ import annotations

import decimal
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any, Final

from fd_backends.guided.schema.dialects import Node, map_subschemas
from fd_backends.guided.schema.string_formats import CALENDAR, PATTERNS

_FORMATS: Final = {name: f"^({pattern})$" for name, pattern in PATTERNS.items()}

# A float tells apart any two decimals of 15 digits.
_DIGITS: Final = decimal.Context(prec=15)
_NEXT_TO_ZERO: Final = Decimal("1e-30")


def tighten_for_guidance(node: Node) -> None:
    """Change one node of a plain schema, so that llguidance allows no value that breaks it."""
    if pattern := _FORMATS.get(node.get("format", "")):
        del node["format"]
        node["allOf"] = [*node.get("allOf", ()), {"pattern": pattern}]
    if node.get("multipleOf", 0) % 1:
        node["multipleOf"] = _readable_step(node["multipleOf"])
    if node.get("type") != "integer":
        _close_bounds(node)
        _add_shortened_bounds(node)


def name_keys_by_pattern(node: Node, target_of: Callable[[Node], Any]) -> None:
    """Turn a map's `propertyNames`, which no engine takes, into `patternProperties` if it can be.

    `target_of` gives what a node's `$ref` points to.
    """
    names = node.get("propertyNames")
    if not isinstance(names, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    names = target_of(names) if names.keys() == {"$ref"} else names
    rules = {key: value for key, value in names.items() if (key, value) != ("type", "string")}
    if rules.keys() in ({"enum"}, {"const"}):
        keys = [key for key in rules.get("enum", [rules.get("const")]) if isinstance(key, str)]
        escaped = ("".join(rf"\x{{{ord(letter):x}}}" for letter in key) for key in keys)
        pattern = f"^({'|'.join(escaped)})$" if keys else None
    elif rules.keys() <= {"minLength", "maxLength"}:
        pattern = rf"^[\s\S]{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    elif rules.keys() == {"format"}:
        pattern = _FORMATS.get(rules["format"])
    else:
        pattern = rules["pattern"] if rules.keys() == {"pattern"} else None
    if pattern is not None:
        del node["propertyNames"]
        node["patternProperties"] = {pattern: node.get("additionalProperties", {})}
        node["additionalProperties"] = False


def tightened_for_xgrammar(schema: Node) -> Node:
    """Return a copy of a plain schema in the form that xgrammar enforces best."""

    def tighten(node: Node) -> Node:
        if node == {"enum": []}:  # xgrammar refuses this way to say "nothing".
            return {"not": {}}
        if "properties" in node:
            node["properties"] = {
                name: child
                for name, child in node["properties"].items()
                if child != {"not": {}} or name in node.get("required", ())
            }
        if node.get("format") not in CALENDAR:
            return node
        rest = {key: value for key, value in node.items() if key != "format"}
        return rest | {"pattern": _FORMATS[node["format"]]}  # xgrammar takes only one pattern.

    return map_subschemas(schema, tighten)


def _readable_step(step: float) -> float:
    """Return the float that llguidance will read as this decimal `multipleOf`, if there is one.

    It multiplies a step by ten until that is whole. Rounding makes it miss for steps such as 0.07,
    but not for one of the floats next to them.
    """
    decimals = -int(Decimal(repr(step)).as_tuple().exponent)
    for distance in sorted(range(-4, 5), key=abs):
        scaled = nearby = step + distance * math.ulp(step)
        for _ in range(decimals):
            scaled *= 10
        if scaled == Decimal(repr(step)).scaleb(decimals):
            return nearby
    return step


def _close_bounds(node: Node) -> None:
    """Replace each exclusive bound with an inclusive one just inside it.

    llguidance lets some exclusive bounds themselves through. It also allows decimals such as
    0.99999999999999999, which become the bound when they are read as a float.
    """
    for exclusive, inclusive, sign, tighter in (
        ("exclusiveMinimum", "minimum", 1, max),
        ("exclusiveMaximum", "maximum", -1, min),
    ):
        if exclusive in node and abs(node[exclusive]) < 1e14:  # Past that, a step skips integers.
            bound = sign * Decimal(repr(node.pop(exclusive)))
            inside = sign * float(_DIGITS.next_plus(bound) if bound else _NEXT_TO_ZERO)
            node[inclusive] = tighter(inside, node.get(inclusive, inside))


def _add_shortened_bounds(node: Node) -> None:
    """Under a maximum of 0.999, llguidance forbids 0.9 and 0.99. Allow those by name."""
    low, high = node.get("minimum", -math.inf), node.get("maximum", math.inf)
    values = []
    for bound in (min(low, 0), max(high, 0)):  # Only an end that points away from zero does that.
        digits = f"{Decimal(repr(bound)):f}"
        ends = range(digits.find(".") + 2, len(digits)) if "." in digits else ()
        values += [float(digits[:end]) for end in ends]
    values = [value for value in dict.fromkeys(values) if value and low <= value <= high]
    if values and not node.keys() & {"anyOf", "oneOf", "$ref", "enum", "const", "multipleOf"}:
        bounds = {key: node.pop(key) for key in ("minimum", "maximum") if key in node}
        node["anyOf"] = [bounds, {"enum": values}]
