"""The last word on a JSON reply, from jsonschema. Nothing is fetched, and time is bounded."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextvars import ContextVar
from decimal import Decimal
from fractions import Fraction
from typing import Any, Final, NoReturn

import jsonschema
import referencing
import regex

from fd_backends.guided.grammar import one_line
from fd_backends.guided.schema.dialects import UNRESOLVED, Node
from fd_backends.guided.schema.graph import Schema
from fd_backends.guided.schema.string_formats import fits_format

VALIDATION_SECONDS: Final = 1.0
_FITTING_SECONDS: Final = 10.0
_LARGEST_EXPONENT: Final = 10_000  # An exact fraction takes a digit for each power of ten.
_DEADLINE: Final = ContextVar[float]("deadline")


def _not_json(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


class _Number(float):
    """A number from a reply, which remembers the decimal digits that a float only comes near."""

    __slots__ = ("text",)

    def __init__(self, text: str) -> None:
        self.text = text


DECODER: Final = json.JSONDecoder(parse_constant=_not_json, parse_float=_Number)


def _time_left() -> float:
    if (left := _DEADLINE.get() - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _matches(pattern: str, text: str) -> bool:
    """jsonschema uses `re`, which cannot be stopped when a pattern backtracks without end."""
    return regex.search(pattern, text, timeout=_time_left()) is not None


def _pattern(validator: Any, pattern: str, value: Any, node: Any) -> Iterator[Any]:
    if isinstance(value, str) and not _matches(pattern, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _format(validator: Any, name: str, value: Any, node: Any) -> Iterator[Any]:
    if not fits_format(name, value, _time_left()):
        yield jsonschema.ValidationError(f"{value!r} is not a {name!r}")


def _pattern_properties(validator: Any, patterns: Any, value: Any, node: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        for pattern, child in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], child, path=key)


def _additional_properties(validator: Any, child: Any, value: Any, node: Any) -> Iterator[Any]:
    for key in value if isinstance(value, dict) else ():
        if key in node.get("properties", ()) or any(
            _matches(pattern, key) for pattern in node.get("patternProperties", ())
        ):
            continue
        if child is False:
            yield jsonschema.ValidationError(f"the key {key!r} is not allowed")
        else:
            yield from validator.descend(value[key], child, path=key)


def _multiple_of(validator: Any, step: float, value: Any, node: Any) -> Iterator[Any]:
    """jsonschema divides floats, and so finds that 19.99 is no multiple of 0.01."""
    if not validator.is_type(value, "number"):
        return
    digits = Decimal(value.text if isinstance(value, _Number) else repr(value))
    if digits and abs(digits.adjusted()) > _LARGEST_EXPONENT:
        raise OverflowError(f"the exponent of {digits:.3e} is too large")
    if Fraction(digits) % Fraction(repr(step)):
        yield jsonschema.ValidationError(f"{digits} is not a multiple of {step}")


def _enum(validator: Any, values: list[Any], value: Any, node: Any) -> Any:
    """jsonschema compares each entry in Python, which a long enum in a long array makes slow."""
    is_plain = type(value) is str or (type(value) is int and value not in (0, 1))  # 1 == True.
    if is_plain and value in values:
        return ()
    return jsonschema.Draft202012Validator.VALIDATORS["enum"](validator, values, value, node)


def _ref(validator: Any, reference: str, value: Any, node: Any) -> Any:
    _time_left()  # Shared references are the one way for a small schema to take exponential time.
    return jsonschema.Draft7Validator.VALIDATORS["$ref"](validator, reference, value, node)


def _unresolved(validator: Any, reference: str, value: Any, node: Any) -> NoReturn:
    raise LookupError(f"it reaches the $ref {reference!r}, which is never fetched")


_KEYWORDS: Final = {
    UNRESOLVED: _unresolved,
    "pattern": _pattern,
    "format": _format,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "multipleOf": _multiple_of,
    "enum": _enum,
    "$ref": _ref,
    # Draft 2019-09 split it in two, but real schemas still use it.
    "dependencies": jsonschema.Draft7Validator.VALIDATORS["dependencies"],
}
_Dialect: Final = jsonschema.validators.extend(jsonschema.Draft202012Validator, _KEYWORDS)  # type: ignore[no-untyped-call]


def fitting(values: list[Any], node: Node, root: Node) -> list[Any]:
    """Return those of the values that fit a node of the plain schema `root`."""
    rest = node | {"$defs": root.get("$defs", {})}
    if values is node.get("enum"):
        del rest["enum"]
    validator = _Dialect(rest, registry=referencing.Registry())
    _DEADLINE.set(time.monotonic() + _FITTING_SECONDS)
    return [value for value in values if validator.is_valid(value)]


class Validator:
    """Checks finished replies against a JSON schema, without relying on a grammar engine."""

    def __init__(self, schema: Schema) -> None:
        self._root = schema.for_validation  # Nothing else, so that it can be pickled.

    def text_violation(self, text: str) -> str | None:
        """Return why a text is not JSON that fits the schema, or None if it is."""
        try:
            return self.violation(DECODER.decode(text))
        except (ValueError, RecursionError) as error:
            return f"the reply cannot be read as JSON: {one_line(error)}"

    def violation(self, value: Any) -> str | None:
        """Return why a parsed value breaks the schema, or None if it fits."""
        _DEADLINE.set(time.monotonic() + VALIDATION_SECONDS)
        validator = _Dialect(self._root, registry=referencing.Registry())
        try:
            error = next(validator.iter_errors(value), None)
        except TimeoutError:
            return f"checking the reply against its schema took more than {VALIDATION_SECONDS:g} s"
        except Exception as problem:  # Such as endless recursion, or a number past a float's range.
            return f"the reply cannot be checked against its schema: {one_line(repr(problem))}"
        return error and (
            f"the reply breaks the schema's `{error.validator}` at {error.json_path}: "
            f"{one_line(error.message)}"
        )
