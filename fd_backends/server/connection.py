"""Reads a request and writes its reply, for a client that may send too much, stall or leave."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Final

import async_timeout
import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from fd_backends.contract import InvalidRequestError
from fd_backends.server.errors import ApiError
from fd_backends.server.options import MOST_BODY_BYTES, MOST_BRACKETS
from fd_backends.server.protocol.base import Body, validate
from fd_backends.support import checks

_PIECE_BYTES: Final = 1 << 18


class ClientLeftError(Exception):
    """Raised when the client has hung up, or has read nothing for too long."""


def parse(model: type[Body], body: bytes, query: Mapping[str, str] | None = None) -> Body:
    """Decode a JSON body within the server's limits, and validate it as `model`.

    Fields of `query` are used where the body lacks them. A large body takes long, so call this off
    the event loop.
    """
    if body.count(b"[") + body.count(b"{") > MOST_BRACKETS:
        raise ApiError(413, f"the body has more than {MOST_BRACKETS:,} opening brackets")
    try:
        value = msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidRequestError("the body", f"is not valid JSON: {error}") from None
    checks.nesting("the body", value)
    return validate(model, {**query, **value} if query and isinstance(value, dict) else value)


def events(payloads: Iterable[Any]) -> bytes:
    """Encode each payload as one server-sent event."""
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(payload) for payload in payloads])


class Connection(Response):
    """Reads one request's body and writes its reply, with a time limit on each wait.

    A route returns it as its response, and it then runs `handle`. Because it reads the request
    itself, it also sees the client hang up. An error from `handle` is sent in OpenAI's format.
    """

    def __init__(
        self,
        handle: Callable[[Connection], Awaitable[None]],
        timeout: float,
        on_error: Callable[[ApiError], None],
    ) -> None:
        super().__init__()
        self.arrival = time.monotonic()
        self._handle, self._timeout, self._on_error = handle, timeout, on_error
        self._started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send_message = scope, receive, send
        with contextlib.suppress(ClientLeftError):
            try:
                await self._handle(self)
            except ClientLeftError:
                raise
            except Exception as error:
                self._on_error(refusal := ApiError.of(error))
                if self._started:
                    await self.end_stream(refusal.body())
                else:
                    await self.send_json(msgspec.json.encode(refusal.body()), refusal.status)

    async def read_body(self) -> bytes:
        """Read the whole body. Raises a 413 if it is too large, and a 408 if it stalls."""
        too_large = ApiError(413, f"the body is larger than {MOST_BODY_BYTES >> 20} MiB")
        if int(Headers(scope=self._scope).get("content-length", 0)) > MOST_BODY_BYTES:
            raise too_large
        body, more = bytearray(), True
        while more:
            try:
                message = await asyncio.wait_for(self._receive(), self._timeout)
            except asyncio.TimeoutError:
                raise ApiError(408, f"the body stalled for {self._timeout:g} s") from None
            if message["type"] == "http.disconnect":
                raise ClientLeftError
            body += message.get("body", b"")
            if len(body) > MOST_BODY_BYTES:
                raise too_large
            more = message.get("more_body", False)
        return bytes(body)

    async def unless_client_leaves(self, work: Awaitable[None]) -> None:
        """Await `work`, but cancel it and raise `ClientLeftError` if the client hangs up.

        Call this after `read_body`, when a hang-up is the only message that can still arrive.
        """
        tasks = asyncio.ensure_future(work), asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if not tasks[0].done():
            raise ClientLeftError
        tasks[0].result()

    async def _send(self, message: Message) -> None:
        try:
            async with async_timeout.timeout(self._timeout):
                await self._send_message(message)
        except asyncio.TimeoutError:
            raise ClientLeftError from None

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        self._started = True
        raw = Headers(headers).raw
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Send part of the reply. It goes in pieces, so the time limit applies to each piece."""
        for start in range(0, len(data), _PIECE_BYTES):
            piece, more = data[start : start + _PIECE_BYTES], start + _PIECE_BYTES < len(data)
            await self._send(
                {"type": "http.response.body", "body": piece, "more_body": more or not last}
            )

    async def send_json(self, data: bytes, status: int = 200) -> None:
        """Send a whole reply, which is already encoded as JSON."""
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        await self._start(status, headers | ({"retry-after": "1"} if status == 429 else {}))
        await self.write(data, last=True)

    async def start_stream(self) -> None:
        """Send the headers of a stream of server-sent events."""
        kind = "text/event-stream; charset=utf-8"
        await self._start(200, {"content-type": kind, "cache-control": "no-cache"})

    async def end_stream(self, *payloads: Any) -> None:
        """Send any last events, and then the `[DONE]` event that ends a stream."""
        await self.write(events(payloads) + b"data: [DONE]\n\n", last=True)
