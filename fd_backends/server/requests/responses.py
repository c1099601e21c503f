"""Translates the body of `/v1/responses` into that of a chat completion."""

from __future__ import annotations

import json
import re
from typing import Any, Final

from fd_backends.contract import InvalidRequestError
from fd_backends.server.protocol.base import RequestModel, validate
from fd_backends.server.protocol.generation import ChatCompletionRequest
from fd_backends.server.protocol.responses import (
    NOTHING_IS_STORED,
    InputItem,
    ReasoningOptions,
    ResponsesRequest,
    TextFormat,
    TextPart,
)
from fd_backends.server.requests.parsed_request import ParsedRequest, RequestParser
from fd_backends.server.requests.responses_tools import ChatTools, flat_name

_SAME_NAME: Final = (
    "parallel_tool_calls", "temperature", "top_p", "stream", "seed", "stop", "top_k", "min_p",
    "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "ignore_eos",
    "chat_template_kwargs", "cache_salt",
)  # fmt: skip
_OWN_NAMES: Final = (
    (r"^messages.*", "input"),
    (r"^max_tokens$", "max_output_tokens"),
    (r"^response_format(\.json_schema)?", "text.format"),
    (r"(?<=\])\.function", ""),
)
"""How the name of a chat's field, in an error, becomes the name that the client used."""
_CALLS: Final = ("function_call", "custom_tool_call")
_REPEATED: Final = {
    "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p",
    "top_logprobs", "truncation",
}  # fmt: skip


def read_response_request(
    parser: RequestParser, body: ResponsesRequest, *, client: str = ""
) -> ParsedRequest:
    """Prepare the request as the chat route would prepare the same conversation."""
    tools = ChatTools(body)
    try:
        parsed = parser.chat(validate(ChatCompletionRequest, _as_chat(body, tools)), client=client)
    except InvalidRequestError as error:
        raise type(error)(_own_name(error.field), error.problem) from None
    parsed.aliases = {name: _own_name(alias) for name, alias in parsed.aliases.items()}
    if body.store:
        parsed.warnings += (f"store has no effect: {NOTHING_IS_STORED}",)
    if body.text and body.text.verbosity != "medium":
        parsed.warnings += ("text.verbosity has no effect; ask for a length in `instructions`",)
    if body.reasoning and body.reasoning.mode != "standard":
        parsed.warnings += ("reasoning.mode has no effect; the model has one way to think",)
    parsed.warnings += tuple(tools.warnings)
    parsed.declared_tools = tools.declared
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


def _as_chat(body: ResponsesRequest, tools: ChatTools) -> dict[str, Any]:
    return {name: getattr(body, name) for name in _SAME_NAME} | {
        "messages": _messages(body),
        "tools": tools.definitions,
        "tool_choice": tools.choice,
        "max_tokens": body.max_output_tokens,
        "response_format": _response_format(body.text.format if body.text else None),
        "reasoning_effort": body.reasoning.effort if body.reasoning else None,
        "logprobs": bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        "top_logprobs": body.top_logprobs,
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
    for item in _in_context(body.input, body.reasoning):
        if item.type in ("function_call_output", "custom_tool_call_output"):
            result = _content(item.output)
            turns.append({"role": "tool", "tool_call_id": item.call_id, "content": result})
        elif item.type == "message" and item.role != "assistant":
            turns.append({"role": item.role, "content": _content(item.content)})
        elif item.type != "reasoning" or item.content or item.summary:
            if not (turns and _continues(turns[-1], item)):
                turns.append({"role": "assistant"})
            _add_to_reply(turns[-1], item)
    return turns


def _in_context(items: list[InputItem], reasoning: ReasoningOptions | None) -> list[InputItem]:
    """Leave out the thinking of earlier turns, if `reasoning.context` asks for that."""
    if not (reasoning and reasoning.context == "current_turn"):
        return items
    start = max((at for at, item in enumerate(items) if item.role == "user"), default=0)
    return [item for at, item in enumerate(items) if at >= start or item.type != "reasoning"]


def _continues(turn: dict[str, Any], item: InputItem) -> bool:
    if turn["role"] != "assistant":
        return False
    if item.type == "reasoning":
        return not turn.keys() & {"content", "tool_calls"}
    return item.type in _CALLS or "tool_calls" in turn or "content" not in turn


def _add_to_reply(turn: dict[str, Any], item: InputItem) -> None:
    if item.type in _CALLS:
        arguments = item.arguments
        if item.type == "custom_tool_call":
            arguments = json.dumps({"input": item.input}, ensure_ascii=False)
        function = {"name": flat_name(item.namespace, item.name or ""), "arguments": arguments}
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
