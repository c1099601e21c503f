"""A chat request's messages, rendered through the model's template."""

from __future__ import annotations

import contextlib
import json
from typing import Any, Final, NamedTuple

from fd_backends.contract import InvalidRequestError
from fd_backends.server.fields import Fields
from fd_backends.server.options import ServerOptions
from fd_backends.server.tools import CLOSING, OPENING, Tools
from fd_backends.support import checks
from fd_backends.tokenizer.tokenizer import Tokenizer

_ROLES: Final = ("system", "developer", "user", "assistant", "tool")
# A client replays a reply as it came, with whatever its SDK or this server added.
_REPLAYED: Final = (
    "parsed", "refusal", "annotations", "prompt_token_ids", "completion_token_ids",
    "prompt_tokens", "completion_tokens",
)  # fmt: skip


class Chat(NamedTuple):
    text: str
    thinking_off: bool
    continued: str
    """The final message's content, if it has the reply's role. `echo` repeats it."""


def _content(message: Fields) -> str:
    name, content = message.name("content"), message.take("content", "")
    if not isinstance(content, list):
        return checks.text(name, content, may_be_empty=True)
    parts = [Fields(part, f"{name}[{at}]") for at, part in enumerate(content)]
    kinds = [
        checks.one_of(part.name("type"), part.take("type", "text"), ("text", "refusal"))
        for part in parts
    ]
    return "\n".join(
        checks.text(part.name(kind), part.require(kind), may_be_empty=True)
        for part, kind in zip(parts, kinds, strict=True)
    )


def _call(call: Fields) -> dict[str, Any]:
    """Templates expect the arguments as an object. A call that was cut short keeps its text."""
    function = call.object("function")
    name, arguments = function.text("name"), function.take("arguments") or "{}"
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    named = {"name": name, "arguments": arguments}
    return {"id": call.take("id"), "type": "function", "function": named}


def _turn(message: Fields, template: str) -> dict[str, Any]:
    role = checks.one_of(message.name("role"), message.require("role"), _ROLES)
    turn: dict[str, Any] = {
        "role": "system" if role == "developer" and role not in template else role,
        "content": _content(message),
    }
    turn |= {key: message.take(key) for key in ("name", "tool_call_id") if key in message}
    if thinking := message.take("reasoning_content", message.take("reasoning")):
        turn["reasoning_content"] = thinking
    calls = [_call(call) for call in message.objects("tool_calls", 4096)]
    if calls and "tool_calls" in template:
        turn["tool_calls"] = calls
    else:
        for call in calls:
            turn["content"] += (
                f"{OPENING}\n{json.dumps(call['function'], ensure_ascii=False)}\n{CLOSING}"
            )
    message.drop(_REPLAYED)
    message.finish({"type": "text"})
    return turn


def _template_options(body: Fields, options: ServerOptions) -> dict[str, Any]:
    if not isinstance(given := body.take("chat_template_kwargs", {}), dict):
        raise checks.refuse("chat_template_kwargs", "a JSON object", given)
    own = [text for text in (body.take("chat_template"), given.get("chat_template")) if text]
    if own and not options.trust_request_chat_template:  # A template is a program.
        raise InvalidRequestError("chat_template", "needs --trust-request-chat-template")
    template = checks.text("chat_template", own[0]) if own else options.chat_template
    documents = {"documents": body.take("documents")} if "documents" in body else {}
    return given | documents | ({"chat_template": template} if template else {})


def read_chat(
    body: Fields, tools: Tools | None, tokenizer: Tokenizer, options: ServerOptions
) -> Chat:
    tokenizer.require("messages")
    kwargs = _template_options(body, options)
    template = str(kwargs.get("chat_template") or tokenizer.loaded.chat_template)
    turns = [_turn(message, template) for message in body.objects("messages", 100_000)]
    if not turns:
        raise InvalidRequestError("messages", "is missing or empty")
    if "documents" in kwargs and "documents" not in template:
        raise InvalidRequestError("documents", "the model's chat template has no place for them")
    continues = body.flag("continue_final_message")
    opens_reply = body.flag("add_generation_prompt", not continues)
    thinking_off = kwargs.get("enable_thinking") is False
    if body.flag("disable_chat_template"):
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
