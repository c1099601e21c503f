"""Reads a body's conversation and chat options, and has the engine's own code render them."""

from __future__ import annotations

from typing import Any, cast

from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.engine.inputs.chat import (
    Chat,
    render_conversation,
    rendered_by_caller,
    template_in_use,
)
from fd_backends.engine.inputs.chat_options import CHAT_OPTIONS, ChatOptions, template_variables
from fd_backends.engine.inputs.turns import read_turns
from fd_backends.server.options import ServerOptions
from fd_backends.server.protocol.base import MISSING, UNSUPPORTED
from fd_backends.server.protocol.chat import ChatFields, ChatMessage
from fd_backends.tokenizer.messages import content_text
from fd_backends.tool_calls.conversation import prepare_conversation
from fd_backends.tool_calls.template import keys_read_by


def chat_options(body: ChatFields, options: ServerOptions) -> ChatOptions:
    """Return a body's chat options as plain values, as a caller in Python would give them."""
    own_template = body.chat_template or (body.chat_template_kwargs or {}).get("chat_template")
    if own_template and not options.trust_request_chat_template:  # A template is a program.
        raise InvalidRequestError("chat_template", "needs --trust-request-chat-template")
    given = {name: getattr(body, name) for name in CHAT_OPTIONS}
    given["tools"] = [tool.as_given() for tool in body.tools or ()]
    if not isinstance(body.tool_choice, str):
        given["tool_choice"] = body.tool_choice.model_dump()
    return cast(ChatOptions, given)


def read_chat(body: ChatFields, engine: Engine, options: ServerOptions) -> Chat:
    """Render the request's messages and tools. The chat's prompt is text."""
    engine.tokenizer.require("messages")
    chat = chat_options(body, options)
    if not body.messages:
        raise InvalidRequestError("messages", MISSING)
    variables = template_variables(chat)
    keys = keys_read_by(template_in_use(engine.tokenizer, variables, has_tools=bool(body.tools)))
    messages = [_message(number, one, keys) for number, one in enumerate(body.messages)]
    if not body.disable_chat_template:
        return render_conversation(engine, messages, chat)
    if body.documents:
        raise InvalidRequestError("documents", "cannot be combined with disable_chat_template")
    turns = read_turns(messages, "")
    plain = prepare_conversation(turns, None, "", engine.options.tool_call_parser).messages
    return rendered_by_caller(engine, "".join(content_text(one["content"]) for one in plain), chat)


def _message(number: int, message: ChatMessage, keys: frozenset[str]) -> dict[str, Any]:
    """A message as plain values. `keys` are the other ones that the template reads."""
    content: Any = message.content if "content" in message.model_fields_set else None
    if isinstance(content, list):
        content = [{"type": "text", "text": part.text or part.refusal} for part in content]
    plain = {
        key: getattr(message, key)
        for key in ("role", "name", "tool_call_id", "reasoning_content", "reasoning")
    }
    plain["content"] = content
    plain["tool_calls"] = [call.model_dump() for call in message.tool_calls or ()]
    for key, value in (message.model_extra or {}).items():
        if key in keys:
            plain[key] = value
        elif value != {}:
            raise InvalidRequestError(
                f"messages[{number}].{key[:100]}",
                f"{UNSUPPORTED}, and the chat template does not read it",
            )
    return plain
