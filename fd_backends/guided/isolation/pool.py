"""Running jobs in worker processes, so that no number of slow jobs holds up a quick one.

Nothing tells in advance which job is slow. So when a new job finds every worker busy, the job that
has run longest is stopped, once it has had a tenth of a second. That job now counts as slow. Slow
jobs start again in turn, on at most half of the workers, and are not stopped a second time.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Final

from fd_backends.guided.isolation.fork_server import ForkServer, Reply

WORKERS: Final = 4
_SLOW_WORKERS: Final = 2
_QUICK_SECONDS: Final = 0.1
_DEMOTE_SECONDS: Final = 0.25
_NICENESS: Final = 5
_POLL_SECONDS: Final = 0.02  # How soon a job that is cancelled or late is noticed.
_IDLE_SECONDS: Final = 2.0
_START_SECONDS: Final = 120.0  # The fork server's imports may come from a slow network disk.
_CLOSED: Final = "was given up, because the engine has been closed"


@dataclass(eq=False, kw_only=True, slots=True)
class Job:
    """A call to make in a worker process. The function and its arguments must be picklable."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    size: int
    """The size of its input, as a guess at its cost."""
    group: Hashable
    """Jobs of one group are likely to be slow together."""
    seconds: float
    """How long it may run."""
    total_seconds: float = math.inf
    """How long it may take, waiting included."""
    subject: str
    """Starts the sentence that is its result if it fails, such as "compiling it"."""
    failure: type[str] = str
    """The type of that sentence, if it must be told from the function's own strings."""
    future: Future[Any] = field(default_factory=Future)
    """Gives the function's value, or a `failure`. Cancelling it stops the job, even as it runs."""
    submitted: float = field(default_factory=time.monotonic)
    is_slow: bool = False
    """Whether it, or a job of its group, has been stopped to make room."""

    def finish(self, value: Any) -> None:
        """Give the job its result, unless it has one or has been cancelled."""
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(value)

    def fail(self, problem: str) -> None:
        """End the job with a sentence that says what went wrong."""
        self.finish(self.failure(f"{self.subject} {problem}"))


class _Worker:
    """One worker process, as the thread that feeds it sees it."""

    def __init__(self, server: ForkServer, memory: int) -> None:
        self._server = server
        self._number, self.connection = server.fork(memory)
        self.task: int | None = None
        """The system's id of what runs its jobs. The worker greets with it."""
        self.is_demoted = False

    def demote(self) -> None:
        """Put the worker behind the thread that steps the engine. This cannot be undone."""
        if self.task and not self.is_demoted:
            self.is_demoted = True
            with contextlib.suppress(OSError):  # It may just have crashed.
                os.setpriority(os.PRIO_PROCESS, self.task, os.nice(0) + _NICENESS)

    def kill(self) -> None:
        """End the process, whatever it is doing."""
        self._server.kill(self._number)
        self.connection.close()


class ProcessPool:
    """Runs jobs in up to `WORKERS` processes, which may each take `memory` bytes. Thread-safe.

    Workers start on demand, and end after two idle seconds.
    """

    def __init__(self, memory: int) -> None:
        self._memory = memory
        self._open()

    def _open(self) -> None:
        self._process = os.getpid()
        self._server: ForkServer | None = ForkServer.shared()
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._feeders = 0
        self._queue: list[Job] = []
        self._running: list[Job] = []  # The oldest first.
        self._turn = 0
        self._shed_before = -math.inf

    def submit(self, job: Job) -> Future[Any]:
        """Queue a job, and return its future at once."""
        if self._server and self._process != os.getpid():
            self._open()  # A forked process has none of the threads, and needs its own workers.
        # `concurrent.futures.wait` sees a cancellation only once it has been acknowledged.
        job.future.add_done_callback(lambda f: f.cancelled() and f.set_running_or_notify_cancel())
        with self._changed:
            if server := self._server:
                self._queue.append(job)
                self._changed.notify_all()
                if self._feeders < min(len(self._queue) + len(self._running), WORKERS):
                    self._feeders += 1
                    thread = threading.Thread(
                        target=self._feed, args=(server,), name="fd-backends-pool", daemon=True
                    )
                    thread.start()
                    self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                return job.future
        job.fail(_CLOSED)
        return job.future

    def close(self) -> None:
        """Fail every unfinished job, and kill the workers."""
        with self._changed:
            self._server = None
            self._changed.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _choose(self) -> Job | None:
        """Return the queued job that should start next, or None if none may."""
        slow = [job for job in self._queue if job.is_slow]
        if slow and sum(job.is_slow for job in self._running) < _SLOW_WORKERS:
            return min(slow, key=lambda job: job.size)
        if not (others := [job for job in self._queue if not job.is_slow]):
            return None
        # The newest and the smallest take turns, so that neither waits behind a crowd.
        return others[-1] if self._turn % 2 else min(others, key=lambda job: job.size)

    def _next_job(self) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: self._choose() or not self._server, _IDLE_SECONDS)
            if job := self._choose():
                self._turn += 1
                self._queue.remove(job)
                self._running.append(job)
            else:
                self._feeders -= 1
            return job

    def _feed(self, server: ForkServer) -> None:
        """Give jobs to one worker, and replace it whenever it has to go."""
        worker = None
        while job := self._next_job():
            reply = None
            if not self._is_over(job):
                try:
                    worker = worker or _Worker(server, self._memory)
                    reply = self._run(job, worker)
                except (EOFError, OSError) as error:
                    job.fail(
                        f"crashed, or needed more than {self._memory >> 20:,} MiB of memory"
                        if worker and worker.task
                        else f"failed, because no worker process could be started: {error!r}"
                    )
                if worker and (not reply or reply.is_spent or worker.is_demoted):
                    worker.kill()
                    worker = None
            with self._changed:
                self._running.remove(job)
                if not (reply or job.future.done()):  # It has made room for a new job.
                    self._queue.append(job)
                    for other in self._queue:
                        other.is_slow |= other.group is job.group
                self._changed.notify_all()
            if reply and reply.problem:
                job.fail(reply.problem)
            elif reply:
                job.finish(reply.value)
        if worker:
            worker.kill()

    def _run(self, job: Job, worker: _Worker) -> Reply | None:
        """Return the worker's reply, or None if the job has failed or must wait as a slow one."""
        if not worker.task:
            if not self._wait(job, worker, _START_SECONDS):
                job.fail(f"failed, because no worker process started in {_START_SECONDS:g} s")
                return None
            worker.task = worker.connection.recv()
        # The worker's own timer only matters if this process is no longer there to kill it.
        worker.connection.send((job.function, job.arguments, job.seconds + 1))
        started = time.monotonic()
        while not self._wait(job, worker, _POLL_SECONDS):
            seconds = time.monotonic() - started
            if job.future.done() or (seconds > _QUICK_SECONDS and self._must_make_room(job)):
                return None
            if job.is_slow or seconds > _DEMOTE_SECONDS:
                worker.demote()
            if seconds > job.seconds:
                if job.total_seconds == math.inf:
                    self._shed_before = started
                job.fail(f"took more than {job.seconds:g} s; simplify it")
                return None
        reply: Reply = worker.connection.recv()
        return reply

    def _must_make_room(self, job: Job) -> bool:
        with self._changed:
            return (
                len(self._running) == WORKERS
                and not all(other.is_slow for other in self._queue)
                and job is next(other for other in self._running if not other.is_slow)
            )

    def _wait(self, job: Job, worker: _Worker, seconds: float) -> bool:
        """Tell whether the worker answers in time. Meanwhile, end the queued jobs that are late."""
        deadline = time.monotonic() + seconds
        while not worker.connection.poll(_POLL_SECONDS):
            if over := {other for other in [*self._queue] if self._is_over(other)}:
                with self._changed:
                    self._queue = [other for other in self._queue if other not in over]
            if self._is_over(job, is_running=True) or time.monotonic() > deadline:
                return False
        return True

    def _is_over(self, job: Job, *, is_running: bool = False) -> bool:
        """Fail the job if it should not wait any longer, and tell whether it has ended.

        A job with no `total_seconds` may wait for long behind jobs that succeed. But once one has
        timed out, the slow jobs that have waited for as long are refused, or each would take its
        full time in turn.
        """
        is_shed = job.is_slow and not is_running and job.submitted < self._shed_before
        if not self._server:
            job.fail(_CLOSED)
        elif time.monotonic() - job.submitted > job.total_seconds:
            job.fail(f"took more than {job.total_seconds:g} s, waiting included")
        elif is_shed and job.total_seconds == math.inf:
            job.fail(
                f"took more than {job.seconds:g} s, waiting for other slow work included; "
                "simplify it, or try again"
            )
        return job.future.done()
