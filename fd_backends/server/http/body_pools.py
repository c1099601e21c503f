"""Keeps small, medium and large bodies apart, so that each waits only behind its own kind.

A pool bounds both the bytes of the bodies that it holds and the threads that work on them. Those
two bound the server's memory, however many requests are being read, parsed or tokenized.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Final, TypeVar

from fd_backends.server.http.errors import ApiError

_T = TypeVar("_T")

_SMALL_BYTES: Final = 32 << 10
_MEDIUM_BYTES: Final = 1 << 20
_POOL_BYTES: Final = 128 << 20
_MAX_LARGE_BODIES: Final = 256  # Even one that waits fills the buffers of its connection.


class BodyPool:
    """The memory and the threads for bodies of one size. Use it only on the event loop."""

    def __init__(self, name: str, threads: int, max_bodies: float = math.inf) -> None:
        self._threads = ThreadPoolExecutor(threads, f"fd-backends-{name}")
        self._max_bodies = max_bodies
        self._bodies: dict[object, int] = {}
        """The bytes that each body has been granted, the oldest body first."""
        self._granted = 0
        self._freed = asyncio.Event()

    @contextlib.contextmanager
    def admit(self) -> Iterator[Callable[[int], Awaitable[None]]]:
        """Hold one body during a block. Yields a function that waits for room for so many bytes."""
        if len(self._bodies) >= self._max_bodies:
            raise ApiError(429, f"{len(self._bodies)} large bodies are waiting; try again later")
        self._bodies[body := object()] = 0
        try:
            yield partial(self._make_room, body)
        finally:
            self._granted -= self._bodies.pop(body)
            self._freed.set()
            self._freed.clear()

    async def _make_room(self, body: object, size: int) -> None:
        """Bytes count as they arrive, so a client that stalls holds only what it has sent.

        The oldest body never waits, or a pool that is full of unfinished bodies would stay full.
        """
        if self._bodies[body] + size > _SMALL_BYTES:
            while self._granted + size > _POOL_BYTES and body is not next(iter(self._bodies)):
                await self._freed.wait()
        self._bodies[body] += size
        self._granted += size

    async def run(self, work: Callable[[], _T]) -> _T:
        """Run `work` in one of the pool's threads."""
        return await asyncio.wrap_future(self._threads.submit(work))


class BodyPools:
    """One server's pools for small, medium and large bodies."""

    def __init__(self) -> None:
        self._small = BodyPool("small", threads=16)
        self._medium = BodyPool("medium", threads=2)
        self._large = BodyPool("large", threads=1, max_bodies=_MAX_LARGE_BODIES)

    def of(self, size: int | None) -> BodyPool:
        """The pool for a body of so many bytes. One that has not told its size may be large."""
        if size is None or size > _MEDIUM_BYTES:
            return self._large
        return self._medium if size > _SMALL_BYTES else self._small
