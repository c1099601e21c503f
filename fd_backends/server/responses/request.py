"""Translates the body of `/v1/responses` into that of a chat completion."""

from __future__ import annotations

import re
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.server.parsed_request import ParsedRequest, RequestParser
from fd_backends.server.protocol.base import RequestModel, validate
from fd_backends.server.protocol.generation import ChatCompletionRequest
from fd_backends.server.protocol.responses import (
    NOTHING_IS_STORED,
    FunctionTool,
    InputItem,
    ResponsesRequest,
    TextFormat,
    TextPart,
)

_SAME_NAME: Final = (
    "parallel_tool_calls", "temperature", "top_p", "stream", "seed", "stop", "top_k", "min_p",
    "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "ignore_eos",
    "chat_template_kwargs",
)  # fmt: skip
_OWN_NAMES: Final = (
    (r"^messages.*", "input"),
    (r"^max_tokens$", "max_output_tokens"),
    (r"^response_format(\.json_schema)?", "text.format"),
    (r"(?<=\])\.function", ""),
)
"""How the name of a chat's field, in an error, becomes the name that the client used."""
_REPEATED: Final = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p",
    "top_logprobs", "truncation",
}  # fmt: skip


def read_response_request(parser: RequestParser, body: ResponsesRequest) -> ParsedRequest:
    """Prepare the request as the chat route would prepare the same conversation."""
    try:
        parsed = parser.chat(validate(ChatCompletionRequest, _as_chat(body)))
    except InvalidRequestError as error:
        raise type(error)(_own_name(error.field), error.problem) from None
    parsed.aliases = {name: _own_name(alias) for name, alias in parsed.aliases.items()}
    if body.store:
        parsed.warnings += (f"store has no effect: {NOTHING_IS_STORED}",)
    if body.text and body.text.verbosity != "medium":
        parsed.warnings += ("text.verbosity has no effect; ask for a length in `instructions`",)
    parsed.repeated_fields = _repeated_fields(body)
    return parsed


def _own_name(field: str) -> str:
    for pattern, replacement in _OWN_NAMES:
        field = re.sub(pattern, replacement, field)
    return field


def _repeated_fields(body: ResponsesRequest) -> dict[str, Any]:
    def as_given(part: Any) -> Any:
        is_model = isinstance(part, RequestModel)
        return part.model_dump(exclude_unset=True, by_alias=True) if is_model else part

    return body.model_dump(include=_REPEATED) | {
        "tools": [{"type": "function"} | as_given(tool) for tool in body.tools],
        "tool_choice": as_given(body.tool_choice),
        "text": {"format": {"type": "text"}} | (as_given(body.text) or {}),
        "reasoning": as_given(body.reasoning),
    }


def _as_chat(body: ResponsesRequest) -> dict[str, Any]:
    tools, choice = _tools_and_choice(body)
    return {name: getattr(body, name) for name in _SAME_NAME} | {
        "messages": _messages(body),
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "tool_choice": choice,
        "max_tokens": body.max_output_tokens,
        "response_format": _response_format(body.text.format if body.text else None),
        "reasoning_effort": body.reasoning.effort if body.reasoning else None,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        "top_logprobs": body.top_logprobs,
    }


def _tools_and_choice(body: ResponsesRequest) -> tuple[list[FunctionTool], Any]:
    if isinstance(choice := body.tool_choice, str):
        return body.tools, choice
    if choice.type == "function":
        return body.tools, {"type": "function", "function": {"name": choice.name}}
    allowed = {tool.name for tool in choice.tools}
    if unknown := allowed - {tool.name for tool in body.tools}:
        raise InvalidRequestError(
            "tool_choice", f"names {min(unknown)!r:.80}, which is not in tools"
        )
    return [tool for tool in body.tools if tool.name in allowed], choice.mode


def _function(tool: FunctionTool) -> dict[str, Any]:
    return {
        "name": tool.name,
        "description": tool.description,
        "parameters": tool.parameters,
        "strict": tool.strict,
        "return": tool.output_schema or tool.return_,
    }


def _response_format(format_: TextFormat | None) -> dict[str, Any] | None:
    if format_ is None or format_.type != "json_schema":
        return {"type": format_.type} if format_ else None
    return {"type": "json_schema", "json_schema": {"schema": format_.schema_}}


def _messages(body: ResponsesRequest) -> list[dict[str, Any]]:
    """The thinking, the text and the calls of one reply are separate items, but one message."""
    turns: list[dict[str, Any]] = []
    if body.instructions:
        turns.append({"role": "system", "content": body.instructions})
    if isinstance(body.input, str):
        return [*turns, {"role": "user", "content": body.input}]
    for item in body.input:
        if item.type == "function_call_output":
            result = _joined(item.output, "\n")
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type == "message" and item.role != "assistant":
            turns.append({"role": item.role, "content": _content(item.content)})
        elif item.type != "reasoning" or item.content or item.summary:
            if not (turns and _continues(turns[-1], item)):
                turns.append({"role": "assistant"})
            _add_to_reply(turns[-1], item)
    return turns


def _continues(turn: dict[str, Any], item: InputItem) -> bool:
    if turn["role"] != "assistant":
        return False
    if item.type == "reasoning":
        return not turn.keys() & {"content", "tool_calls"}
    return item.type == "function_call" or "tool_calls" in turn or "content" not in turn


def _add_to_reply(turn: dict[str, Any], item: InputItem) -> None:
    if item.type == "function_call":
        function = {"name": item.name, "arguments": item.arguments}
        turn.setdefault("tool_calls", []).append({"id": item.call_id, "function": function})
    else:
        key = "reasoning_content" if item.type == "reasoning" else "content"
        # The text is taken out first, so that Python can extend it in place.
        text = turn.pop(key, "")
        text += _joined(item.content, "") or _joined(item.summary, "\n")
        turn[key] = text


def _content(content: str | list[TextPart]) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content
    return [{"type": "text", "text": part.text} for part in content]


def _joined(content: str | list[TextPart], separator: str) -> str:
    return content if isinstance(content, str) else separator.join(part.text for part in content)
