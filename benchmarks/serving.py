"""Starts the server that the benchmarks of HTTP talk to."""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
import threading
from collections.abc import Iterator

import psutil

from benchmarks.memory import MODEL


@contextlib.contextmanager
def serving(*flags: str) -> Iterator[tuple[int, psutil.Process]]:
    """Run a server on the loopback while the `with` block runs, and yield its port and process."""
    command = [sys.executable, "-m", "fd_backends", "serve", MODEL, "--backend=cpu", "--port=0"]
    command += ["--disable-uvicorn-access-log", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr
        try:
            log = ""
            while not (found := re.search(r"serving on .*:(\d+)", log)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"the server did not start:\n{log}")
                log += line
            # A full pipe would stop the server at its next warning.
            threading.Thread(target=process.stderr.read, daemon=True).start()
            yield int(found[1]), psutil.Process(process.pid)
        finally:
            process.terminate()
