"""Finding out, in a process of its own, whether a custom device can capture a graph at all.

If a capture fails as it begins, as it does on a plugin without graph hooks, Paddle stays in its
capturing state and every later allocation raises. So that must never be tried in our own process.
"""

from __future__ import annotations

import functools
import subprocess
import sys
from typing import Final

import paddle
from paddle.device.cuda import graphs

from fd_backends.support.host import python_command

_SECONDS: Final = 120


@functools.cache
def why_no_capture(device: str) -> str:
    """Return why capturing a graph fails on the device, or "" if it works.

    The first call takes a few seconds.
    """
    command = [*python_command(__name__), device]
    try:
        run = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"a trial capture did not end within {_SECONDS} s"
    if run.returncode == 0:
        return ""
    said = " ".join(run.stderr.split())[-200:]
    return f"a trial capture ended with status {run.returncode}: {said}"


if __name__ == "__main__":
    graph = graphs.CUDAGraph(paddle.set_device(sys.argv[1]))
    x = paddle.ones([8])
    graph.capture_begin()
    x = x + x
    graph.capture_end()
    graph.replay()
    graph.reset()
