"""A request's constraint, in OpenAI's, FastDeploy's or vLLM's spelling."""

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


class Spelt(NamedTuple):
    field: str
    """Its name in the request."""
    kind: str
    value: Any
    compact: bool = False


def _response_format(format_: Fields) -> Iterator[Spelt]:
    kind = checks.one_of(format_.name("type"), format_.require("type"), _TYPES)
    if kind == "json_object":
        yield Spelt("response_format", kind, True)
    elif kind == "json_schema":
        wrapper = format_.object("json_schema")
        yield Spelt(wrapper.name("schema"), "json", wrapper.require("schema"))
        wrapper.drop(("name", "description", "strict"))  # Every schema is enforced.
        wrapper.finish()
    elif kind == "structural_tag":
        keys = [key for key in ("structures", "triggers", "format") if key in format_]
        yield Spelt("response_format", kind, {key: format_.take(key) for key in keys})
    format_.finish()


def _structured_outputs(outputs: Fields) -> Iterator[Spelt]:
    compact = outputs.flag("disable_any_whitespace")
    for kind in (*_KINDS, "structural_tag"):
        if kind in outputs:
            yield Spelt(outputs.name(kind), kind, outputs.take(kind), compact)
    if outputs.flag("json_object"):
        yield Spelt(outputs.name("json_object"), "json_object", True, compact)
    outputs.drop(("disable_fallback", "_backend", "_backend_was_auto"))
    outputs.finish({"disable_additional_properties": False})


def read_constraints(body: Fields) -> list[Spelt]:
    spelt = [
        Spelt(field, kind, body.take(field))
        for field, kind in [*((f"guided_{kind}", kind) for kind in _KINDS), ("structural_tag",) * 2]
        if field in body
    ]
    spelt += _structured_outputs(body.object("structured_outputs"))
    if "response_format" in body:
        spelt += _response_format(body.object("response_format"))
    return spelt


def one_constraint(spelt: list[Spelt], options: ServerOptions) -> GuidedDecodingParams | None:
    if not spelt:
        return None
    (field, kind, value, compact), *others = spelt
    if others:
        raise InvalidRequestError(others[0].field, f"cannot be combined with {field}")
    if not options.guided_decoding:
        raise InvalidRequestError(field, "the server was started with guided decoding off")
    return GuidedDecodingParams(
        **{kind: value}, max_whitespace=1 if compact else options.max_whitespace
    )
