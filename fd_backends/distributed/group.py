"""`Group`: the processes of some ranks. Their driver joins no collective, so it sees any death."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from multiprocessing import connection
from pathlib import Path
from typing import Any, Final, NamedTuple

from fd_backends.contract import EngineError, Rank
from fd_backends.support.host import python_command, usable_cpus

_STRAGGLER_SECONDS: Final = 5  # After one rank has raised, the others may be stuck in a collective.
_COLLECTIVES: Final = ("GLOO", "NCCL", "BKCL", "MCCL")
_LOOPBACK: Final = "lo" if sys.platform == "linux" else "lo0"  # It is not always listed first.


class Progress(NamedTuple):
    """How far a rank has come with a call. It may send any number of these before its answer."""

    done: int
    total: int


def _environment(size: int) -> dict[str, str]:
    """All ranks are on this machine, so a network that is named for a trainer is not for them."""
    environment = {"OMP_NUM_THREADS": str(max(1, usable_cpus() // size)), **os.environ}
    for library in _COLLECTIVES:
        environment[f"{library}_SOCKET_IFNAME"] = _LOOPBACK
        environment.pop(f"{library}_COMM_ID", None)  # It is an address to listen at.
    return environment | {"PYTHONPATH": os.pathsep.join(sys.path)}


def _end(processes: list[subprocess.Popen[bytes]], folder: str) -> None:
    for process in processes:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)


class Group:
    """Starts one process for each rank, and sends calls to them all.

    The processes end when the group is dropped, and at the first sign that they are out of step.
    """

    def __init__(self, size: int) -> None:
        self.failure: str | None = None
        self._lock = threading.Lock()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._pipes: list[connection.Connection] = []
        folder = tempfile.mkdtemp(prefix="fd-backends-ranks-")
        self._end = weakref.finalize(self, _end, self._processes, folder)
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.ranks = [Rank(index=n, size=size, folder=Path(folder), port=port) for n in range(size)]
        environment = _environment(size)
        for _ in range(size):
            ours, theirs = connection.Pipe()
            with theirs:
                command = [*python_command("fd_backends.distributed.rank"), str(theirs.fileno())]
                self._processes.append(
                    subprocess.Popen(
                        command,
                        pass_fds=[theirs.fileno()],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=2,  # Standard output is for results.
                        start_new_session=True,  # Ctrl-C is the driver's to handle.
                    )
                )
            self._pipes.append(ours)

    def death(self) -> str | None:
        """Return why the group can no longer work, or None while all its processes are alive."""
        for index, process in enumerate(self._processes):
            if not self.failure and (status := process.poll()) is not None:
                return f"rank {index} died, with status {status}"
        return self.failure

    def fail(self, cause: str) -> EngineError:
        """End every rank's process, and return the error for the caller to raise."""
        self.failure = self.failure or cause
        self._end()
        return EngineError(f"{self.failure}; the engine must be made again")

    def call(
        self, messages: Sequence[Any], on_progress: Callable[[int, int], None] | None = None
    ) -> list[Any]:
        """Send one message to all ranks, or one to each, and return their answers in order.

        An error that all ranks raise is passed on. If only some raise, the group fails.
        """
        data = [pickle.dumps(message) for message in messages]
        with self._lock:
            if self.failure:
                raise self.fail(self.failure)
            try:
                answers = self._exchange(data * (len(self._pipes) // len(data)), on_progress)
            except BaseException:  # Ctrl-C, or an error in `on_progress`, leaves answers unread.
                self.fail("a call to the ranks was interrupted")
                raise
        errors = {n: answer for n, answer in answers.items() if isinstance(answer, Exception)}
        if len(errors) == len(self._pipes):
            raise errors[0]
        for index, error in errors.items():
            raise self.fail(f"rank {index} failed alone: {error}")
        return [answers[index] for index in sorted(answers)]

    def _exchange(
        self, data: list[bytes], on_progress: Callable[[int, int], None] | None
    ) -> dict[int, Any]:
        answers: dict[int, Any] = {}
        waiting, deadline, index = dict(enumerate(self._pipes)), float("inf"), 0
        try:
            for index, pipe in waiting.items():
                pipe.send_bytes(data[index])
            while waiting and time.monotonic() < deadline:
                ready = connection.wait(waiting.values(), timeout=0.5)
                for index, pipe in [*waiting.items()]:
                    if pipe not in ready:
                        continue
                    if not isinstance(message := pickle.loads(pipe.recv_bytes()), Progress):
                        answers[index] = message
                        del waiting[index]
                    elif on_progress:
                        on_progress(*message)
                    if isinstance(message, Exception):
                        deadline = min(deadline, time.monotonic() + _STRAGGLER_SECONDS)
                if cause := self.death():
                    raise self.fail(cause)
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._processes[index].wait(2)  # For its own status, and not that of our kill.
            raise self.fail(self.death() or f"rank {index} closed its pipe") from None
        return answers
