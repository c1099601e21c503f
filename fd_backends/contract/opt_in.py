"""Opt-in options: how an op gains a variation without making older implementations wrong.

An implementation that was written before an option existed would ignore it. So such an option is
a field marked `OPT_IN`, and only a function that `honours` it gets calls in which it is set.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, Final, NamedTuple, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
OPT_IN: Final = {"opt_in": True}
"""The `metadata` of an opt-in field. The field's default must leave the op as it was."""


class _Claim(NamedTuple):
    """What a function honours. None is every option."""

    function: object
    options: frozenset[str] | None


def honours(*options: str) -> Callable[[_Function], _Function]:
    """State that a method of an `Ops` class computes these opt-in options, such as "sinks".

    The claim belongs to this one function: an override or a wrapper must make its own. It covers
    whatever the function hands the options to, `super()` included. A name that this release does
    not know has no effect, so one plugin can serve several releases.
    """
    if not options or not all(isinstance(name, str) for name in options):
        raise TypeError('`honours` needs the names of options: write @honours("sinks")')

    def mark(function: _Function) -> _Function:
        vars(function)["_honours"] = _Claim(function, frozenset(options))
        return function

    return mark


def forwards_options(function: _Function) -> _Function:
    """Mark a default in `Ops` that reads no option itself, and so suits present and future ones."""
    vars(function)["_honours"] = _Claim(function, None)
    return function


def claimed_by(function: object) -> frozenset[str] | None:
    """Return the options that a function honours, or None if it forwards all."""
    claim = getattr(function, "_honours", None)
    # `functools.wraps` copies a function's attributes to its wrapper, but not the claim's truth.
    return claim.options if claim and claim.function is function else frozenset()


def opt_in_fields(kind: Any) -> list[dataclasses.Field[Any]]:
    """List the opt-in fields of a class of options. Any other type has none."""
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field for field in fields if field.metadata.get("opt_in")]


def options_set_in(*options: object) -> Collection[str]:
    """Name the opt-in fields of these objects that are not at their defaults."""
    return [
        field.name
        for one in options
        for field in opt_in_fields(one)
        if _is_set(getattr(one, field.name), field.default)
    ]


def _is_set(value: object, default: object) -> bool:
    return value is not None if default is None else value != default  # A weight has no plain `!=`.
