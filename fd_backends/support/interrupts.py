"""Keeping Ctrl-C out of code that it could damage."""

from __future__ import annotations

import _thread
import contextlib
import contextvars
import queue
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

_T = TypeVar("_T")


@contextlib.contextmanager
def interrupts_deferred() -> Iterator[None]:
    """Hold Ctrl-C back until the end of a block that must not stop halfway."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGINT, lambda number, frame: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(signal.SIGINT, None)


def run_uninterrupted(work: Callable[[], _T]) -> _T:
    """Return `work()`. Ctrl-C ends the wait for it, and never lands inside it.

    Python raises `KeyboardInterrupt` in the main thread, between any two instructions, and so can
    leave a lock held or a module half imported. So the main thread hands the work to another.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))

    # `threading.Thread.start` takes locks in Python code, where it too could be interrupted.
    _thread.start_new_thread(contextvars.copy_context().run, (run,))
    result, error = outcome.get()
    if error:
        raise error
    return result  # type: ignore[no-any-return]
