"""Writes a chat's reply as a response object, or as the events of a streamed one."""

from __future__ import annotations

import itertools
import uuid
from collections.abc import Mapping
from typing import Any

from fd_backends.engine import Engine, RequestOutput
from fd_backends.server.http.errors import ApiError
from fd_backends.server.replies.responses_items import Event, OutputItems
from fd_backends.server.replies.writer import ChatWriter
from fd_backends.server.requests.parsed_request import ParsedRequest


class ResponseWriter(ChatWriter):
    """Has `ChatWriter` split off thinking and tool calls, and rewrites its chunks as events."""

    def __init__(self, parsed: ParsedRequest, engine: Engine, model: str) -> None:
        super().__init__(parsed, engine, model)
        id_ = parsed.reply_id or uuid.uuid4().hex
        self._response: dict[str, Any] = parsed.repeated_fields | {
            "id": f"resp_{id_}",
            "object": "response",
            "created_at": self._head["created"],
            "model": model,
            "status": "in_progress",
            "output": [],
            "store": False,
            "background": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        self._items = OutputItems(id_, parsed.declared_tools)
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
        for result in deltas.values():
            self._token_ids_so_far += [id_ for one in result.outputs for id_ in one.token_ids]
        return self._numbered(
            [one for chunk in super().chunks(deltas) for one in self._read(chunk)]
        )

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

    def _read(self, chunk: dict[str, Any]) -> list[Event]:
        [choice], items = chunk["choices"], self._items
        events: list[Event] = []
        message = choice["delta" if self._parsed.stream else "message"]
        self._waiting_logprobs += choice["logprobs"]["content"] if choice["logprobs"] else ()
        if "warnings" in chunk:
            self._extra_fields["warnings"] = chunk["warnings"]
        self._has_thought |= "reasoning" in message
        if thinking := message.get("reasoning"):
            events += items.add_text("reasoning", thinking, [])
        self._finish_reason = choice["finish_reason"]
        is_empty = self._finish_reason == "stop" and not self._has_text
        if message["content"] or is_empty:
            events += items.add_text("message", message["content"] or "", self._waiting_logprobs)
            self._waiting_logprobs, self._has_text = [], True
        for call in message.get("tool_calls", ()):
            events += items.add_call(call)
        if self._finish_reason:
            self._extra_fields["weight_version"] = choice["weight_version"]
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
        """How many tokens were drawn up to the end of the mark that ends the thinking."""
        if not self._has_thought:
            return 0
        mark, recent = self._engine.thinking_marks[-1].encode(), b""
        for count, id_ in enumerate(self._token_ids_so_far, start=1):
            if mark in (recent := recent[-len(mark) :] + self._engine.token_bytes(id_)):
                return count
        return len(self._token_ids_so_far)
