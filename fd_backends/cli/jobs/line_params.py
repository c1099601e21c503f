"""Reads a line's sampling fields, constraint and chat options, over the command's flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Final, cast

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.engine.entrypoints.translation import processors_for
from fd_backends.engine.inputs.chat import template_in_use
from fd_backends.engine.inputs.chat_options import CHAT_OPTIONS, ChatOptions
from fd_backends.guided import GuidedDecodingParams, StructuredOutputsParams
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks

SCORE_FIELDS: Final = ("logprobs", "prompt_logprobs", "entropy")
"""The keys under which a line asks for scores, and under which its result has them."""
_SAMPLING_FIELDS: Final = [field.name for field in dataclasses.fields(SamplingParams)]
_OBJECTS: Final = ("guided_decoding", "structured_outputs")
_KINDS: Final = {
    **{f"guided_{kind}": kind for kind in ("json", "json_object", "regex", "choice", "grammar")},
    "structural_tag": "structural_tag",
}
_CONSTRAINT_FIELDS: Final = (*_OBJECTS, *_KINDS, "response_format")


def line_params(
    engine: Engine, usual: SamplingParams, fields: Mapping[str, Any], seed: int
) -> SamplingParams:
    """Return a line's parameters. Its own constraint replaces that of the flags."""
    given = {name: value for name, value in fields.items() if value is not None}
    own = {name: given[name] for name in _SAMPLING_FIELDS if name in given and name not in _OBJECTS}
    for name in SCORE_FIELDS:
        if isinstance(own.get(name), list):  # It is an earlier job's result.
            del own[name]
    if isinstance(own.get("logprobs"), bool):  # As a chat request writes it.
        own["logprobs"] = given.get("top_logprobs", 0) if own["logprobs"] else None
    elif "top_logprobs" in given:
        raise InvalidRequestError("top_logprobs", "needs logprobs=true")
    if "max_completion_tokens" in given:
        own["max_tokens"] = given["max_completion_tokens"]
    if isinstance(bias := own.get("logit_bias"), dict):
        own["logit_bias"] = {int(key) if key.isdecimal() else key: bias[key] for key in bias}
    banned, budget = given.get("bad_words_token_ids"), given.get("reasoning_max_tokens")
    if hooks := processors_for(banned, budget, engine.tokenizer.table.size):
        named = checks.items("logits_processors", own.get("logits_processors"), 64)
        own["logits_processors"] = [*named, *hooks]
    if names := [name for name in _CONSTRAINT_FIELDS if given.get(name, False) is not False]:
        if len(names) > 1:
            raise InvalidRequestError(names[1], f"cannot be combined with {names[0]}")
        own["guided_decoding"] = _constraint(names[0], given[names[0]])
    own.setdefault("seed", seed)
    return dataclasses.replace(usual, **own)


def line_chat_options(engine: Engine, fields: Mapping[str, Any], *, is_raw: bool) -> ChatOptions:
    """The chat options that a line sets. Its `documents` may also be just data to be copied."""
    given = {name: value for name in CHAT_OPTIONS if (value := fields.get(name)) is not None}
    variables = given.get("chat_template_kwargs")
    if "chat_template" in given or (isinstance(variables, dict) and variables.get("chat_template")):
        # A template is a program.
        raise InvalidRequestError("chat_template", "is not run from a line; use --chat-template")
    template = template_in_use(engine.tokenizer, {}, has_tools=bool(given.get("tools")))
    if is_raw or "documents" not in template:
        given.pop("documents", None)
    if is_raw and given:
        raise InvalidRequestError(min(given), "needs a prompt that uses the chat template")
    return cast(ChatOptions, given)


def _constraint(name: str, value: Any) -> GuidedDecodingParams | None:
    if name in _KINDS:
        return GuidedDecodingParams(**{_KINDS[name]: value})
    if name == "response_format":
        return _response_format(value)
    known = [field.name for field in dataclasses.fields(StructuredOutputsParams) if field.init]
    if not isinstance(value, dict) or value.keys() - known:
        raise checks.refuse(name, f"an object with some of the keys {', '.join(known)}", value)
    return StructuredOutputsParams(**value)


def _response_format(value: Any) -> GuidedDecodingParams | None:
    from fd_backends.server import ServerOptions  # It loads the web framework.
    from fd_backends.server.protocol.base import validate
    from fd_backends.server.protocol.generation import GenerationRequest
    from fd_backends.server.requests import constraints

    found = constraints.read_constraints(validate(GenerationRequest, {"response_format": value}))
    return constraints.one_constraint(found, ServerOptions(model_names=()))
