"""Serves the POST routes. Parsing, tokenizing and large replies run off the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from typing import Any, Final, TypeVar

import msgspec

from fd_backends.contract import EngineError, InvalidRequestError
from fd_backends.engine import AsyncLLM, Engine, RequestOutput
from fd_backends.engine.lifecycle.controls import Control
from fd_backends.engine.outputs.queues import AsyncOutputQueue
from fd_backends.server.health import Health
from fd_backends.server.http.body_pools import BodyPools
from fd_backends.server.http.connection import Connection, parse
from fd_backends.server.http.errors import ApiError
from fd_backends.server.http.gil import SWITCHING
from fd_backends.server.load_log import log_load
from fd_backends.server.metrics import Metrics
from fd_backends.server.options import ServerOptions
from fd_backends.server.protocol.base import Body
from fd_backends.server.replies.writer import ReplyWriter
from fd_backends.server.requests.parsed_request import ParsedRequest

logger = logging.getLogger(__name__)
_T = TypeVar("_T")

_MAX_VALUES_ON_THE_LOOP: Final = 1024
_SMALL_REPLY_BYTES: Final = 256 << 10
_MAX_UNSENT_BYTES: Final = 256 << 20


class Service:
    """Takes each POST request from its body to its reply, and limits how many run at once."""

    def __init__(self, engine: Engine, options: ServerOptions) -> None:
        self.health, self.metrics = Health(engine), Metrics(engine.stats())
        self._engine = engine
        self._options = options
        self._num_reserved = 0
        self._unsent_bytes = 0
        self._pools = BodyPools()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Step the engine during a block, which is the app's life, and then leave it open."""
        later, engine = asyncio.get_running_loop().call_soon_threadsafe, self._engine
        self._llm = AsyncLLM.from_engine(
            engine,
            on_step=lambda outputs: later(self.metrics.record_step, outputs, engine.stats()),
            on_failure=lambda error: later(self.health.fail, error),
        )
        log = asyncio.create_task(log_load(self.metrics)) if self._options.log_stats else None
        try:
            yield
        finally:
            if log:
                log.cancel()
            await self._llm.detach()

    async def control(self, control: Control[object]) -> None:
        """Run a control command, such as a pause, and wait for its end."""
        self.health.check()
        self.health.num_controls += 1
        try:
            await self.health.unless_ended(self._llm.run_control(control))
        except EngineError as error:
            self.health.fail(error)
            self.health.check()
        finally:
            self.health.num_controls -= 1

    async def prepare(self, connection: Connection, work: Callable[[bytearray], _T]) -> _T:
        """Read a request's body, and run `work` on it in a thread of the pool for its size."""

        async def read_and_work() -> _T:
            with self._pools.of(connection.announced_size).admit() as make_room:
                body = await connection.read_body(make_room)
                with SWITCHING.frequent():
                    return await self._pools.of(len(body)).run(partial(work, body))

        try:
            return await self.health.unless_ended(read_and_work())
        except (ApiError, InvalidRequestError) as refusal:
            _forget_locals(refusal)
            raise

    def answer(self, model: type[Body], compute: Callable[[Body], Any]) -> Connection:
        """Serve a request that needs no engine step. `compute` turns its body into its reply."""

        async def handle(connection: Connection) -> None:
            with self._reserve(1):
                reply = await self.prepare(
                    connection, lambda body: msgspec.json.encode(compute(parse(model, body)))
                )
                if len(reply) > _SMALL_REPLY_BYTES and self._unsent_bytes > _MAX_UNSENT_BYTES:
                    del reply
                    raise ApiError(429, "too many large replies are unread; try again later")
                self._unsent_bytes += len(reply)
                try:
                    await connection.send_json(reply)
                finally:
                    self._unsent_bytes -= len(reply)

        return self.connection(handle)

    def generate(
        self, model: type[Body], read: Callable[[Body], ParsedRequest], writer: type[ReplyWriter]
    ) -> Connection:
        """Serve a request for generation: `read` prepares it, and `writer` formats its outputs."""

        def parse_request(body: bytearray) -> ParsedRequest:
            if self._options.log_requests:
                logger.info("request: %r", body.decode(errors="replace"))
            return read(parse(model, body))

        async def handle(connection: Connection) -> None:
            self.health.check()
            with contextlib.ExitStack() as places:
                places.enter_context(self._reserve(1))
                parsed = await self.prepare(connection, parse_request)
                places.enter_context(self._reserve(len(parsed.requests) * parsed.samples - 1))

                async def run() -> None:
                    await self._run(connection, parsed, writer)
                    places.close()  # Now, or the client's next request could find them taken.

                await connection.unless_client_leaves(run())

        return self.connection(handle)

    def connection(self, handle: Callable[[Connection], Awaitable[None]]) -> Connection:
        """Make the response that runs `handle`, and that counts its errors in the metrics."""
        refused = self.metrics.refused
        return Connection(
            handle, self._options.client_timeout, lambda error: refused.labels(error.status).inc()
        )

    @contextlib.contextmanager
    def _reserve(self, count: int) -> Iterator[None]:
        """Count sequences against `max_concurrency` during a block, or raise a 429."""
        if self._num_reserved + count > (most := self._options.max_concurrency):
            raise ApiError(429, f"the queue is full, at {most:,} sequences; try again later")
        self._num_reserved += count
        try:
            yield
        finally:
            self._num_reserved -= count

    async def _run(
        self, connection: Connection, parsed: ParsedRequest, kind: type[ReplyWriter]
    ) -> None:
        await self.health.unless_ended(_wait_for_grammars(parsed))
        writer = kind(parsed, self._engine, self._options.model_names[0])
        record = self.metrics.recorder(connection.arrival)
        queue = AsyncOutputQueue(parsed.requests, stream=parsed.stream, on_output=record)
        self.health.check()
        try:
            with self.health.on_end(queue.fail), self._llm.submit(queue):
                await (_stream if parsed.stream else _send_whole)(connection, queue, writer)
        except EngineError as error:
            raise ApiError(503, str(error)) from None


def _forget_locals(error: BaseException | None) -> None:
    """Drop an error's traceback, whose frames hold the body and all that was made from it.

    They are in a reference cycle with the error, so they would stay until a garbage collection.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__, error = None, error.__context__


async def _wait_for_grammars(parsed: ParsedRequest) -> None:
    with parsed.errors_under_aliases():
        for request in parsed.requests:
            await request.wait_async()


def _raise_if_all_failed(writer: ReplyWriter) -> None:
    if failure := writer.failure_of_all():
        raise failure


async def _send_whole(connection: Connection, queue: AsyncOutputQueue, writer: ReplyWriter) -> None:
    reply = await _encode_next(queue, writer, writer.encode_whole)
    _raise_if_all_failed(writer)
    await connection.send_json(reply)


async def _stream(connection: Connection, queue: AsyncOutputQueue, writer: ReplyWriter) -> None:
    def encode(deltas: dict[int, RequestOutput]) -> bytes:
        return writer.encode(writer.chunks(deltas))

    await connection.start_stream(writer.failure)
    await connection.write(writer.encode(writer.opening()))
    while not queue.exhausted:
        await connection.write(await _encode_next(queue, writer, encode))
    _raise_if_all_failed(writer)
    await connection.write(writer.ending(), last=True)


async def _encode_next(
    queue: AsyncOutputQueue,
    writer: ReplyWriter,
    encode: Callable[[dict[int, RequestOutput]], bytes],
) -> bytes:
    """Wait for a request's next outputs, and encode them: in another thread, if they are many."""
    outputs = await queue.take()
    if writer.count_values(outputs) <= _MAX_VALUES_ON_THE_LOOP:
        return encode(outputs)

    def encode_and_free() -> bytes:
        with SWITCHING.frequent():
            encoded = encode(outputs)
            _free_logprobs(outputs)
        return encoded

    return await asyncio.to_thread(encode_and_free)


def _free_logprobs(results: dict[int, RequestOutput]) -> None:
    """Free them one token at a time, since freeing a million in one go would hold the GIL."""
    for result in results.values():
        for output in result.outputs:
            while output.logprobs:
                output.logprobs.pop()
