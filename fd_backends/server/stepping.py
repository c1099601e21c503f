"""The server's front on the engine loop. It adds health, metrics and an orderly shutdown."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Final, TypeVar

import async_timeout

from fd_backends.contract import EngineError
from fd_backends.engine import Engine, EngineStats, Request, RequestOutput
from fd_backends.engine.engine import Step
from fd_backends.engine.loop import EngineLoop
from fd_backends.engine.outputs.queues import AsyncOutputQueue
from fd_backends.server.http.errors import SHUTTING_DOWN, ApiError
from fd_backends.server.load_log import LoadLog
from fd_backends.server.metrics import Metrics

_T = TypeVar("_T")
_FAILED: Final = "the engine has failed"


class Mailbox(AsyncOutputQueue):
    """The outputs of one HTTP request, and the time at which that arrived."""

    def __init__(self, requests: Sequence[Request], arrival: float, *, stream: bool) -> None:
        super().__init__(requests, stream=stream)
        self.arrival = arrival
        self.without_output = {request.request_id for request in requests}
        """The ids of the requests whose time to the first token has yet to be measured."""

    def fail(self, error: BaseException) -> None:
        super().fail(ApiError(503, str(error)) if isinstance(error, EngineError) else error)


class Stepping:
    """Runs the engine loop for as long as the app lives. Use it only on the app's event loop."""

    def __init__(self, engine: Engine) -> None:
        self.metrics = Metrics(engine.stats())
        self._engine = engine
        self._mailboxes: dict[str, Mailbox] = {}
        self._end_reason: str | None = None
        self._controls: set[asyncio.Future[object]] = set()
        """The control commands that have not ended."""
        self._preparing: set[asyncio.Task[Any]] = set()
        """The work on requests that have yet to reach the engine."""

    def start(self, *, log_stats: bool) -> None:
        """Start the engine loop. A failed step ends it, and fails the server's health check."""
        self._load = LoadLog(self.metrics)
        self._logging = asyncio.create_task(self._load.run()) if log_stats else None
        later, engine = asyncio.get_running_loop().call_soon_threadsafe, self._engine
        self._loop = EngineLoop(
            engine,
            stop_on_failure=True,
            on_step=lambda outputs: later(self._record, outputs, engine.stats()),
            on_failure=lambda error: later(self._end, f"{_FAILED}: {error}"),
        )

    async def stop(self) -> None:
        """End the engine loop, and leave the engine open."""
        if self._logging:
            self._logging.cancel()
        await asyncio.to_thread(self._loop.stop)

    def check_health(self) -> None:
        """Raise a 503 if the server can no longer answer requests."""
        if self._end_reason:
            raise ApiError(503, self._end_reason)
        if cause := self._engine.failure:
            raise ApiError(503, f"{_FAILED}: {cause}")

    def check_ready(self) -> None:
        """Raise a 503 as `check_health` does, and also while the weights or the cache are gone."""
        self.check_health()
        if reason := self._engine.unready_reason:
            raise ApiError(503, reason)

    async def drain(self, seconds: float) -> None:
        """For a shutdown: answer with a 503 whatever still runs after so many seconds.

        Held requests get it at once, since nobody can resume a server that has stopped listening.
        """
        with contextlib.suppress(asyncio.TimeoutError):
            async with async_timeout.timeout(seconds):
                while self._controls or not self._engine.hold_reason:
                    await asyncio.sleep(0.05)
        self._end(SHUTTING_DOWN)

    async def unless_ended(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Await the reading, parsing or compiling of a request. A shutdown makes that a 503."""
        self._preparing.add(task := asyncio.create_task(work))
        try:
            if self._end_reason == SHUTTING_DOWN:
                task.cancel()
            await asyncio.wait([task])
        finally:
            self._preparing.discard(task)
            task.cancel()
        if task.cancelled():
            raise ApiError(503, self._end_reason or SHUTTING_DOWN)
        try:
            return task.result()
        finally:
            del task  # With its error it would form a cycle, and keep a large body in memory.

    def submit(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        """Start the requests, whose outputs then arrive in the mailbox."""
        self.check_health()
        self._mailboxes.update({request.request_id: mailbox for request in requests})
        self._loop.add(mailbox)

    def withdraw(self, mailbox: Mailbox) -> None:
        """Abort whichever of its requests are unfinished, as when the client has left."""
        if [one for one in mailbox.requests if self._mailboxes.pop(one.request_id, None)]:
            self._loop.abort(mailbox)

    async def between_steps(self, action: Callable[[Step], object]) -> None:
        """Run a control command, such as a pause, and wait for its end."""
        self.check_health()
        self._controls.add(control := asyncio.ensure_future(self._loop.call_async(action)))
        control.add_done_callback(self._controls.discard)
        await asyncio.wait([control])
        if control.cancelled() or isinstance(control.exception(), EngineError):
            raise ApiError(503, self._end_reason or f"{_FAILED}: {control.exception()}")
        control.result()

    def _record(self, outputs: list[RequestOutput], stats: EngineStats) -> None:
        metrics, now, sampled = self.metrics, time.monotonic(), 0
        metrics.stats = stats
        for output in outputs:
            for sample in output.outputs:
                sampled += len(sample.token_ids)
                if sample.finish_reason:
                    metrics.finished.labels(sample.finish_reason).inc()
            if not (mailbox := self._mailboxes.get(output.request_id)):
                continue
            if output.request_id in mailbox.without_output:
                mailbox.without_output.remove(output.request_id)
                metrics.first_token.observe(now - mailbox.arrival)
                metrics.prompt_tokens.inc(len(output.prompt_token_ids))
                self._load.prompt_tokens += len(output.prompt_token_ids)
                self._load.cached_tokens += output.num_cached_tokens
            if output.finished:
                metrics.latency.observe(now - mailbox.arrival)
                del self._mailboxes[output.request_id]
        metrics.generation_tokens.inc(sampled)
        self._load.new_tokens += sampled

    def _end(self, reason: str) -> None:
        self._end_reason = reason
        for waiting in (*self._controls, *self._preparing):
            waiting.cancel()
        for mailbox in {*self._mailboxes.values()}:
            mailbox.fail(ApiError(503, reason))
