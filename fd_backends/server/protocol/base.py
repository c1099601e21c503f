"""The rules that all request models share, and the wording of their errors.

A body may hold millions of bad entries, and pydantic would make an error for each. So every list
stops at its first bad entry (`fail_fast`), and an object stops at its first unknown field.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Final, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails, core_schema

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks

UNSUPPORTED: Final = "is not supported by this server"
MISSING: Final = "is missing or empty"
_WANTED: Final = {
    "bool_type": "true or false",
    "int_type": "an integer",
    "float_type": "a number",
    "string_type": "a string",
    "string_too_short": "a string that is not empty",
    "string_too_long": "a string of at most {max_length} characters",
    "list_type": "a list",
    "dict_type": "a JSON object",
    "model_type": "a JSON object",
    "greater_than_equal": "at least {ge}",
    "less_than_equal": "at most {le}",
    "literal_error": "{expected}",
    "described_type": "{wanted}",
}
"""For each type of pydantic error, what the value must be. The error's context fills the braces."""

TokenIds = Annotated[list[int], Field(fail_fast=True)]
Strings = Annotated[list[str], Field(fail_fast=True)]
NonEmptyString = Annotated[str, Field(min_length=1)]
CacheSalt = Annotated[str, Field(min_length=1, max_length=256)]


class RequestModel(BaseModel):
    """The base of every JSON object in a request.

    Types are strict, so neither "1" nor true stands for 1. Null and an empty list mean that a
    field is unset. An unknown field is refused by name, unless it is unset or an empty object.
    """

    model_config = ConfigDict(strict=True, extra="forbid", use_attribute_docstrings=True)
    _known_keys: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls._known_keys = frozenset(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _keep_fields_that_are_set(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        given = {key: item for key, item in value.items() if item is not None and item != []}
        cls._refuse_kinds(given)
        if cls.model_config["extra"] == "forbid" and not given.keys() <= cls._known_keys:
            refuse_fields(given, [key for key in given if key not in cls._known_keys], UNSUPPORTED)
        cls._select_fields(given)
        return given

    @classmethod
    def _refuse_kinds(cls, given: dict[str, Any]) -> None:
        """Refuse what deserves a better reason than that one of its fields is unknown."""

    @classmethod
    def _select_fields(cls, given: dict[str, Any]) -> None:
        """Remove or refuse, before types are checked, the fields that other fields rule out."""


def refuse_fields(given: dict[str, Any], keys: Iterable[str], problem: str) -> None:
    """Refuse the first of these keys that is set. One that holds `{}` is removed instead."""
    for key in keys:
        if given.pop(key, {}) != {}:
            raise InvalidRequestError(key[:100], problem)


def only(neutral: object) -> BeforeValidator:
    """Annotate a feature that this server lacks, to accept only the value that turns it off."""

    def check(value: Any) -> object:
        if value not in (neutral, {}):
            raise checks.refuse("", f"{neutral!r} on this server", value)
        return neutral

    return BeforeValidator(check)


@dataclass(frozen=True)
class Described:
    """Annotates a union, so that a bad value gets one error and not one for each member."""

    wanted: str
    """Completes the words "must be"."""

    def __get_pydantic_core_schema__(
        self, source: Any, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return core_schema.custom_error_schema(
            handler(source),
            "described_type",
            custom_error_message="must be {wanted}",
            custom_error_context={"wanted": self.wanted},
        )


AS_TEXT, AS_LIST, AS_OBJECT, AS_OTHER = "<text>", "<list>", "<object>", "<other>"
"""Tags for the members of a union whose errors keep their own paths. No path shows a tag."""
_TAGS: Final[Collection[str]] = (AS_TEXT, AS_LIST, AS_OBJECT, AS_OTHER)

Body = TypeVar("Body", bound=RequestModel)


def validate(model: type[Body], value: Any) -> Body:
    """Check decoded JSON against a model. Raises `InvalidRequestError` for the first bad field."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _refusal(error.errors(include_url=False)[0]) from None


def _refusal(error: ErrorDetails) -> InvalidRequestError:
    kind, context, subject = error["type"], error.get("ctx", {}), ""
    steps = [step for step in error["loc"] if step not in _TAGS]
    if isinstance(cause := context.get("error"), InvalidRequestError):
        # A validator names a field relative to its own object, and names its own value "".
        return InvalidRequestError(_path([*steps, cause.field]), cause.problem)
    if steps and isinstance(steps[-1], int) and kind != "model_type":
        # The engine, too, names a list of plain values as a whole.
        steps, subject = steps[:-1], f"entry {steps[-1]} "
    if kind == "missing":
        problem = MISSING
    elif kind == "too_long":
        problem = f"has {len(error['input']):,} entries, and the limit is {context['max_length']:,}"
    elif kind in _WANTED:
        problem = checks.refuse("", _WANTED[kind].format(**context), error["input"]).problem
    else:
        problem = error["msg"]
    return InvalidRequestError(_path(steps), subject + problem)


def _path(steps: Iterable[int | str]) -> str:
    """Write a place in the body as OpenAI's `param` does, such as `messages[0].content`."""
    parts = [f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps if step != ""]
    return "".join(parts).removeprefix(".") or "the body"
