"""`OutputItems`: a reply's thinking, text and calls as items, and the events that build them."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any, Final

from fd_backends.server.requests.responses_tools import DeclaredTool
from fd_backends.tool_calls.parser import CallDelta

Event = dict[str, Any]

_TEXT_KINDS: Final = {"reasoning": "reasoning_text", "message": "output_text"}
_ID_PREFIXES: Final = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}


class OutputItems:
    """Takes a reply's parts in order. One item is open, until one of another kind comes."""

    def __init__(self, reply_id: str, tools: Mapping[str, DeclaredTool]) -> None:
        self._tools = tools
        self._reply_id = reply_id
        self.finished: list[dict[str, Any]] = []
        self._open: dict[str, Any] | None = None
        """The open item, without its text or its arguments."""
        self._pieces: list[str] = []
        self._logprobs: list[Any] = []

    def add_text(self, kind: str, text: str, logprobs: list[Any]) -> list[Event]:
        """Add to the "reasoning" or the "message" item, and return the events for that."""
        events = []
        if not (self._open and self._open["type"] == kind):
            own: dict[str, Any] = {"role": "assistant"} if kind == "message" else {"summary": []}
            events += self._start(kind, {**own, "content": []})
            events.append(self._part_event("content_part.added", part=self._part(kind)))
        self._pieces.append(text)
        self._logprobs += logprobs
        scores = {"logprobs": logprobs} if kind == "message" else {}
        return [*events, self._part_event(f"{_TEXT_KINDS[kind]}.delta", delta=text, **scores)]

    def add_call(self, call: CallDelta) -> list[Event]:
        """Add a call, or the next piece of its arguments."""
        events = []
        if call.id is not None:
            tool = self._tools[call.name]
            own = {"call_id": call.id, "name": tool.name}
            own |= {"namespace": tool.namespace} if tool.namespace else {}
            if tool.is_custom:
                events += self._start("custom_tool_call", own | {"input": ""})
            else:
                events += self._start("function_call", own | {"arguments": ""})
        self._pieces.append(call.arguments)
        if self._open and self._open["type"] == "custom_tool_call":
            return events  # Its input is known once the JSON around it is whole.
        return [*events, self._event("function_call_arguments.delta", delta=call.arguments)]

    def close(self, status: str = "completed", logprobs: list[Any] | None = None) -> list[Event]:
        """End the open item, if any. A message also gets the logprobs that have no text."""
        if (item := self._open) is None:
            return []
        kind, text = item["type"], "".join(self._pieces)
        if kind == "function_call":
            item = item | {"arguments": text}
            events = [
                self._event("function_call_arguments.done", name=item["name"], arguments=text)
            ]
        elif kind == "custom_tool_call":
            with contextlib.suppress(ValueError):  # A call that was cut short has no input.
                item = item | {"input": json.loads(text)["input"]}
            events = [
                self._event("custom_tool_call_input.delta", delta=item["input"]),
                self._event("custom_tool_call_input.done", input=item["input"]),
            ]
        else:
            self._logprobs += logprobs or ()
            item = item | {"content": [part := self._part(kind)]}
            scores = {"logprobs": part["logprobs"]} if kind == "message" else {}
            events = [
                self._part_event(f"{_TEXT_KINDS[kind]}.done", text=text, **scores),
                self._part_event("content_part.done", part=part),
            ]
        events.append(self._item_event("done", item | {"status": status}))
        self.finished.append(item | {"status": status})
        self._open, self._pieces, self._logprobs = None, [], []
        return events

    def _start(self, kind: str, fields: dict[str, Any]) -> list[Event]:
        events = self.close()
        id_ = f"{_ID_PREFIXES[kind]}_{self._reply_id}{len(self.finished)}"
        self._open = {"id": id_, "type": kind, "status": "in_progress", **fields}
        return [*events, self._item_event("added", self._open)]

    def _part(self, kind: str) -> dict[str, Any]:
        own = {"annotations": [], "logprobs": [*self._logprobs]} if kind == "message" else {}
        return {"type": _TEXT_KINDS[kind], "text": "".join(self._pieces), **own}

    def _item_event(self, stage: str, item: dict[str, Any]) -> Event:
        place = len(self.finished)
        return {"type": f"response.output_item.{stage}", "output_index": place, "item": item}

    def _event(self, name: str, /, **fields: Any) -> Event:
        assert self._open
        place = {"item_id": self._open["id"], "output_index": len(self.finished)}
        return {"type": f"response.{name}", **place, **fields}

    def _part_event(self, name: str, **fields: Any) -> Event:
        return self._event(name, content_index=0, **fields)
