"""What runs in the child processes: the fork server, and the workers that it forks.

The fork server imports the grammar libraries once, so that a killed worker is replaced in
milliseconds. It is the parent of every worker, and kills them all when the engine's process ends.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import resource
import select
import signal
import socket
import sys
import threading
import types
from multiprocessing.connection import Connection
from typing import Any, Final, NoReturn

import psutil

from fd_backends.guided.grammar import one_line
from fd_backends.guided.isolation.fork_server import COMMAND, Reply
from fd_backends.guided.threads import start_daemon

_MAX_KEPT_BYTES: Final = 64 << 20  # A worker that has grown by more asks to be replaced.


class _StandIn(types.ModuleType):
    """Takes the place of a framework that xgrammar imports, but does not need for compiling."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {"__init__": lambda *arguments, **options: None})


def _import_xgrammar_lightly() -> None:
    """torch and transformers would cost seconds, and hundreds of megabytes."""
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None  # xgrammar's binding library does without it, if it seems absent.
    importlib.import_module("tvm_ffi")
    modules.update(torch=_StandIn("torch"), transformers=_StandIn("transformers"))
    importlib.import_module("xgrammar")


def _serve_forks(control: socket.socket, parent: int) -> None:
    """A command that comes with a socket starts a worker on it. One without kills that worker."""
    workers: dict[int, int] = {}
    try:
        # A process that was forked from the parent may keep the socket open after the parent ends.
        while os.getppid() == parent:
            _reap(workers)
            if not select.select([control], [], [], 1)[0]:
                continue
            message, sockets, _, _ = socket.recv_fds(control, COMMAND.size, 1)
            if not message:
                break
            number, memory = COMMAND.unpack(message)
            if sockets:
                if not (pid := os.fork()):
                    _become_worker(Connection(sockets[0]), memory)
                workers[number] = pid
                os.close(sockets[0])
            elif number in workers:
                os.kill(workers.pop(number), signal.SIGKILL)
    finally:
        for pid in workers.values():
            os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()


def _reap(workers: dict[int, int]) -> None:
    """Collect the workers that have ended, and forget their ids, which may now be reused."""
    with contextlib.suppress(ChildProcessError):
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            for number in [number for number, known in workers.items() if known == pid]:
                del workers[number]


def _become_worker(connection: Connection, memory: int) -> NoReturn:
    try:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):  # A native library's last words may quote a user's constraint.
            os.dup2(nowhere, stream)
        start_daemon("fd-backends-worker", lambda: _serve_jobs(connection, memory)).join()
    finally:
        os._exit(0)


def _serve_jobs(connection: Connection, memory: int) -> None:
    process = psutil.Process()
    at_start = process.memory_info()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    limit, hard = resource.getrlimit(resource.RLIMIT_AS)
    if limit == resource.RLIM_INFINITY or limit > at_start.vms + memory:
        resource.setrlimit(resource.RLIMIT_AS, (at_start.vms + memory, hard))
    # On Linux, each thread has a priority of its own.
    connection.send(threading.get_native_id() if sys.platform == "linux" else os.getpid())
    while True:
        function, arguments, cpu_seconds = connection.recv()
        # The timer's signal has no handler, so it ends the process even inside native code.
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        value = problem = None
        try:
            value = function(*arguments)
        except MemoryError:
            return
        except BaseException as error:  # A panic in Rust is no Exception.
            problem = f"failed with {one_line(repr(error))}"
        signal.setitimer(signal.ITIMER_PROF, 0)
        grown = process.memory_info().rss - at_start.rss
        connection.send(Reply(value, problem, is_spent=grown > _MAX_KEPT_BYTES))


def main() -> None:
    """Run the fork server. Its standard input is the socket on which it takes commands."""
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    _import_xgrammar_lightly()
    importlib.import_module("fd_backends.guided.compiling.in_worker").warm_up()
    gc.freeze()  # Collecting would write to every object, and so copy its page in each worker.
    _serve_forks(socket.socket(fileno=0), parent=int(sys.argv[1]))
    os._exit(0)


if __name__ == "__main__":
    main()
