"""A chat request's messages, rendered through the model's template."""

from __future__ import annotations

from typing import Any, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.engine.inputs.chat import render_with_tools, template_in_use
from fd_backends.server.options import ServerOptions
from fd_backends.server.protocol.base import MISSING, UNSUPPORTED
from fd_backends.server.protocol.chat import ChatFields, ChatMessage, ToolCall
from fd_backends.support import checks
from fd_backends.tokenizer.messages import content_text
from fd_backends.tool_calls.conversation import (
    prepare_conversation,
    reply_format,
)
from fd_backends.tool_calls.detection import choose_format
from fd_backends.tool_calls.formats import CallFormat
from fd_backends.tool_calls.template import keys_read_by, template_source
from fd_backends.tool_calls.tools import Tools


class Chat(NamedTuple):
    """A conversation that has been rendered as a prompt."""

    text: str
    thinking_off: bool
    continued: str
    """The final message's content, if it has the reply's role. `echo` repeats it."""
    call_format: CallFormat
    """The format in which the reply writes its tool calls."""


def _content(message: ChatMessage) -> str | list[dict[str, str]] | None:
    """The content keeps its form, since some templates treat parts and null in their own way."""
    if not isinstance(message.content, str):
        return [{"type": "text", "text": part.text or part.refusal} for part in message.content]
    is_null = message.tool_calls and "content" not in message.model_fields_set
    return None if is_null else message.content


def _call(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return ({} if call.id is None else {"id": call.id}) | {"type": "function", "function": function}


def _turn(
    number: int, message: ChatMessage, keys: frozenset[str], knows_developer: bool
) -> dict[str, Any]:
    role = message.role
    turn: dict[str, Any] = {
        "role": "system" if role == "developer" and not knows_developer else role,
        "content": _content(message),
    }
    for key in ("name", "tool_call_id", "reasoning_content", "reasoning"):
        if (value := getattr(message, key)) is not None:
            turn[key] = value
    if message.reasoning:
        turn.setdefault("reasoning_content", message.reasoning)
    if message.tool_calls:
        turn["tool_calls"] = [_call(call) for call in message.tool_calls]
    for key, value in (message.model_extra or {}).items():
        if key in keys:
            turn[key] = value
        elif value != {}:
            raise InvalidRequestError(
                f"messages[{number}].{key[:100]}",
                f"{UNSUPPORTED}, and the chat template does not read it",
            )
    return turn


def _template_options(body: ChatFields, options: ServerOptions) -> dict[str, Any]:
    given = body.chat_template_kwargs or {}
    own = body.chat_template or given.get("chat_template")
    if own and not options.trust_request_chat_template:  # A template is a program.
        raise InvalidRequestError("chat_template", "needs --trust-request-chat-template")
    template = checks.text("chat_template", own) if own else None
    documents = {} if body.documents is None else {"documents": body.documents}
    effort = {} if body.reasoning_effort is None else {"reasoning_effort": body.reasoning_effort}
    return effort | given | documents | ({"chat_template": template} if template else {})


def format_without_template(tools: Tools | None, engine: Engine) -> CallFormat:
    """Return the format of the reply's calls, for a prompt that the client has rendered itself."""
    tokenizer = engine.tokenizer
    own = None if tokenizer.loaded is None else tokenizer.loaded.chat_template
    template = template_source(own, has_tools=True) if tools else ""
    return reply_format(tools, choose_format(template, engine.options.tool_call_parser))


def read_chat(
    body: ChatFields, tools: Tools | None, engine: Engine, options: ServerOptions
) -> Chat:
    """Render the request's messages and tools with the chat template."""
    tokenizer = engine.tokenizer
    tokenizer.require("messages")
    kwargs = _template_options(body, options)
    template = template_in_use(tokenizer, kwargs, tools)
    keys, knows_developer = keys_read_by(template), "developer" in template
    turns = [
        _turn(number, one, keys, knows_developer) for number, one in enumerate(body.messages or ())
    ]
    if not turns:
        raise InvalidRequestError("messages", MISSING)
    if "documents" in kwargs and "documents" not in template:
        raise InvalidRequestError("documents", "the model's chat template has no place for them")
    continues = body.continue_final_message
    opens_reply = (
        not continues if body.add_generation_prompt is None else body.add_generation_prompt
    )
    thinking_off = kwargs.get("enable_thinking") is False
    if body.disable_chat_template:
        plain = prepare_conversation(turns, None, "", engine.options.tool_call_parser).messages
        call_format = format_without_template(tools, engine)
        return Chat(
            "".join(content_text(turn["content"]) for turn in plain), thinking_off, "", call_format
        )
    text, call_format = render_with_tools(
        tokenizer,
        turns,
        tools,
        kwargs,
        tool_call_parser=engine.options.tool_call_parser,
        add_generation_prompt=opens_reply,
        continue_final_message=continues,
    )
    is_continued = turns[-1]["role"] == "assistant" or not opens_reply
    continued = content_text(turns[-1]["content"]) * is_continued
    return Chat(text, thinking_off, continued, call_format)
