"""The kinds of constraint: a user's `GuidedDecodingParams`, a chat's tools, and their limits."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Final, Literal, get_args

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.tool_calls.tools import CallRules

MAX_BYTES: Final = 1 << 20
MAX_ENTRIES: Final = 10_000

Kind = Literal["json", "json_object", "regex", "choice", "grammar", "structural_tag"]
"""The kinds that a user can ask for, each by the field of that name."""


@dataclass(frozen=True, slots=True)
class Constraint:
    """A checked constraint, which is also its key in the grammar cache."""

    kind: Kind | Literal["tool_calls"]
    source: str
    """All that the grammar depends on, as text."""
    max_whitespace: int
    call_rules: CallRules | None = field(default=None, compare=False)
    """For "tool_calls", what the grammar is made from. `source` then only tells grammars apart."""

    @property
    def field(self) -> str:
        """The name by which an error refers to this constraint."""
        return f"guided_decoding.{self.kind}"

    def refuse(self, problem: str) -> InvalidRequestError:
        """Return the error that rejects this constraint, for the caller to raise."""
        return InvalidRequestError(self.field, problem)


@dataclass(frozen=True, kw_only=True, slots=True)
class GuidedDecodingParams:
    """Constrains a reply to a JSON schema, a pattern, a list of choices or a grammar.

    Give exactly one constraint. A reply that ends with "stop" satisfies it.
    """

    json: Mapping[str, Any] | str | type | None = None
    """A JSON schema: a dict, its text, or a pydantic model."""
    json_object: bool | None = None
    """Any JSON object."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """EBNF, starting at the rule `root`."""
    structural_tag: Mapping[str, Any] | str | None = None
    """`{"structures": [...], "triggers": [...]}`, or xgrammar's `{"format": {...}}`."""
    max_whitespace: int = 16
    """The longest run of whitespace between two JSON tokens."""
    _constraint: Constraint = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        kinds: tuple[Kind, ...] = get_args(Kind)
        given = [kind for kind in kinds if getattr(self, kind) is not None]
        if self.json_object is not None and not checks.boolean(
            "guided_decoding.json_object", self.json_object
        ):
            given.remove("json_object")
        if len(given) != 1:
            raise InvalidRequestError(
                "guided_decoding",
                f"needs exactly one of {', '.join(kinds)}, and has {' and '.join(given) or 'none'}",
            )
        name = f"guided_decoding.{given[0]}"
        source = _source(given[0], name, getattr(self, given[0]))
        _check_size(name, source)
        object.__setattr__(self, "_constraint", Constraint(given[0], source, _whitespace(self)))


@dataclass(frozen=True, kw_only=True, slots=True)
class StructuredOutputsParams(GuidedDecodingParams):
    """`GuidedDecodingParams` under vLLM's name, for `SamplingParams.structured_outputs`."""

    disable_any_whitespace: bool = False
    """The same as `max_whitespace=1`."""

    def __post_init__(self) -> None:
        if checks.boolean("structured_outputs.disable_any_whitespace", self.disable_any_whitespace):
            object.__setattr__(self, "max_whitespace", 1)
        GuidedDecodingParams.__post_init__(self)


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCallParams(GuidedDecodingParams):
    """Constrains a reply to valid calls of a chat's tools. A chat makes it, and no user does."""

    rules: CallRules

    def __post_init__(self) -> None:
        rules = self.rules
        described = {one.name: getattr(rules, one.name) for one in fields(rules)}
        described["format"] = rules.format.name
        source = _json_text("guided_decoding.tool_calls", {"tool_calls": described})
        # The grammar is compiled later and cached, so it must not see the caller change a schema.
        own = json.loads(source)["tool_calls"]
        rules = replace(rules, schemas=own["schemas"], content_schema=own["content_schema"])
        constraint = Constraint("tool_calls", source, _whitespace(self), rules)
        object.__setattr__(self, "_constraint", constraint)


def constraint_of(params: GuidedDecodingParams) -> Constraint:
    """Return the checked constraint that `params` holds, in the form that the compiler takes."""
    return params._constraint


def _whitespace(params: GuidedDecodingParams) -> int:
    return checks.integer("guided_decoding.max_whitespace", params.max_whitespace, 1, 256)


def _source(kind: Kind, name: str, value: Any) -> str:
    if kind == "json_object":
        return '{"type":"object"}'
    if kind in ("regex", "grammar"):
        return checks.text(name, value)
    if kind == "choice":
        if not (choices := checks.items(name, value, MAX_ENTRIES)):
            raise InvalidRequestError(name, "is empty, so no reply can satisfy it")
        value = list(
            dict.fromkeys(checks.text(name, choice, may_be_empty=True) for choice in choices)
        )
    elif isinstance(value, str):
        _check_size(name, value)
    return _json_text(name, value)


def _json_text(name: str, value: Any) -> str:
    """Write a value, a pydantic model's schema or other JSON text as compact JSON text."""
    try:
        if isinstance(value, str):
            value = json.loads(value.encode())
        elif isinstance(value, type) and hasattr(value, "model_json_schema"):
            value = value.model_json_schema()
        source = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RecursionError:
        raise InvalidRequestError(
            name, f"is nested deeper than {checks.MAX_NESTING} levels"
        ) from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(name, f"is not valid JSON: {error}") from error
    _check_size(name, source)
    checks.nesting(name, value)
    return source


def _check_size(name: str, source: str) -> None:
    if len(source) > MAX_BYTES or len(checks.text(name, source).encode()) > MAX_BYTES:
        raise InvalidRequestError(name, "is larger than the limit of 1 MiB")
