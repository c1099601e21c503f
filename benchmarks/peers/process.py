"""Each engine has a process of its own, and sleeps while another is measured."""

from __future__ import annotations

import contextlib
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from benchmarks.memory import peak_bytes
from benchmarks.peers.engines.base import Engine

_engine: Engine  # The one that this process hosts.


def _host(make: Callable[[], Engine], prompt: list[int]) -> tuple[float, int]:
    global _engine
    start = time.perf_counter()
    _engine = make()
    _engine.reset(1, len(prompt) + 1)
    [token] = _engine.prefill([prompt])
    return time.perf_counter() - start, token


def _call(method: str, *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return getattr(_engine, method)(*arguments), time.perf_counter() - start


class EngineProcess:
    """Starts an engine in a new process, has it answer a prompt, and passes calls on to it."""

    load_seconds: float
    """From the engine's import to that first token, since some engines finish loading only then."""

    def __init__(self, make: Callable[[], Engine], prompt: list[int]) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.load_seconds, self.first_token = self._pool.submit(_host, make, prompt).result()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the engine, and return its result."""
        return self._pool.submit(_call, method, *arguments).result()[0]

    def seconds(self, method: str, *arguments: Any) -> float:
        """Call a method of the engine, and return how long it took in the engine's process."""
        return self._pool.submit(_call, method, *arguments).result()[1]

    def peak_bytes(self) -> int:
        """Return the most memory that the process has held, mapped files included."""
        return self._pool.submit(peak_bytes).result()

    def close(self) -> None:
        """End the process."""
        with contextlib.suppress(BrokenProcessPool):
            self.call("close")
        self._pool.shutdown()
