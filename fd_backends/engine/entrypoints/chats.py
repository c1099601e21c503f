"""From the arguments of `chat`, or from a job's line, to requests that report their tool calls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, cast

from fd_backends.contract import InvalidRequestError
from fd_backends.engine.engine import Engine
from fd_backends.engine.entrypoints.arguments import Params, prepare_each
from fd_backends.engine.entrypoints.foreign_options import check_foreign_arguments
from fd_backends.engine.entrypoints.tokenization import Tokenization
from fd_backends.engine.entrypoints.translation import translate
from fd_backends.engine.inputs.chat import render_conversation
from fd_backends.engine.inputs.chat_options import CHAT_OPTIONS, ChatOptions
from fd_backends.engine.request import Request
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.tool_calls.tools import MAX_TOOLS

Conversation = Sequence[Mapping[str, Any]]


def own_options(method: str, keywords: Mapping[str, Any]) -> ChatOptions:
    """Return a call's chat options. Of other keywords, only vLLM's that ask for nothing pass."""
    own = {name: value for name, value in keywords.items() if name in CHAT_OPTIONS}
    check_foreign_arguments(method, {name: keywords[name] for name in keywords.keys() - own})
    template = own.get("chat_template")
    if template is not None and "{" not in checks.text("chat_template", template):
        raise checks.refuse("chat_template", "a Jinja template's text", template)
    return cast(ChatOptions, own)


def prepare_chats(
    engine: Engine,
    messages: Any,
    params: Params,
    options: ChatOptions,
    *,
    stream: bool,
    tokenization_kwargs: Mapping[str, Any] | None = None,
) -> list[Request]:
    """Prepare a request for one conversation, or for each in a list of them."""
    several = (
        isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    )
    if (asked := Tokenization.read(tokenization_kwargs)).add_special_tokens:
        raise InvalidRequestError("add_special_tokens", "must be False: the template writes them")
    # An iterator of tools must serve every conversation.
    options = options | {"tools": checks.items("tools", options.get("tools"), MAX_TOOLS)}

    def prepare(conversation: Any, own: SamplingParams) -> Request:
        own = asked.applied_to(own)
        return prepare_chat(engine, conversation, own, options=options, stream=stream)

    return prepare_each(engine, prepare, messages if several else [messages], params)


def prepare_chat(
    engine: Engine, messages: Any, params: SamplingParams, *, options: ChatOptions, **how: Any
) -> Request:
    """Prepare the request for one conversation. Its finished samples hold their `tool_calls`.

    `how` holds the keywords of `Engine.prepare`.
    """
    chat = render_conversation(engine, messages, options)
    return translate(engine, chat, params, **how).request
