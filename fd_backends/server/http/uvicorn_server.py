"""Runs the app in uvicorn, with limits on connections and with an orderly shutdown."""

from __future__ import annotations

import asyncio
import logging
import socket
from typing import Any, Final

import uvicorn
from fastapi import FastAPI
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from fd_backends.server.http.access_log import log_config

logger = logging.getLogger(__name__)

_HEADER_SECONDS: Final = 20.0
_MAX_HEADER_BYTES: Final = 64 << 10
# A client that reuses a connection just as the server closes it gets an error. So this is longer
# than clients keep idle connections: httpx for 5 s, aiohttp for 15 s, and load balancers for 60 s.
_KEEP_ALIVE_SECONDS: Final = 75
_LAST_REPLY_SECONDS: Final = 2  # For the errors of the requests that a shutdown has cut off.


class _LimitedProtocol(AutoHTTPProtocol):  # type: ignore[misc, valid-type]
    """Closes a connection whose headers take too long or never end, which uvicorn would keep.

    uvicorn's protocol is built on httptools if that is installed, and otherwise on h11.
    """

    _deadline: asyncio.TimerHandle | None = None
    _header_bytes: int | None = None
    """How much of unfinished headers httptools holds. h11 has a limit of its own."""

    def connection_made(self, transport: asyncio.Transport) -> None:
        """Start the time limit for the first request's headers."""
        super().connection_made(transport)
        self._update_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        """Stop the time limit."""
        super().connection_lost(exc)
        if self._deadline:
            self._deadline.cancel()

    def data_received(self, data: bytes) -> None:
        """Parse the data, and apply both limits if the headers are still unfinished after it."""
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than {_MAX_HEADER_BYTES >> 10} KiB.")
        self._update_deadline()

    def on_message_begin(self) -> None:
        """Start counting. httptools calls this at a request's first byte."""
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        """Stop counting. httptools calls this at the end of a request's headers."""
        self._header_bytes = None
        super().on_headers_complete()

    def _update_deadline(self) -> None:
        awaits_headers = self.cycle is None or self.cycle.response_complete
        if awaits_headers and self._deadline is None:
            self._deadline = self.loop.call_later(_HEADER_SECONDS, self.transport.close)
        elif not awaits_headers and self._deadline is not None:
            self._deadline.cancel()
            self._deadline = None


class HttpServer(uvicorn.Server):
    """Serves an app from `create_app`. At shutdown, its requests get `drain_seconds` to finish."""

    def __init__(self, app: FastAPI, drain_seconds: int, **options: Any) -> None:
        options.setdefault("log_config", log_config())
        super().__init__(
            uvicorn.Config(
                app,
                http=_LimitedProtocol,
                ws="none",
                h11_max_incomplete_event_size=_MAX_HEADER_BYTES,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=drain_seconds + _LAST_REPLY_SECONDS,
                **options,
            )
        )
        self._app, self._drain_seconds = app, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening, wait for the open requests, and answer those that outlast the wait."""
        logger.info("shutting down; running requests get up to %d s", self._drain_seconds)
        draining = asyncio.create_task(self._app.state.drain(self._drain_seconds))
        await super().shutdown(sockets)
        draining.cancel()
