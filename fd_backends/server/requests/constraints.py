"""Reads a request's guided-decoding constraint, in OpenAI's, FastDeploy's or vLLM's format."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.guided import GuidedDecodingParams
from fd_backends.server.options import ServerOptions
from fd_backends.server.protocol.constraints import ResponseFormat, StructuredOutputs
from fd_backends.server.protocol.generation import GenerationRequest

GUIDED_DECODING_IS_OFF: Final = "the server was started with guided decoding off"
_FASTDEPLOY_FIELDS: Final = (
    "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag",
)  # fmt: skip


class RequestedConstraint(NamedTuple):
    """One guided-decoding constraint of a request, whichever format it came in."""

    field: str
    """The request's field that set it, which errors name."""
    kind: str
    """The argument of `GuidedDecodingParams` that takes `value`."""
    value: Any
    compact: bool = False
    """Whether at most one whitespace character may stand between two JSON tokens."""


def _response_format(format_: ResponseFormat) -> Iterator[RequestedConstraint]:
    if format_.type == "json_object":
        yield RequestedConstraint("response_format", "json_object", True)
    elif format_.json_schema:
        schema = format_.json_schema.schema_
        yield RequestedConstraint("response_format.json_schema.schema", "json", schema)
    elif format_.type == "structural_tag":
        tag = {key: getattr(format_, key) for key in ("structures", "triggers", "format")}
        given = {key: value for key, value in tag.items() if value is not None}
        yield RequestedConstraint("response_format", "structural_tag", given)


def _structured_outputs(outputs: StructuredOutputs) -> Iterator[RequestedConstraint]:
    compact = outputs.disable_any_whitespace
    for kind, value in (
        ("json", outputs.json_),
        ("regex", outputs.regex),
        ("choice", outputs.choice),
        ("grammar", outputs.grammar),
        ("structural_tag", outputs.structural_tag),
        ("json_object", outputs.json_object or None),
    ):
        if value is not None:
            yield RequestedConstraint(f"structured_outputs.{kind}", kind, value, compact)


def read_constraints(body: GenerationRequest) -> list[RequestedConstraint]:
    """List every constraint that the request sets, in any of the three formats."""
    constraints = [
        RequestedConstraint(field, field.removeprefix("guided_"), value)
        for field in _FASTDEPLOY_FIELDS
        if (value := getattr(body, field)) is not None
    ]
    if body.structured_outputs:
        constraints += _structured_outputs(body.structured_outputs)
    if body.response_format:
        constraints += _response_format(body.response_format)
    return constraints


def one_constraint(
    constraints: list[RequestedConstraint], options: ServerOptions
) -> GuidedDecodingParams | None:
    """Turn the request's constraint, if it has one, into the engine's. Several are refused."""
    if not constraints:
        return None
    (field, kind, value, compact), *others = constraints
    if others:
        raise InvalidRequestError(others[0].field, f"cannot be combined with {field}")
    if not options.guided_decoding:
        raise InvalidRequestError(field, GUIDED_DECODING_IS_OFF)
    return GuidedDecodingParams(
        **{kind: value}, max_whitespace=1 if compact else options.max_whitespace
    )
