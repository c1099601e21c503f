"""The one translation of a chat or a prompt, with its tools and its constraint, into a request."""

from __future__ import annotations

import dataclasses
import json
from typing import Any, NamedTuple

from fd_backends.engine.engine import Engine
from fd_backends.engine.inputs.chat import Chat
from fd_backends.engine.inputs.prompts import Prompt
from fd_backends.engine.outputs.reply_parser import ReplyFormat
from fd_backends.engine.request import Request
from fd_backends.guided import GuidedDecodingParams
from fd_backends.guided.params import ToolCallParams, constraint_of
from fd_backends.sampling import HookSpec, SamplingParams
from fd_backends.sampling.builtin import BannedTokens
from fd_backends.support import checks
from fd_backends.tool_calls.parser import CallPatterns
from fd_backends.tool_calls.tools import CallRules


class Translation(NamedTuple):
    """A request for the engine, and how to read its reply."""

    request: Request
    reply_format: ReplyFormat


def translate(
    engine: Engine,
    prompt: Prompt | Chat,
    params: SamplingParams,
    *,
    max_whitespace: int | None = None,
    caller_parses: bool = False,
    **how: Any,
) -> Translation:
    """Prepare the request for a prompt or a rendered chat. A chat's calls are valid by grammar.

    `max_whitespace` applies to calls if `params` has no constraint that sets its own. With
    `caller_parses`, the outputs stay as they were written, for the caller to give to the format's
    parser away from the thread that steps the engine. `how` holds the keywords of `Engine.prepare`.
    The caller's `params` are not changed.
    """
    if not isinstance(chat := prompt, Chat):
        return Translation(engine.prepare(chat, params, **how), ReplyFormat())
    if chat.thinking_off and params.enable_thinking is None:
        params = params.clone()
        object.__setattr__(params, "enable_thinking", False)
    own, rules = params.guided_decoding or params.structured_outputs, None
    if chat.tools and chat.tools.choice != "none" and params.max_tokens != 0:
        whitespace = own.max_whitespace if own else max_whitespace
        spacing: dict[str, Any] = {} if whitespace is None else {"max_whitespace": whitespace}
        calls = ToolCallParams(
            rules=CallRules.of(chat.tools, chat.call_format, _content_schema(own)), **spacing
        )
        params = dataclasses.replace(params, guided_decoding=calls, structured_outputs=None)
        rules = constraint_of(calls).call_rules
    tags, is_free_text = chat.call_format.answer_tags, rules.allows_text if rules else not own
    tags = tags if is_free_text and tags and all(tags) else None
    if rules and rules.format.headers:  # Without calls, the answer's header counts as thinking.
        tags = rules.format.headers.answer, ""
    reply_format = ReplyFormat(
        thinking_marks=tuple(engine.thinking_marks),
        answer_tags=tags,
        call_patterns=CallPatterns(rules) if rules else None,
    )
    request = engine.prepare(
        chat.prompt,
        params,
        add_special_tokens=False,
        reply_format=None if caller_parses else reply_format,
        **how,
    )
    return Translation(request, reply_format)


def processors_for(
    bad_words_token_ids: Any, reasoning_max_tokens: Any, vocab_size: int
) -> list[HookSpec]:
    """Return the logits processors for FastDeploy's two fields that `SamplingParams` lacks."""
    hooks: list[HookSpec] = []
    if banned := checks.items("bad_words_token_ids", bad_words_token_ids, 1 << 22):
        ids = checks.token_ids("bad_words_token_ids", banned, vocab_size)
        hooks.append(BannedTokens(ids))
    if reasoning_max_tokens is not None:
        budget = checks.integer("reasoning_max_tokens", reasoning_max_tokens, 0)
        hooks.append(("thinking_budget", {"max_tokens": budget}))
    return hooks


def _content_schema(guided: GuidedDecodingParams | None) -> Any:
    """Beside tools, a JSON constraint applies to a reply that makes no call. No other kind can."""
    if guided is None:
        return None
    if "json" not in (constraint := constraint_of(guided)).kind:
        raise constraint.refuse("cannot be combined with tools")
    return json.loads(constraint.source)
