"""`Client`: a bounded number of requests to the server under test, and what a check can find."""

from __future__ import annotations

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any, Final, Literal

import httpx

MAX_REQUESTS: Final = 160
_MAX_BYTES: Final = 64 << 20
_REFUSALS: Final = (400, 404, 405, 422, 501)
# Older versions of FastDeploy sample a temperature of 0 at 1. Its `top_p` goes no lower than this.
_GREEDY: Final = {"temperature": 0, "top_p": 1e-5, "seed": 1}


@dataclass(eq=False)
class FindingError(Exception):
    """Ends a check of a server with an outcome other than passed."""

    outcome: Literal["unsupported", "ignored", "wrong", "skipped"]
    subject: str
    expected: str = ""
    actual: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: {self.actual}" if self.actual else self.subject


class UnreachableError(Exception):
    """Nothing can be said about the server's answers."""


def _blames_a_field(reply: bytearray) -> bool:
    """FastDeploy's refusals have the status 500."""
    try:
        error = json.loads(reply)["error"]
        return bool(error["type"] == "invalid_request_error" and error["param"])
    except (ValueError, LookupError, TypeError):
        return False


class Client:
    """Sends the checks' requests to an OpenAI-compatible server, and limits their number."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        self.model = ""
        self.max_model_len: int | None = None
        self.gives_logprobs: bool | None = None
        """None until a check has tried it."""
        self._root = url.rstrip("/").removesuffix("/v1")
        self._sent = itertools.count(1)
        self._http = httpx.Client(
            base_url=f"{self._root}/v1",
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=timeout,
            # A server may close a connection just as the next request goes out on it.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def close(self) -> None:
        """Close the connections."""
        self._http.close()

    def choose_model(self, wanted: str | None) -> None:
        """Choose the served model to ask, and learn its context length if the server states it."""
        try:
            cards = {card["id"]: card for card in json.loads(self._send("GET", "models"))["data"]}
            self.model = wanted if wanted in cards and wanted else next(iter(cards))
        except (FindingError, ValueError, LookupError, TypeError, StopIteration) as error:
            raise UnreachableError(f"/v1/models lists no model: {error}") from error
        limit = cards[self.model].get("max_model_len")
        self.max_model_len = limit if isinstance(limit, int) else None

    def counter(self, ending: str) -> float | None:
        """The sum of the counters in `/metrics` whose names end so. None if there are none."""
        try:
            text = self._send("GET", f"{self._root}/metrics").decode(errors="replace")
        except (FindingError, UnreachableError):
            return None
        values = re.findall(rf"^[\w:]*{ending}(?:{{.*}})? ([\d.e+]+)", text, re.MULTILINE)
        return sum(map(float, values)) if values else None

    def rise(self, ending: str, before: float | None) -> int | None:
        """How far a `counter` has risen."""
        now = self.counter(ending)
        return None if now is None else round(now - (before or 0))

    def _send(self, method: str, route: str, body: Any = None) -> bytes:
        if next(self._sent) > MAX_REQUESTS:
            raise UnreachableError(f"the checks would send more than {MAX_REQUESTS} requests")
        data = bytearray()
        try:
            with self._http.stream(method, route, json=body) as response:
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > _MAX_BYTES:
                        raise FindingError("wrong", "the reply", "under 64 MiB", "more")
        except httpx.HTTPError as error:
            raise UnreachableError(f"{method} /v1/{route} failed: {error!r}") from error
        said = f"HTTP {response.status_code}: {data[:300].decode(errors='replace')}"
        if response.status_code in (401, 403, 429):
            raise UnreachableError(f"{method} /v1/{route} got {said}")
        if response.status_code != 200:
            refused = response.status_code in _REFUSALS or _blames_a_field(data)
            raise FindingError("unsupported" if refused else "wrong", "the request", "200", said)
        return bytes(data)

    def _post(self, prompt: str | list[int], chat: bool, fields: dict[str, Any]) -> bytes:
        messages = [{"role": "user", "content": prompt}]
        # A thinking model would spend the few tokens that it gets on its thinking.
        asking = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
        body = {"model": self.model, **_GREEDY, **(asking if chat else {"prompt": prompt})}
        return self._send("POST", "chat/completions" if chat else "completions", body | fields)

    def ask(self, prompt: str | list[int], *, chat: bool = False, **fields: Any) -> dict[str, Any]:
        """The first choice, with its `text` and the reply's `usage`."""
        reply = json.loads(self._post(prompt, chat, fields))
        choice: dict[str, Any] = reply["choices"][0]
        text = choice["message"]["content"] if chat else choice["text"]
        return choice | {"text": text or "", "usage": reply.get("usage")}

    def stream(self, prompt: str, *, chat: bool, **fields: Any) -> dict[str, Any]:
        """The `text` and `finish_reason` of the joined chunks."""
        lines = self._post(prompt, chat, fields | {"stream": True}).splitlines()
        payloads = [line[5:].strip() for line in lines if line.startswith(b"data:")]
        if not payloads:
            raise FindingError("ignored", "stream=true", "server-sent events", "none")
        if payloads.pop() != b"[DONE]":
            raise FindingError("wrong", "the stream's end", "data: [DONE]", repr(lines[-2:]))
        choices = [choice for payload in payloads for choice in json.loads(payload)["choices"]]
        texts = [choice["delta"].get("content") if chat else choice["text"] for choice in choices]
        reasons = [choice.get("finish_reason") for choice in choices]
        return {
            "text": "".join(filter(None, texts)),
            "finish_reason": next(filter(None, reasons), None),
        }
