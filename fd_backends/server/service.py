"""What the POST routes do. Parsing, tokenizing and large replies are left to other threads."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec

from fd_backends.engine import Engine
from fd_backends.engine.execution.executor import BAD_DRAW, NOT_FINITE_LOGITS
from fd_backends.guided.guide import GRAMMAR_FAILED
from fd_backends.server.connection import Exchange, events, parse
from fd_backends.server.errors import ApiError
from fd_backends.server.fields import Fields
from fd_backends.server.options import ServerOptions
from fd_backends.server.parsed_request import Order
from fd_backends.server.replies import Writer
from fd_backends.server.stepping import Mailbox, Stepping

logger = logging.getLogger(__name__)
_T = TypeVar("_T")


# Any other failed sample comes of its request, such as one whose bans leave no token.
_OUR_FAULTS = (NOT_FINITE_LOGITS, BAD_DRAW, GRAMMAR_FAILED)


class Service:
    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.stepping = Stepping(engine)
        self._engine = engine
        self._options = options
        self._seated = 0
        self._readers = ThreadPoolExecutor(32, "fd-backends-prepare")

    async def _prepare(self, work: Callable[[bytes], _T], body: bytes) -> _T:
        """In threads of its own, so that replies which are ready never queue behind it."""
        return await asyncio.wrap_future(self._readers.submit(work, body))

    def answer(self, compute: Callable[[Fields], Any]) -> Exchange:
        """For a route that needs no step."""

        async def handle(exchange: Exchange) -> None:
            with self._seats(1):
                body = await exchange.read_body()
                await exchange.send_json(
                    await self._prepare(lambda b: msgspec.json.encode(compute(parse(b))), body)
                )

        return self.exchange(handle)

    def generate(self, read: Callable[[Fields], Order], writer: type[Writer]) -> Exchange:
        def understand(body: bytes) -> Order:
            if self._options.log_requests:
                logger.info("request: %r", body.decode(errors="replace"))
            return read(parse(body))

        async def handle(exchange: Exchange) -> None:
            self.stepping.check_health()
            with self._seats(1):
                order = await self._prepare(understand, await exchange.read_body())
                with self._seats(len(order.requests) * order.samples - 1):
                    await exchange.unless_client_leaves(self._run(exchange, order, writer))

        return self.exchange(handle)

    def exchange(self, handle: Any) -> Exchange:
        refused = self.stepping.metrics.refused
        return Exchange(
            handle, self._options.client_timeout, lambda error: refused.labels(error.status).inc()
        )

    @contextlib.contextmanager
    def _seats(self, count: int) -> Iterator[None]:
        if self._seated + count > (most := self._options.max_concurrency):
            raise ApiError(429, f"the queue is full, at {most:,} sequences; try again later")
        self._seated += count
        try:
            yield
        finally:
            self._seated -= count

    async def _run(self, exchange: Exchange, order: Order, kind: type[Writer]) -> None:
        with order.own_spelling():
            for request in order.requests:
                await request.wait_async()
        writer = kind(order, self._engine, self._options.model_names[0])
        mailbox = Mailbox(order.requests, exchange.arrival, stream=order.stream)
        self.stepping.submit(order.requests, mailbox)
        try:
            await (_stream if order.stream else _send_whole)(exchange, order, mailbox, writer)
        finally:
            self.stepping.withdraw(mailbox)


def _check_some_choice_lives(order: Order, writer: Writer) -> None:
    if len(writer.errors) == len(order.requests) * order.samples:
        cause = writer.errors[0]
        raise ApiError(500 if cause.startswith(_OUR_FAULTS) else 400, cause)


async def _send_whole(exchange: Exchange, order: Order, mailbox: Mailbox, writer: Writer) -> None:
    results = await mailbox.take()
    data = await asyncio.to_thread(lambda: msgspec.json.encode(writer.whole(results)))
    _check_some_choice_lives(order, writer)
    await exchange.send_json(data)


async def _stream(exchange: Exchange, order: Order, mailbox: Mailbox, writer: Writer) -> None:
    await exchange.start_stream()
    while not mailbox.exhausted:
        news = await mailbox.take()
        if any(result.prompt_logprobs for result in news.values()) or (order.logprobs or 0) > 100:
            data = await asyncio.to_thread(lambda: events(writer.chunks(news)))  # noqa: B023
        else:
            data = events(writer.chunks(news))
        await exchange.write(data)
    _check_some_choice_lives(order, writer)
    await exchange.end_stream(*[writer.usage_chunk()] * order.include_usage)
