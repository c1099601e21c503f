"""Threads for grammar work, which is native code that cannot be interrupted.

They are daemons, unlike a `ThreadPoolExecutor`'s, so a runaway grammar never keeps a process alive.
"""

from __future__ import annotations

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Final, TypeVar

_T = TypeVar("_T")
_IDLE_SECONDS: Final = 5
# Both engines recurse through a schema, at up to 8 KB a level. Untouched stack costs no memory.
_STACK_BYTES: Final = 256 << 20
_DEMOTED: Final = "fd-backends-runaway"
_STARTING: Final = threading.Lock()


def start_daemon(name: str, work: Callable[[], object]) -> threading.Thread:
    """Run `work` in a new daemon thread, whose stack is large enough for deep schemas."""
    thread = threading.Thread(target=work, name=name, daemon=True)
    with _STARTING:  # The stack size is a setting of the whole process.
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    return thread


def demote(thread: threading.Thread) -> None:
    """Leave a pool's thread that runs away only the CPU time that nothing else wants.

    It ends after its job, because a priority cannot be raised again. Only Linux can do this.
    """
    thread.name = _DEMOTED
    if sys.platform == "linux" and thread.native_id:
        with contextlib.suppress(OSError):  # It may just have ended.
            os.sched_setscheduler(thread.native_id, os.SCHED_IDLE, os.sched_param(0))


def is_demoted() -> bool:
    """Tell whether the calling thread has been demoted, and so should take no more work."""
    return threading.current_thread().name == _DEMOTED


def run_into(future: Future[_T], job: Callable[[], _T]) -> None:
    """Run a job, and put its result or its exception into the future."""
    try:
        future.set_result(job())
    except BaseException as error:  # A panic in Rust is no Exception.
        future.set_exception(error)


class DaemonThreadPool:
    """Runs jobs in order on up to `limit` threads, which start on demand and end when idle."""

    def __init__(self, name: str, limit: int) -> None:
        self._name = name
        self._limit = limit
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []
        self._unfinished = 0

    def submit(self, job: Callable[[], _T]) -> Future[_T]:
        """Queue a job, start another thread if one is needed, and return the job's future."""
        future: Future[_T] = Future()
        with self._lock:
            self._jobs.put((job, future))
            self._unfinished += 1
            self._threads = [t for t in self._threads if t.is_alive()]  # None outlives a fork.
            if len(self._threads) < min(self._unfinished, self._limit):
                self._threads.append(start_daemon(self._name, self._work))
        return future

    def _work(self) -> None:
        while not is_demoted():
            try:
                self._run(*self._jobs.get(timeout=_IDLE_SECONDS))
            except queue.Empty:
                with self._lock:
                    if self._jobs.empty():
                        self._threads.remove(threading.current_thread())
                        return
        with self._lock:
            self._threads.remove(threading.current_thread())
            if not self._jobs.empty():
                self._threads.append(start_daemon(self._name, self._work))

    def _run(self, job: Callable[[], Any], future: Future[Any]) -> None:
        run_into(future, job)
        with self._lock:
            self._unfinished -= 1
