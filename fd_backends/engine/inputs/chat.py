"""Renders a conversation with its tools. Python, the command line and the server all call this."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.engine.inputs.chat_options import (
    ChatOptions,
    read_flag,
    read_tools,
    template_variables,
)
from fd_backends.engine.inputs.turns import (
    Turn,
    read_turns,
    stricter_forms,
    with_system_in_last_user_turn,
)
from fd_backends.tokenizer import Tokenizer
from fd_backends.tokenizer.chat_template import ChatPrompt, TemplateRefusalError
from fd_backends.tokenizer.messages import SYSTEM_ROLES, checked_message, is_data
from fd_backends.tool_calls.conversation import call_format_for, prepare_conversation
from fd_backends.tool_calls.detection import choose_format
from fd_backends.tool_calls.formats import CallFormat
from fd_backends.tool_calls.template import template_source
from fd_backends.tool_calls.tools import Tools

if TYPE_CHECKING:
    from fd_backends.engine.engine import Engine

_DATA: Final = "content as data"
"""The key under which a tool's result waits, while its turn is adapted as text."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Chat:
    """A conversation that has become a prompt, and what its reply must follow."""

    prompt: str | Sequence[int]
    tools: Tools | None
    call_format: CallFormat
    """The format in which the reply writes its tool calls."""
    thinking_off: bool
    continued: str = ""
    """The final message's content, if it has the reply's role."""


def template_in_use(tokenizer: Tokenizer, variables: Mapping[str, Any], *, has_tools: bool) -> str:
    """The source of the template that `variables` bring, or else of the model's own."""
    own = None if tokenizer.loaded is None else tokenizer.loaded.chat_template
    return template_source(variables.get("chat_template") or own, has_tools=has_tools)


def render_conversation(engine: Engine, messages: Any, options: ChatOptions) -> Chat:
    """Render messages in OpenAI's format with the chat template. The prompt is a `ChatPrompt`."""
    engine.tokenizer.require("messages")
    tools, variables = read_tools(options), template_variables(options)
    template = template_in_use(engine.tokenizer, variables, has_tools=bool(tools))
    if variables.get("documents") and "documents" not in template:
        raise InvalidRequestError("documents", "the model's chat template has no place for them")
    continues = read_flag(options, "continue_final_message", default=False)
    opens_reply = read_flag(options, "add_generation_prompt", default=not continues)
    if continues and opens_reply:
        problem = "must be false with continue_final_message"
        raise InvalidRequestError("add_generation_prompt", problem)
    turns = read_turns(messages, template)
    renderer = _Renderer(
        tokenizer=engine.tokenizer,
        parser=engine.options.tool_call_parser,
        thinking_marks=engine.thinking_marks,
        template=template,
        tools=tools,
        variables=variables,
        opens_reply=opens_reply,
        continues=continues,
    )
    prompt, format_ = _first_that_fits(renderer.render, turns)
    if continues and format_.headers and tools and tools.choice != "none":
        problem = (
            "must be none with continue_final_message: this model cannot call within a message"
        )
        raise InvalidRequestError("tool_choice", problem)
    is_continued = turns[-1]["role"] == "assistant" or not opens_reply
    return Chat(
        prompt=prompt,
        tools=tools,
        call_format=replace(format_, answer_tags=None) if continues else format_,
        thinking_off=variables.get("enable_thinking") is False,
        continued=checked_message(turns[-1])["content"] if is_continued else "",
    )


def rendered_by_caller(engine: Engine, prompt: str | Sequence[int], options: ChatOptions) -> Chat:
    """Describe a chat whose prompt goes through no template, and whose reply may call tools."""
    tools = read_tools(options)
    template = template_in_use(engine.tokenizer, {}, has_tools=True) if tools else ""
    format_ = call_format_for(tools, choose_format(template, engine.options.tool_call_parser))
    continues = read_flag(options, "continue_final_message", default=False)
    return Chat(
        prompt=prompt,
        tools=tools,
        call_format=replace(format_, answer_tags=None) if continues else format_,
        thinking_off=template_variables(options).get("enable_thinking") is False,
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class _Renderer:
    """Renders turns with one request's template, tools and variables."""

    tokenizer: Tokenizer
    parser: str
    thinking_marks: Collection[str]
    template: str
    tools: Tools | None
    variables: Mapping[str, Any]
    opens_reply: bool
    continues: bool

    def render(self, turns: list[Turn]) -> tuple[ChatPrompt, CallFormat]:
        """Return the prompt, and the format of the reply's calls."""
        tools, escaper = self.tools, self.tokenizer.escaper(self.variables, self.thinking_marks)
        if tools and escaper:  # They may be described in a system turn, whose content is trusted.
            tools = replace(tools, definitions=escaper.escape(tools.definitions))
        try_template = partial(
            self.tokenizer.render_chat,
            add_generation_prompt=True,
            continue_final_message=False,
            options=self.variables,
        )
        as_text = [*map(_with_data_as_text, turns)]
        conversation = prepare_conversation(
            as_text, tools, self.template, self.parser, try_template
        )
        for turn in conversation.messages:
            # Without tools, the template gets a result as the caller gave it, as in transformers.
            if (data := turn.pop(_DATA, None)) is not None and not tools:
                turn["content"] = data
        prompt = self.tokenizer.render_chat(
            conversation.messages,
            add_generation_prompt=self.opens_reply,
            continue_final_message=self.continues,
            options={**self.variables, **conversation.template_variables},
            escaper=escaper,
        )
        return prompt, conversation.format


def _with_data_as_text(turn: Turn) -> Turn:
    return checked_message(turn) | {_DATA: turn["content"]} if is_data(turn["content"]) else turn


def _first_that_fits(
    render: Callable[[list[Turn]], tuple[ChatPrompt, CallFormat]], turns: list[Turn]
) -> tuple[ChatPrompt, CallFormat]:
    """Render the turns as they are, or else in a stricter form that the template shows in full."""
    incomplete, refusal = None, None
    for form in itertools.chain([turns], stricter_forms(turns)):
        try:
            prompt, format_ = render(form)
        except TemplateRefusalError as error:
            refusal = error
            continue
        if prompt.roles_left_out.isdisjoint(SYSTEM_ROLES):
            return prompt, format_
        incomplete = incomplete or (prompt, format_)
    if not incomplete:
        assert refusal
        raise refusal
    if moved := with_system_in_last_user_turn(form):
        with contextlib.suppress(TemplateRefusalError):
            prompt, format_ = render(moved)
            if prompt.roles_left_out < incomplete[0].roles_left_out:
                return prompt, format_
    return incomplete
