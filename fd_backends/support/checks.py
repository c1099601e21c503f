"""Checks of the values that users write. Each returns the value in its plain Python type."""

from __future__ import annotations

import math
import numbers
import reprlib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Final

import numpy as np

from fd_backends.errors import InvalidRequestError

MAX_NESTING: Final = 100


def refuse(field: str, wanted: str, value: object) -> InvalidRequestError:
    """Return the error which says that `field` must be what is `wanted`, and is not."""
    huge = isinstance(value, int) and value.bit_length() > 256  # Python won't print every integer.
    return InvalidRequestError(
        field, f"must be {wanted}, not {'a huge number' if huge else reprlib.repr(value)}"
    )


def integer(field: str, value: Any, low: int, high: float = math.inf) -> int:
    """Check that a value is an integer from `low` to `high`, and not a bool."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Integral)
        or not low <= int(value) <= high
    ):
        raise refuse(
            field,
            f"an integer of at least {low}"
            if high == math.inf
            else f"an integer from {low} to {high}",
            value,
        )
    return int(value)


def number(field: str, value: Any, low: float, high: float) -> float:
    """Check that a value is a real number from `low` to `high`, and not a bool."""
    real: bool = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and low <= value <= high):
        raise refuse(field, f"a number from {low:g} to {high:g}", value)
    return float(value)


def boolean(field: str, value: Any) -> bool:
    """Check that a value is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise refuse(field, "True or False", value)
    return bool(value)


def one_of(field: str, value: Any, choices: Collection[str]) -> str:
    """Check that a value is one of some strings."""
    if not isinstance(value, str) or value not in choices:
        raise refuse(field, f"one of {', '.join(choices)}", value)
    return value


def text(field: str, value: Any, *, may_be_empty: bool = False) -> str:
    """Check that a value is a string of valid Unicode and, unless allowed, not empty."""
    if not isinstance(value, str) or not (value or may_be_empty):
        raise refuse(field, "a string" if may_be_empty else "a string that is not empty", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequestError(
            field, f"is not valid Unicode: character {error.start} is a lone surrogate"
        ) from None
    return value


def items(field: str, value: Any, most: int) -> tuple[Any, ...]:
    """Check that a value is a list or the like, of at most `most` items. None counts as empty."""
    if value is None:
        return ()
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise refuse(field, "a list", value)
    if len(found := tuple(value)) > most:
        raise InvalidRequestError(field, f"has {len(found):,} entries, and the limit is {most:,}")
    return found


def token_ids(field: str, ids: Iterable[Any], limit: int) -> tuple[int, ...]:
    """Check that every id is an integer from 0 to `limit - 1`."""
    tokens = tuple(ids)
    if set(map(type, tokens)) <= {int} and (not tokens or 0 <= min(tokens) <= max(tokens) < limit):
        return tokens
    try:
        return tuple(integer(field, token, 0, limit - 1) for token in tokens)
    except InvalidRequestError as error:
        raise InvalidRequestError(field, f"a token id {error.problem}") from None


def nesting(field: str, value: Any) -> None:
    """Check that lists and dicts are nested no deeper than `MAX_NESTING` levels."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if not (level := [item for item in level if isinstance(item, dict | list | tuple)]):
            return
        level = [
            child for item in level for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise InvalidRequestError(field, f"is nested deeper than {MAX_NESTING} levels")
