"""Running commands until a deadline, so that none of their processes outlives the call."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from typing import Final

import psutil

GRACE_SECONDS: Final = 5.0
"""How long a command has, after SIGTERM, to write its results and end."""
_POLL_SECONDS: Final = 0.1
_PR_SET_PDEATHSIG: Final = 1  # From Linux's <linux/prctl.h>.


class _Job:
    """A command in a process group of its own, and every process that was seen to descend from it.

    The group catches descendants whose parent has died. Watching catches those that leave it.
    """

    def __init__(self, command: Sequence[str], *, quiet: bool) -> None:
        prctl = ctypes.CDLL(None).prctl

        def detach() -> None:
            os.setpgid(0, 0)
            prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # In case this process is killed outright.

        output = subprocess.DEVNULL if quiet else None
        self._child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, preexec_fn=detach
        )
        self._root = psutil.Process(self._child.pid)
        self._descendants: set[psutil.Process] = set()

    def is_running(self) -> bool:
        """Tell whether the command still runs, and note the processes that it has started.

        An ended command is left unreaped, so that no other process can take its group's id.
        """
        self._descendants.update(self._root.children(recursive=True))
        return not os.waitid(os.P_PID, self._child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)

    def ask_to_end(self) -> None:
        """Send the command SIGTERM, so that it can write its results and end."""
        self._root.terminate()

    def kill(self) -> int:
        """Kill whatever is left, wait until it has let go of the GPU, and return the status."""
        os.killpg(self._child.pid, signal.SIGKILL)
        for process in self._descendants:
            with contextlib.suppress(psutil.NoSuchProcess):  # psutil notices a reused id.
                process.kill()
        status, patience = self._child.wait(), time.monotonic() + GRACE_SECONDS
        while any(map(_is_alive, self._descendants)) and time.monotonic() < patience:
            time.sleep(_POLL_SECONDS)
        return status


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait(jobs: Sequence[_Job], deadline: float) -> list[_Job]:
    """Wait for the jobs to end, and return those that still run at the deadline."""
    while (running := [job for job in jobs if job.is_running()]) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return running


def run_until(
    commands: Sequence[Sequence[str]], deadline: float, *, quiet: bool = False
) -> list[int | None]:
    """Run the commands side by side. Return each one's exit status, or None if it was late.

    `deadline` is a time on `time.monotonic`'s clock. An exception ends the commands too.
    """
    jobs: list[_Job] = []
    try:
        for command in commands:
            jobs.append(_Job(command, quiet=quiet))  # If a later one cannot start, this one ends.
        late = _wait(jobs, deadline)
    finally:
        try:
            for job in _wait(jobs, 0):
                job.ask_to_end()
            _wait(jobs, time.monotonic() + GRACE_SECONDS)
        finally:
            statuses = [job.kill() for job in jobs]
    return [None if job in late else status for job, status in zip(jobs, statuses, strict=True)]
