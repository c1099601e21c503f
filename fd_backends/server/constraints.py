"""A request's constraint, in OpenAI's, FastDeploy's or vLLM's format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.guided import GuidedDecodingParams
from fd_backends.server.fields import Fields
from fd_backends.server.options import ServerOptions
from fd_backends.support import checks

_KINDS: Final = ("json", "regex", "choice", "grammar")
_TYPES: Final = ("text", "json_object", "json_schema", "structural_tag")


class RequestedConstraint(NamedTuple):
    field: str
    """Its name in the request."""
    kind: str
    value: Any
    compact: bool = False


def _response_format(format_: Fields) -> Iterator[RequestedConstraint]:
    kind = checks.one_of(format_.name("type"), format_.require("type"), _TYPES)
    if kind == "json_object":
        yield RequestedConstraint("response_format", kind, True)
    elif kind == "json_schema":
        wrapper = format_.object("json_schema")
        yield RequestedConstraint(wrapper.name("schema"), "json", wrapper.require("schema"))
        wrapper.drop(("name", "description", "strict"))  # Every schema is enforced.
        wrapper.finish()
    elif kind == "structural_tag":
        keys = [key for key in ("structures", "triggers", "format") if key in format_]
        yield RequestedConstraint("response_format", kind, {key: format_.take(key) for key in keys})
    format_.finish()


def _structured_outputs(outputs: Fields) -> Iterator[RequestedConstraint]:
    compact = outputs.flag("disable_any_whitespace")
    for kind in (*_KINDS, "structural_tag"):
        if kind in outputs:
            yield RequestedConstraint(outputs.name(kind), kind, outputs.take(kind), compact)
    if outputs.flag("json_object"):
        yield RequestedConstraint(outputs.name("json_object"), "json_object", True, compact)
    outputs.drop(("disable_fallback", "_backend", "_backend_was_auto"))
    outputs.finish({"disable_additional_properties": False})


def read_constraints(body: Fields) -> list[RequestedConstraint]:
    constraints = [
        RequestedConstraint(field, kind, body.take(field))
        for field, kind in [*((f"guided_{kind}", kind) for kind in _KINDS), ("structural_tag",) * 2]
        if field in body
    ]
    constraints += _structured_outputs(body.object("structured_outputs"))
    if "response_format" in body:
        constraints += _response_format(body.object("response_format"))
    return constraints


def one_constraint(
    constraints: list[RequestedConstraint], options: ServerOptions
) -> GuidedDecodingParams | None:
    if not constraints:
        return None
    (field, kind, value, compact), *others = constraints
    if others:
        raise InvalidRequestError(others[0].field, f"cannot be combined with {field}")
    if not options.guided_decoding:
        raise InvalidRequestError(field, "the server was started with guided decoding off")
    return GuidedDecodingParams(
        **{kind: value}, max_whitespace=1 if compact else options.max_whitespace
    )
