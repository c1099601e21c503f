"""Rendering a conversation with its tools. `LLM.chat`, the command line and the server share it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

from fd_backends.tokenizer import Tokenizer
from fd_backends.tokenizer.chat_template import ChatPrompt
from fd_backends.tool_calls.conversation import Message, prepare_conversation
from fd_backends.tool_calls.formats import CallFormat
from fd_backends.tool_calls.template import template_source
from fd_backends.tool_calls.tools import Tools


def template_in_use(tokenizer: Tokenizer, variables: Mapping[str, Any], tools: Tools | None) -> str:
    """The source of the template that `variables` bring, or else of the model's own."""
    tokenizer.require("messages")
    template = variables.get("chat_template") or tokenizer.loaded.chat_template
    return template_source(template, has_tools=bool(tools))


def render_with_tools(
    tokenizer: Tokenizer,
    turns: list[Message],
    tools: Tools | None,
    variables: Mapping[str, Any],
    *,
    tool_call_parser: str,
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> tuple[ChatPrompt, CallFormat]:
    """Return the prompt for turns in OpenAI's format, and the format of the reply's calls."""
    try_template = partial(
        tokenizer.render_chat,
        add_generation_prompt=True,
        continue_final_message=False,
        options=variables,
    )
    template = template_in_use(tokenizer, variables, tools)
    conversation = prepare_conversation(turns, tools, template, tool_call_parser, try_template)
    prompt = tokenizer.render_chat(
        conversation.messages,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        options={**variables, **conversation.template_variables},
    )
    return prompt, conversation.format
