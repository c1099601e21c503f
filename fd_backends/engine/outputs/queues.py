"""The queues through which the engine loop hands outputs to the callers who wait for them."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence

from fd_backends.engine.outputs.results import RequestOutput
from fd_backends.engine.request import OutputQueue, Request


class BlockingOutputQueue(OutputQueue):
    """The queue of a reader that blocks its thread. Ctrl-C cannot leave it in a bad state."""

    def __init__(self, requests: Sequence[Request], *, stream: bool) -> None:
        super().__init__(requests, stream=stream)
        self.reader = threading.current_thread()
        self._items: queue.SimpleQueue[list[RequestOutput] | BaseException] = queue.SimpleQueue()

    def put(self, outputs: list[RequestOutput]) -> None:
        self._items.put(outputs)

    def fail(self, error: BaseException) -> None:
        self._items.put(error)

    def is_empty(self) -> bool:
        """Whether `take` would block."""
        return self._items.empty()

    def take(self) -> list[RequestOutput]:
        """Wait for the next step's outputs."""
        if isinstance(item := self._items.get(), BaseException):
            raise item
        return item


class AsyncOutputQueue(OutputQueue):
    """The queue of a reader on an event loop.

    If it reads slowly, a request's pending deltas are merged, so the queue never holds more than
    one whole result for each request. `on_output` sees each output as it arrives, unmerged.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        *,
        stream: bool,
        on_output: Callable[[RequestOutput], object] = lambda output: None,
    ) -> None:
        super().__init__(requests, stream=stream)
        self._on_output = on_output
        self.event_loop = asyncio.get_running_loop()
        self._unfinished = {request.request_id: number for number, request in enumerate(requests)}
        self._pending: dict[int, RequestOutput] = {}
        self._error: BaseException | None = None
        self._ready = asyncio.Event()

    def put(self, outputs: list[RequestOutput]) -> None:
        if self._error:
            return
        for output in outputs:
            self._on_output(output)
            earlier = self._pending.setdefault(self._unfinished[output.request_id], output)
            if earlier is not output:
                earlier.add(output)
            if output.finished:
                del self._unfinished[output.request_id]
        if self.stream or not self._unfinished:
            self._ready.set()

    def fail(self, error: BaseException) -> None:
        self._error = self._error or error
        self._ready.set()

    @property
    def exhausted(self) -> bool:
        """Whether every request's last output has been taken."""
        return not (self._unfinished or self._pending)

    async def take(self) -> dict[int, RequestOutput]:
        """Wait for outputs, and return them by their request's place in the call."""
        await self._ready.wait()
        if self._error:
            raise self._error
        self._ready.clear()
        outputs, self._pending = self._pending, {}
        return outputs
