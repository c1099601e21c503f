"""`Health`: whether the server still serves, and the end of its requests once it does not."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar

import async_timeout

from fd_backends.engine import Engine
from fd_backends.server.http.errors import SHUTTING_DOWN, ApiError

_T = TypeVar("_T")


class Health:
    """A failure or a shutdown ends the service, with a 503 for every request at every stage.

    Use it only on the app's event loop.
    """

    def __init__(self, engine: Engine) -> None:
        self.num_controls = 0
        """How many control commands are under way. They hold new requests only for a while."""
        self._engine = engine
        self._end_reason: str | None = None
        self._listeners: set[Callable[[ApiError], object]] = set()

    def check(self) -> None:
        """Raise a 503 if the server can no longer answer requests."""
        if self._end_reason:
            raise ApiError(503, self._end_reason)
        if cause := self._engine.failure:
            raise ApiError(503, f"the engine has failed: {cause}")

    def check_ready(self) -> None:
        """Raise a 503 as `check` does, and also while the weights or the cache are gone."""
        self.check()
        if reason := self._engine.controls.sleep_state.missing:
            raise ApiError(503, reason)

    def fail(self, cause: BaseException) -> None:
        """End the service because the engine has failed, so that the server is restarted."""
        self._end(f"the engine has failed: {cause}")

    async def drain(self, seconds: float) -> None:
        """For a shutdown: end the service after so many seconds.

        It ends at once if requests are held: nobody can resume a server that has stopped listening.
        """
        with contextlib.suppress(asyncio.TimeoutError):
            async with async_timeout.timeout(seconds):
                while self.num_controls or not self._engine.hold_reason:
                    await asyncio.sleep(0.05)
        self._end(SHUTTING_DOWN)

    @contextlib.contextmanager
    def on_end(self, listener: Callable[[ApiError], object]) -> Iterator[None]:
        """If the service ends during a block, call `listener` with the 503."""
        self._listeners.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)

    async def unless_ended(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Await `work`, but cancel it and raise a 503 if the service ends first."""
        task = asyncio.create_task(work)
        try:
            if self._end_reason == SHUTTING_DOWN:
                task.cancel()
            with self.on_end(task.cancel):
                await asyncio.wait([task])
            if task.cancelled():
                raise ApiError(503, self._end_reason or SHUTTING_DOWN)
            return task.result()
        finally:
            task.cancel()
            del task  # With its error it would form a cycle, and keep a large body in memory.

    def _end(self, reason: str) -> None:
        self._end_reason = reason
        for listener in [*self._listeners]:
            listener(ApiError(503, reason))
