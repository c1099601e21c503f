"""Running jobs in worker processes, so that no number of slow jobs holds up a quick one.

Nothing tells in advance which job is slow. So each job starts in the first lane, where it gets
50 ms of CPU time. If that is not enough, its worker dies, and the job starts again in the next
lane, which has workers of its own, allows more time and has a lower priority.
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
    future: Future[Any] = field(default_factory=Future)
    """Gives the function's value, or a `Failure`. Cancelling it stops the job, even as it runs."""
    submitted: float = field(default_factory=time.monotonic)

    def finish(self, value: Any) -> None:
        """Give the job its result, unless it has one or has been cancelled."""
        with contextlib.suppress(InvalidStateError):
            self.future.set_result(value)

    def fail(self, problem: str) -> None:
        """End the job with a sentence that says what went wrong."""
        self.finish(Failure(f"{self.subject} {problem}"))


class Failure(str):
    """The result of a job that did not return, in words for the user."""

    __slots__ = ()


@dataclass(eq=False, kw_only=True, slots=True)
class _Lane:
    """A queue of jobs, and the workers that give each of them so much CPU time."""

    cpu_seconds: float
    width: int
    niceness: int
    then: _Lane | None = None
    queue: list[Job] = field(default_factory=list)
    threads: int = 0
    turn: int = 0
    slow_group: Hashable = None

    def take(self) -> Job:
        """Remove the newest or the smallest job, in turn, so that neither waits behind a crowd."""
        jobs = [job for job in self.queue if job.group is not self.slow_group] or self.queue
        self.turn += 1
        job = jobs[-1] if self.turn % 2 else min(jobs, key=lambda job: job.size)
        self.queue.remove(job)
        return job


class _Worker:
    """One worker process, as the thread that feeds it sees it."""

    def __init__(self, server: ForkServer, niceness: int, memory: int) -> None:
        self._server = server
        self._number, self.connection = server.fork(niceness, memory)
        self.has_greeted = False

    def kill(self) -> None:
        """End the process, whatever it is doing."""
        self._server.kill(self._number)
        self.connection.close()


class ProcessPool:
    """Runs jobs in at most five worker processes, which may each take `memory` bytes. Thread-safe.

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
        self._shed_before = -math.inf
        last = _Lane(cpu_seconds=math.inf, width=2, niceness=5)
        middle = _Lane(cpu_seconds=0.5, width=1, niceness=5, then=last)
        self._first = _Lane(cpu_seconds=0.05, width=2, niceness=0, then=middle)

    def submit(self, job: Job) -> Future[Any]:
        """Queue a job, and return its future at once."""
        if self._server and self._process != os.getpid():
            self._open()  # A forked process has none of the threads, and needs its own workers.
        # `concurrent.futures.wait` sees a cancellation only once it has been acknowledged.
        job.future.add_done_callback(lambda f: f.cancelled() and f.set_running_or_notify_cancel())
        self._enqueue(job, self._first)
        return job.future

    def close(self) -> None:
        """Fail every unfinished job, and kill the workers."""
        with self._changed:
            self._server = None
            self._changed.notify_all()
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()

    def _enqueue(self, job: Job, lane: _Lane) -> None:
        with self._changed:
            if server := self._server:
                lane.queue.append(job)
                self._changed.notify_all()
                if lane.threads < lane.width:
                    lane.threads += 1
                    thread = threading.Thread(
                        target=self._feed, args=(lane, server), name="fd-backends-pool", daemon=True
                    )
                    thread.start()
                    self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
                return
        job.fail(_CLOSED)

    def _next_job(self, lane: _Lane) -> Job | None:
        with self._changed:
            self._changed.wait_for(lambda: lane.queue or not self._server, _IDLE_SECONDS)
            if lane.queue:
                return lane.take()
            lane.threads -= 1
            return None

    def _feed(self, lane: _Lane, server: ForkServer) -> None:
        """Give a lane's jobs to one worker, and replace it whenever it has to go."""
        worker = None
        while job := self._next_job(lane):
            if self._is_over(job, lane):
                continue
            reply = None
            try:
                worker = worker or _Worker(server, lane.niceness, self._memory)
                reply = self._run(job, lane, worker)
            except (EOFError, OSError) as error:
                if not (worker and worker.has_greeted):
                    job.fail(f"failed, because no worker process could be started: {error!r}")
                elif lane.then:
                    lane.slow_group = job.group
                    self._enqueue(job, lane.then)
                else:
                    job.fail(f"crashed, or needed more than {self._memory >> 20:,} MiB of memory")
            if worker and (not reply or reply.is_spent):
                worker.kill()
                worker = None
            if reply and reply.problem:
                job.fail(reply.problem)
            elif reply:
                job.finish(reply.value)
        if worker:
            worker.kill()

    def _run(self, job: Job, lane: _Lane, worker: _Worker) -> Reply | None:
        """Return the worker's reply, or None if the job has ended otherwise."""
        if not worker.has_greeted:
            if not self._wait(job, lane, worker, _START_SECONDS):
                job.fail(f"failed, because no worker process started in {_START_SECONDS:g} s")
                return None
            worker.connection.recv()
            worker.has_greeted = True
        # The last lane's timer only matters if this process is no longer there to kill the worker.
        cpu_seconds = min(lane.cpu_seconds, job.seconds + 1)
        worker.connection.send((job.function, job.arguments, cpu_seconds))
        if self._wait(job, lane, worker, job.seconds):
            reply: Reply = worker.connection.recv()
            return reply
        if not job.future.done():
            lane.slow_group, self._shed_before = job.group, time.monotonic() - job.seconds
            job.fail(f"took more than {job.seconds:g} s; simplify it")
        return None

    def _wait(self, job: Job, lane: _Lane, worker: _Worker, seconds: float) -> bool:
        """Tell whether the worker answers in time. Meanwhile, end the queued jobs that are late."""
        deadline = time.monotonic() + seconds
        while not worker.connection.poll(_POLL_SECONDS):
            if over := {other for other in [*lane.queue] if self._is_over(other, lane)}:
                with self._changed:
                    lane.queue = [other for other in lane.queue if other not in over]
            if self._is_over(job, self._first) or time.monotonic() > deadline:
                return False
        return True

    def _is_over(self, job: Job, lane: _Lane) -> bool:
        """Fail the job if it should not wait any longer, and tell whether it has ended.

        A job with no `total_seconds` may wait for long behind jobs that succeed. But once one has
        timed out, the slow jobs that have waited for as long are refused, or each would take its
        full time in turn.
        """
        if not self._server:
            job.fail(_CLOSED)
        elif time.monotonic() - job.submitted > job.total_seconds:
            job.fail(f"took more than {job.total_seconds:g} s, waiting included")
        elif (
            job.total_seconds == math.inf
            and lane is not self._first
            and job.submitted < self._shed_before
        ):
            job.fail(
                f"took more than {job.seconds:g} s, waiting for other slow work included; "
                "simplify it, or try again"
            )
        return job.future.done()
