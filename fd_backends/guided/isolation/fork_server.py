"""The engine's handles on the fork server and on its workers. `children.py` is their other end.

multiprocessing's own fork server would import the user's main module again, which runs a script
that has no `__main__` guard twice.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any, ClassVar, Final, NamedTuple

from fd_backends.support.host import python_command

_EXIT_SECONDS: Final = 0.25
COMMAND: Final = struct.Struct("qq")
"""A worker's number, and the bytes of memory that it may take."""


class Reply(NamedTuple):
    """What a worker sends back for a job."""

    value: Any
    problem: str | None
    is_spent: bool
    """Whether the worker now holds so much memory that it should be replaced."""


class ForkServer:
    """Starts and kills worker processes. Thread-safe.

    Its process starts with the first worker, and ends when this object is garbage collected.
    """

    # The server knows nothing of any model or request, so the engines of a process share one.
    _shared: ClassVar[weakref.WeakValueDictionary[int, ForkServer]] = weakref.WeakValueDictionary()

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._process: subprocess.Popen[bytes] | None = None
        self._control: socket.socket

    @classmethod
    def shared(cls) -> ForkServer:
        """Return this process's fork server, which lives for as long as someone holds it."""
        return cls._shared.setdefault(os.getpid(), cls())

    def fork(self, memory: int) -> tuple[int, Connection]:
        """Start a worker, and return its number and the connection on which it will greet us."""
        ours, theirs = socket.socketpair()
        with self._lock, ours, theirs:
            if self._process is None or self._process.poll() is not None:
                self._start()
            for end in (ours, theirs):  # `socket.setdefaulttimeout` makes new sockets non-blocking.
                end.setblocking(True)
            number = next(self._numbers)
            command = COMMAND.pack(number, memory)
            socket.send_fds(self._control, [command], [theirs.fileno()])
            return number, Connection(ours.detach())

    def kill(self, number: int) -> None:
        """Kill a worker, unless it has ended already."""
        with self._lock, contextlib.suppress(OSError):
            self._control.sendall(COMMAND.pack(number, 0))

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OMP_NUM_THREADS": "1",  # A process that forks must have no other threads.
            "OPENBLAS_NUM_THREADS": "1",
        }
        with theirs:
            self._process = subprocess.Popen(
                [*python_command(f"{__package__}.children"), str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,  # Ctrl-C in a terminal is for the engine's process alone.
            )
        weakref.finalize(self, _stop, self._process, self._control, os.getpid())


def _stop(process: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    control.close()
    if os.getpid() == owner and process.poll() is None:
        try:
            process.wait(_EXIT_SECONDS)  # It kills its workers and collects them.
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)  # The workers are in its process group.
            process.wait()
