"""Writes a chat's reply as a response object, or as the events of a streamed one."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import Any

from fd_backends.engine import CompletionOutput, Engine, RequestOutput
from fd_backends.server.http.errors import ApiError
from fd_backends.server.replies import logprobs
from fd_backends.server.replies.responses_items import Event, OutputItems
from fd_backends.server.replies.writer import ReplyWriter
from fd_backends.server.requests.parsed_request import ParsedRequest


class ResponseWriter(ReplyWriter):
    """Writes the reasoning, content and tool calls of a request's one sample as output items."""

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        super().__init__(parsed, engine, model)
        self._response: dict[str, Any] = parsed.repeated_fields | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": self._created,
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            "background": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._parser = self._new_parser(0)
        self._items = OutputItems(self._id, parsed.declared_tools)
        self._numbers = itertools.count()
        self._token_ids_so_far: list[int] = []
        self._has_thought = self._has_text = False
        self._waiting_logprobs: list[Any] = []
        """Those of the tokens since the last text, such as the first half of a character."""
        self._finish_reason: str | None = None
        self._extra_fields: dict[str, Any] = {}

    def opening(self) -> list[Event]:
        names = "response.created", "response.in_progress"
        return self._numbered([{"type": name, "response": self._response} for name in names])

    def chunks(self, deltas: Mapping[int, RequestOutput]) -> list[Event]:
        events: list[Event] = []
        for number, result in deltas.items():
            first = self._record_result(number, result)
            if warnings := self._parsed.warnings + first.warnings:
                self._extra_fields["warnings"] = warnings
            for output in result.outputs:
                self._record_sample(output)
                events += self._events(output)
                if output.finish_reason:
                    self._extra_fields["weight_version"] = first.weight_version
        return self._numbered(events)

    def whole(self, results: Mapping[int, RequestOutput]) -> dict[str, Any]:
        self.chunks(results)
        return self._final_response()

    def ending(self) -> bytes:
        response = self._final_response()
        return self.encode(
            self._numbered([{"type": f"response.{response['status']}", "response": response}])
        )

    def failure(self, refusal: ApiError) -> bytes:
        events = self._items.close("incomplete")
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        error = {"code": code, "message": refusal.body()["error"]["message"]}
        failed = {"status": "failed", "error": error, "incomplete_details": None}
        events.append({"type": "response.failed", "response": self._final_response() | failed})
        return self.encode(self._numbered(events))

    def event_start(self, chunk: dict[str, Any]) -> bytes:
        return b"event: %b\ndata: " % chunk["type"].encode()

    def _numbered(self, events: list[Event]) -> list[Event]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _events(self, output: CompletionOutput) -> list[Event]:
        parsed, items, parts = self._parsed, self._items, self._parser.read(output)
        events: list[Event] = []
        self._token_ids_so_far += output.token_ids
        if parsed.logprobs is not None:
            scores = logprobs.for_chat(output.logprobs or (), parsed.logprobs, parsed.tokens_as_ids)
            self._waiting_logprobs += scores["content"]
        self._has_thought |= parts.reasoning is not None
        if parts.reasoning:
            events += items.add_text("reasoning", parts.reasoning, [])
        self._finish_reason = parts.finish_reason
        is_empty = self._finish_reason == "stop" and not self._has_text
        if parts.content or is_empty:
            events += items.add_text("message", parts.content, self._waiting_logprobs)
            self._waiting_logprobs, self._has_text = [], True
        for call in parts.calls:
            events += items.add_call(call)
        if self._finish_reason:
            events += items.close(self._status(), self._waiting_logprobs)
        return events

    def _status(self) -> str:
        return "completed" if self._finish_reason in ("stop", "tool_calls") else "incomplete"

    def _final_response(self) -> dict[str, Any]:
        usage, is_cut = self._usage(), self._finish_reason == "length"
        return {
            **self._response,
            **self._extra_fields,
            "status": self._status(),
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self._items.finished,
            "usage": {
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": usage["prompt_tokens_details"] | {"cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": usage["total_tokens"],
            },
        }

    def _reasoning_tokens(self) -> int:
        if not self._has_thought:
            return 0
        ids, piece = self._token_ids_so_far, self._engine.token_bytes
        return self._parsed.reply_format.count_reasoning_tokens(ids, piece)
