"""The thread that steps the engine, and the mailboxes through which handlers follow it."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from typing import Final

import async_timeout

from fd_backends.contract import EngineError
from fd_backends.engine import Engine, EngineStats, Request, RequestOutput
from fd_backends.engine.lifecycle.residency import Step
from fd_backends.server.errors import ApiError
from fd_backends.server.metrics import Metrics

logger = logging.getLogger(__name__)

_FAILED: Final = "the engine has failed"
_Action = tuple[Callable[[Step], object], Future[object]]
_Errand = Request | str | _Action | None
"""A request to add, the id of one to abort, an action, or the end."""


class Mailbox:
    """News that its reader has not taken is merged, so a slow one costs at most its own reply."""

    def __init__(self, requests: Sequence[Request], arrival: float, *, stream: bool) -> None:
        self.unfinished = {request.request_id: number for number, request in enumerate(requests)}
        self.unheard = set(self.unfinished)
        self.arrival = arrival
        self._stream = stream
        self._news: dict[int, RequestOutput] = {}
        self._failure: ApiError | None = None
        self._ready = asyncio.Event()

    def put(self, news: RequestOutput) -> None:
        if (held := self._news.setdefault(self.unfinished[news.request_id], news)) is not news:
            held.add(news)
        if news.finished:
            del self.unfinished[news.request_id]
        if self._stream or not self.unfinished:
            self._ready.set()

    def fail(self, failure: ApiError) -> None:
        self._failure = failure
        self._ready.set()

    @property
    def exhausted(self) -> bool:
        return not (self.unfinished or self._news)

    async def take(self) -> dict[int, RequestOutput]:
        """By the prompt's number."""
        await self._ready.wait()
        if self._failure:
            raise self._failure
        self._ready.clear()
        news, self._news = self._news, {}
        return news


class Stepping:
    """Only `_run` touches the engine's state. Everything else belongs to the event loop."""

    def __init__(self, engine: Engine) -> None:
        self.metrics = Metrics(engine.stats())
        self._ended: str | None = None
        self._engine = engine
        self._errands: queue.SimpleQueue[_Errand] = queue.SimpleQueue()
        self._one_action = asyncio.Lock()
        self._outcome: Future[object] | None = None
        self._stopping = False
        self._mailboxes: dict[str, Mailbox] = {}

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread = threading.Thread(target=self._run, name="steps", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        self._errands.put(None)
        await asyncio.to_thread(self._thread.join)

    def check_health(self) -> None:
        if self._ended:
            raise ApiError(503, self._ended)
        if cause := self._engine._lasting_failure:
            raise ApiError(503, f"{_FAILED}: {cause}")

    async def drain(self, seconds: float) -> None:
        """For a shutdown: answer what is left after that time, or held with nobody to resume."""
        with contextlib.suppress(asyncio.TimeoutError):
            async with async_timeout.timeout(seconds):
                while self._one_action.locked() or not self._engine._control.hold_reason:
                    await asyncio.sleep(0.05)
        self._end("the server is shutting down")

    def submit(self, requests: Sequence[Request], mailbox: Mailbox) -> None:
        self.check_health()
        for request in requests:
            self._mailboxes[request.request_id] = mailbox
            self._errands.put(request)

    def withdraw(self, mailbox: Mailbox) -> None:
        for request_id in mailbox.unfinished:
            if self._mailboxes.pop(request_id, None):
                self._errands.put(request_id)

    async def between_steps(self, action: Callable[[Step], object]) -> None:
        """Run it on the stepping thread, to which it may hand control for single steps."""
        async with self._one_action:
            self.check_health()
            self._errands.put((action, outcome := Future[object]()))
            self._outcome = outcome
            await asyncio.shield(asyncio.wrap_future(outcome))

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._step(wait=True)
        except BaseException as error:
            logger.exception("the engine has failed, and the server must be restarted")
            self._loop.call_soon_threadsafe(self._end, f"{_FAILED}: {error}")

    def _step(self, *, wait: bool = False) -> None:
        engine, errands = self._engine, self._errands
        while not errands.empty() or (
            wait and not (self._stopping or engine.has_unfinished_requests())
        ):
            if (errand := self._next_errand()) is None:
                self._stopping = True
            elif isinstance(errand, str):
                engine.abort(errand)
            elif isinstance(errand, Request):
                engine.add(errand)
            else:
                self._act(*errand)
        if engine._control.hold_reason and (cause := engine._lasting_failure):
            raise EngineError(cause)  # Held requests never reach the device, which would say so.
        self._loop.call_soon_threadsafe(self._deliver, engine.step(), engine.stats())

    def _next_errand(self) -> _Errand:
        with contextlib.suppress(queue.Empty):
            return self._errands.get(timeout=self._engine._control.seconds_until_rest)
        self._engine._control.rest()
        return self._errands.get()

    def _act(self, action: Callable[[Step], object], outcome: Future[object]) -> None:
        with contextlib.suppress(InvalidStateError):  # A shutdown may have answered already.
            try:
                outcome.set_result(action(self._step))
            except EngineError:
                raise
            except Exception as error:
                outcome.set_exception(error)

    def _deliver(self, outputs: list[RequestOutput], stats: EngineStats) -> None:
        metrics, now, drawn = self.metrics, time.monotonic(), 0
        metrics.stats = stats
        for news in outputs:
            for output in news.outputs:
                drawn += len(output.token_ids)
                if output.finish_reason:
                    metrics.finished.labels(output.finish_reason).inc()
            if not (mailbox := self._mailboxes.get(news.request_id)):
                continue
            if news.request_id in mailbox.unheard:
                mailbox.unheard.remove(news.request_id)
                metrics.first_token.observe(now - mailbox.arrival)
                metrics.prompt_tokens.inc(len(news.prompt_token_ids))
            if news.finished:
                metrics.latency.observe(now - mailbox.arrival)
                del self._mailboxes[news.request_id]
            mailbox.put(news)
        metrics.generation_tokens.inc(drawn)

    def _end(self, why: str) -> None:
        self._ended = why
        if self._outcome:
            with contextlib.suppress(InvalidStateError):
                self._outcome.set_exception(ApiError(503, why))
        while self._mailboxes:
            self._mailboxes.popitem()[1].fail(ApiError(503, why))
