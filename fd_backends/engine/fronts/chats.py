"""From the arguments of `chat` to requests: conversations, tools and the template's options."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.engine.engine import Engine
from fd_backends.engine.fronts.arguments import Params, prepare_each
from fd_backends.engine.fronts.tokenization import Tokenization
from fd_backends.engine.inputs.chat import render_with_tools
from fd_backends.engine.inputs.request import Request, report_tool_calls
from fd_backends.guided import GuidedDecodingParams
from fd_backends.guided.params import constraint_of
from fd_backends.sampling import SamplingParams
from fd_backends.support import checks
from fd_backends.tokenizer.messages import MOST_MESSAGES, checked_message
from fd_backends.tool_calls.formats import CallFormat
from fd_backends.tool_calls.parser import CallPatterns
from fd_backends.tool_calls.tools import MOST_TOOLS, CallRules, Tools, check_tools

Conversation = Sequence[Mapping[str, Any]]
Tool = Mapping[str, Any] | Callable[..., Any]
"""A tool in OpenAI's format, or a Python function with type hints and a docstring."""
ToolChoice = str | Mapping[str, Any]
"""One of "auto", "required" and "none", or `{"type": "function", "function": {"name": ...}}`."""

_CHOICES: Final = ("none", "auto", "required")


@dataclass(frozen=True)
class ChatOptions:
    """How a call's conversations go through the chat template."""

    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] | None = None
    chat_template: str | None = None
    tools: Sequence[Tool] | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @cached_property
    def variables(self) -> Mapping[str, Any]:
        """The template's variables, with the template itself if it is not the model's."""
        if not isinstance(variables := self.chat_template_kwargs or {}, Mapping):
            raise checks.refuse("chat_template_kwargs", "a dict", variables)
        for name in ("chat_template", "tools"):
            if name in variables and getattr(self, name):
                raise InvalidRequestError(name, "stands in chat_template_kwargs too")
        if self.chat_template is None:
            return variables
        if "{" not in checks.text("chat_template", self.chat_template):
            raise checks.refuse("chat_template", "a Jinja template's text", self.chat_template)
        return {**variables, "chat_template": self.chat_template}

    @cached_property
    def checked_tools(self) -> Tools | None:
        """The tools and the choice among them. None if there are no tools."""
        given = checks.items("tools", self.tools, MOST_TOOLS)
        definitions = [_definition(f"tools[{at}]", tool) for at, tool in enumerate(given)]
        parallel = checks.boolean("parallel_tool_calls", self.parallel_tool_calls)
        match self.tool_choice:
            case {"function": {"name": str(name)}}:
                return check_tools(definitions, "named", name, parallel=parallel)
            case other:
                choice: Any = checks.one_of("tool_choice", other, _CHOICES)
                return check_tools(definitions, choice, None, parallel=parallel)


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

    def prepare(conversation: Any, own: SamplingParams) -> Request:
        own = asked.applied_to(own)
        return prepare_chat(engine, conversation, own, options=options, stream=stream)

    return prepare_each(prepare, messages if several else [messages], params)


def prepare_chat(
    engine: Engine, messages: Any, params: SamplingParams, *, options: ChatOptions, stream: bool
) -> Request:
    """Render a conversation, and prepare its request. Its tool calls are valid by construction.

    Without tools, the template gets the messages as they are, as it does in transformers.
    """
    tools, continues = options.checked_tools, options.continue_final_message
    ending = {
        "add_generation_prompt": options.add_generation_prompt and not continues,
        "continue_final_message": continues,
    }
    params, rules = params.clone(), None
    if options.variables.get("enable_thinking") is False and params.enable_thinking is None:
        object.__setattr__(params, "enable_thinking", False)
    if tools is None:
        prompt = engine.tokenizer.render_chat(messages, options=options.variables, **ending)
    else:
        prompt, format_ = render_with_tools(
            engine.tokenizer,
            _turns(messages),
            tools,
            options.variables,
            tool_call_parser=engine.options.tool_call_parser,
            **ending,
        )
        if continues:
            format_ = dataclasses.replace(format_, answer_tags=None)
        if tools.choice != "none" and params.max_tokens != 0:
            params, rules = _constrained_to_calls(params, tools, format_)
    request = engine.prepare(prompt, params, add_special_tokens=False, stream=stream)
    if rules:
        report_tool_calls(request, CallPatterns(rules))
    return request


def _constrained_to_calls(
    params: SamplingParams, tools: Tools, format_: CallFormat
) -> tuple[SamplingParams, CallRules]:
    """As on the server, a JSON constraint applies to a reply that makes no call."""
    schema, spacing = None, {}
    if own := params.guided_decoding or params.structured_outputs:
        constraint = constraint_of(own)
        if "json" not in constraint.kind:
            raise constraint.refuse("cannot be combined with tools")
        schema, spacing = json.loads(constraint.source), {"max_whitespace": own.max_whitespace}
    rules = CallRules.of(tools, format_, schema)
    guided = GuidedDecodingParams(structural_tag=rules.as_structural_tag(), **spacing)  # type: ignore[arg-type]
    return dataclasses.replace(params, guided_decoding=guided, structured_outputs=None), rules


def _definition(field: str, tool: Any) -> dict[str, Any]:
    if callable(tool):
        from transformers.utils.chat_template_utils import get_json_schema

        try:
            return dict(get_json_schema(tool))
        except Exception as error:  # Its errors share no base.
            raise InvalidRequestError(field, str(error)) from error
    if isinstance(tool, Mapping) and "name" in tool:  # The function alone, without its wrapper.
        function = {key: value for key, value in tool.items() if key != "type"}
        tool = {"type": tool.get("type", "function"), "function": function}
    match tool:
        case {"function": {"name": str(name)} as function} if name and (
            tool.get("type", "function") == "function"
            and isinstance(function.get("parameters") or {}, Mapping)
        ):
            return dict(tool)
    wanted = '{"type": "function", "function": {"name": ..., "parameters": ...}}, or a function'
    raise checks.refuse(field, wanted, tool)


def _turns(messages: Any) -> list[dict[str, Any]]:
    """Check what adapting a conversation to its template relies on."""
    turns = []
    for message in checks.items("messages", messages, MOST_MESSAGES):
        plain = checked_message(message)
        for call in checks.items("messages", message.get("tool_calls"), MOST_MESSAGES):
            match call:
                case {"function": {"name": str()}}:
                    continue
            raise checks.refuse("messages", "a list whose `tool_calls` each name a function", call)
        turns.append(plain if message["role"] == "tool" else dict(message))
    if not turns:
        raise InvalidRequestError("messages", "is empty")
    return turns
