"""A chat request's messages, rendered through the model's template."""

from __future__ import annotations

import contextlib
import json
from typing import Any, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.server.options import ServerOptions
from fd_backends.server.protocol.base import MISSING
from fd_backends.server.protocol.chat import ChatFields, ChatMessage, ToolCall
from fd_backends.server.tools import CLOSING, OPENING, Tools
from fd_backends.support import checks
from fd_backends.tokenizer import Tokenizer
from fd_backends.tokenizer.messages import content_text


class Chat(NamedTuple):
    """A conversation that has been rendered as a prompt."""

    text: str
    thinking_off: bool
    continued: str
    """The final message's content, if it has the reply's role. `echo` repeats it."""


def _content(message: ChatMessage) -> str:
    if isinstance(message.content, str):
        return message.content
    return content_text([{"text": part.text or part.refusal} for part in message.content])


def _call(call: ToolCall) -> dict[str, Any]:
    """Templates expect the arguments as an object. A call that was cut short keeps its text."""
    arguments = call.function.arguments or "{}"
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _turn(message: ChatMessage, template: str) -> dict[str, Any]:
    role = message.role
    turn: dict[str, Any] = {
        "role": "system" if role == "developer" and role not in template else role,
        "content": _content(message),
    }
    if message.name is not None:
        turn["name"] = message.name
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    thinking = message.reasoning if message.reasoning_content is None else message.reasoning_content
    if thinking:
        turn["reasoning_content"] = thinking
    calls = [_call(call) for call in message.tool_calls or ()]
    if calls and "tool_calls" in template:
        turn["tool_calls"] = calls
    else:
        for call in calls:
            turn["content"] += (
                f"{OPENING}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSING}"
            )
    return turn


def _template_options(body: ChatFields, options: ServerOptions) -> dict[str, Any]:
    given = body.chat_template_kwargs or {}
    own = body.chat_template or given.get("chat_template")
    if own and not options.trust_request_chat_template:  # A template is a program.
        raise InvalidRequestError("chat_template", "needs --trust-request-chat-template")
    template = checks.text("chat_template", own) if own else options.chat_template
    documents = {} if body.documents is None else {"documents": body.documents}
    return given | documents | ({"chat_template": template} if template else {})


def read_chat(
    body: ChatFields, tools: Tools | None, tokenizer: Tokenizer, options: ServerOptions
) -> Chat:
    """Render the request's messages and tools with the chat template."""
    tokenizer.require("messages")
    kwargs = _template_options(body, options)
    template = str(kwargs.get("chat_template") or tokenizer.loaded.chat_template)
    turns = [_turn(message, template) for message in body.messages or ()]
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
        return Chat("".join(turn["content"] for turn in turns), thinking_off, "")
    if tools and "tools" in template:
        if tools.choice == "auto" and OPENING not in template:
            raise InvalidRequestError(
                "tool_choice",
                f"auto finds only calls written in {OPENING} tags, which this model's chat "
                "template does not use; name a function, or give required or none",
            )
        kwargs["tools"] = tools.definitions
    elif tools and turns[0]["role"] == "system":
        turns[0]["content"] += f"\n\n{tools.description()}"
    elif tools:
        turns.insert(0, {"role": "system", "content": tools.description()})
    text = tokenizer.render_chat(
        turns, add_generation_prompt=opens_reply, continue_final_message=continues, options=kwargs
    )
    return Chat(
        text,
        thinking_off,
        turns[-1]["content"] * (turns[-1]["role"] == "assistant" or not opens_reply),
    )
