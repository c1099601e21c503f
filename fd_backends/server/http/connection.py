"""Reads a request and writes its reply, for a client that may send too much, stall or leave."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Final

import async_timeout
import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from fd_backends.contract import InvalidRequestError
from fd_backends.server.http.access_log import note_refusal
from fd_backends.server.http.errors import SHUTTING_DOWN, ApiError
from fd_backends.server.http.gil import rest_after
from fd_backends.server.http.json_limits import check_json_size
from fd_backends.server.options import MAX_BODY_BYTES
from fd_backends.server.protocol.base import Body, validate

_PIECE_BYTES: Final = 1 << 18
_SLOWEST_BYTES_PER_SECOND: Final = 8 << 10
_FINAL_ERROR_SECONDS: Final = 0.5  # For sending a 503 once the ASGI server has cancelled us.


class ClientLeftError(Exception):
    """Raised when the client has hung up, or has read nothing for too long."""


def parse(
    model: type[Body], body: bytes | bytearray, query: Mapping[str, str] | None = None
) -> Body:
    """Decode a JSON body within the server's limits, and validate it as `model`.

    Fields of `query` are used where the body lacks them. A large body takes long, so call this off
    the event loop.
    """
    check_json_size(body)
    try:
        with rest_after():
            start = len(codecs.BOM_UTF8) if body.startswith(codecs.BOM_UTF8) else 0
            value = msgspec.json.decode(memoryview(body)[start:])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidRequestError("the body", f"is not valid JSON: {error}") from None
    with rest_after():
        return validate(model, {**query, **value} if query and isinstance(value, dict) else value)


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
        self._failure: Callable[[ApiError], bytes] = lambda error: msgspec.json.encode(error.body())
        self._between_events = False
        """Whether the reply is a stream to which another event could be added now."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send_message = scope, receive, send
        with contextlib.suppress(ClientLeftError):
            try:
                await self._handle(self)
            except ClientLeftError:
                raise
            except Exception as error:
                await self._refuse(ApiError.of(error))
            except asyncio.CancelledError:  # The ASGI server will wait for its requests no longer.
                self._timeout = _FINAL_ERROR_SECONDS
                if self._between_events or not self._started:
                    with contextlib.suppress(ClientLeftError):
                        await self._refuse(ApiError(503, SHUTTING_DOWN))
                raise

    async def _refuse(self, refusal: ApiError) -> None:
        self._on_error(refusal)
        if self._started:
            await self.write(self._failure(refusal), last=True)
        else:
            note_refusal(refusal)
            await self.send_json(msgspec.json.encode(refusal.body()), refusal.status)

    @property
    def announced_size(self) -> int | None:
        """The body's size according to the headers. None if the body comes in chunks."""
        headers = Headers(scope=self._scope)
        if "transfer-encoding" in headers or "content-length" not in headers:
            return None
        return int(headers["content-length"])

    async def read_body(self, make_room: Callable[[int], Awaitable[None]]) -> bytearray:
        """Read the whole body, and await `make_room` with the size of each piece.

        Raises a 413 if the body is too large, and a 408 if it stalls or only trickles in.
        """
        too_large = ApiError(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
        if (self.announced_size or 0) > MAX_BODY_BYTES:
            raise too_large
        body, more, patience = bytearray(), True, self._timeout
        while more:
            asked = time.monotonic()
            try:
                async with async_timeout.timeout(patience):
                    message = await self._receive()
            except asyncio.TimeoutError:
                raise ApiError(408, f"the body stalled for {self._timeout:g} s") from None
            if message["type"] == "http.disconnect":
                raise ClientLeftError
            piece, more = message.get("body", b""), message.get("more_body", False)
            if len(body) + len(piece) > MAX_BODY_BYTES:
                raise too_large
            # Waiting uses up the time limit and bytes earn it back, so a trickle is a stall too.
            earned = len(piece) / _SLOWEST_BYTES_PER_SECOND - (time.monotonic() - asked)
            patience = min(self._timeout, patience + earned)
            await make_room(len(piece))
            body += piece
        return body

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
        self._between_events = False
        for start in range(0, len(data), _PIECE_BYTES):
            piece, more = data[start : start + _PIECE_BYTES], start + _PIECE_BYTES < len(data)
            await self._send(
                {"type": "http.response.body", "body": piece, "more_body": more or not last}
            )
        self._between_events = not last

    async def send_json(self, data: bytes, status: int = 200) -> None:
        """Send a whole reply, which is already encoded as JSON."""
        headers = {"content-type": "application/json", "content-length": str(len(data))}
        await self._start(status, headers | ({"retry-after": "1"} if status == 429 else {}))
        await self.write(data, last=True)

    async def start_stream(self, failure: Callable[[ApiError], bytes]) -> None:
        """Send the headers of server-sent events. `failure` encodes the events for an error."""
        kind = "text/event-stream; charset=utf-8"
        self._failure = failure
        await self._start(200, {"content-type": kind, "cache-control": "no-cache"})
        self._between_events = True
