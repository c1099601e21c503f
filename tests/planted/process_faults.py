"""Faults that take the whole process down. The supervisor's tests run them one by one."""

import os
import signal
import threading

from fd_backends.ops import NumpyOps
from tests.planted.registry import planted


@planted()
class Crashes(NumpyOps):
    def gated_silu(self, gate_up):
        os.kill(os.getpid(), signal.SIGSEGV)


@planted()
class Hangs(NumpyOps):
    def gated_silu(self, gate_up):
        threading.Event().wait()
