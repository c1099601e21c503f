"""The sampling and guided fields that a line may set, over those of the command's flags."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.guided import GuidedDecodingParams, StructuredOutputsParams
from fd_backends.sampling import Edits, HookSpec, SamplingParams
from fd_backends.sampling.builtin import FixedEdits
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


def line_params(usual: SamplingParams, fields: Mapping[str, Any], seed: int) -> SamplingParams:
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
    if hooks := _hooks(given):
        named = checks.items("logits_processors", own.get("logits_processors"), 64)
        own["logits_processors"] = [*named, *hooks]
    if names := [name for name in _CONSTRAINT_FIELDS if given.get(name, False) is not False]:
        if len(names) > 1:
            raise InvalidRequestError(names[1], f"cannot be combined with {names[0]}")
        own["guided_decoding"] = _constraint(names[0], given[names[0]])
    own.setdefault("seed", seed)
    return dataclasses.replace(usual, **own)


def _hooks(given: Mapping[str, Any]) -> list[HookSpec]:
    """The processors for the two sampling fields that only the server has."""
    hooks: list[HookSpec] = []
    if banned := checks.items("bad_words_token_ids", given.get("bad_words_token_ids"), 1 << 20):
        hooks.append(
            FixedEdits(Edits(ban=checks.token_ids("bad_words_token_ids", banned, 1 << 31)))
        )
    if "reasoning_max_tokens" in given:
        most = checks.integer("reasoning_max_tokens", given["reasoning_max_tokens"], 0)
        hooks.append(("thinking_budget", {"max_tokens": most}))
    return hooks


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
    from fd_backends.server import ServerOptions, constraints  # It loads the web framework.
    from fd_backends.server.protocol.base import validate
    from fd_backends.server.protocol.generation import GenerationRequest

    found = constraints.read_constraints(validate(GenerationRequest, {"response_format": value}))
    return constraints.one_constraint(found, ServerOptions(model_names=()))
