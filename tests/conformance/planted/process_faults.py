"""Faults that take the whole process down. The supervisor's tests run them one by one."""

import os
import signal
import threading

from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import planted


@planted()
class Crashes(NumpyOps):
    def gated_silu(self, gate_up):
        os.kill(os.getpid(), signal.SIGSEGV)


@planted()
class Hangs(NumpyOps):
    def gated_silu(self, gate_up):
        threading.Event().wait()


@planted()
class FaultsTheDevice(NumpyOps):
    """As after an illegal access in CUDA, every later call in the process fails."""

    faulted = False

    def gated_silu(self, gate_up):
        FaultsTheDevice.faulted = True
        return self.upload([gate_up])[0]

    def upload(self, arrays):
        if self.faulted:
            raise RuntimeError("an illegal memory access was encountered")
        return super().upload(arrays)
