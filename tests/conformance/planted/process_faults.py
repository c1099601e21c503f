"""Faults that take the whole process down. The supervisor's tests run them one by one."""

import mmap
import os
import signal
import threading
from pathlib import Path
from typing import ClassVar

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


@planted()
class KeepsItsPrograms(NumpyOps):
    """As a compiler does, it maps memory for each op that it meets. Two fill the process."""

    programs: ClassVar = {}

    def compile_once(self, op):
        if op not in self.programs:
            limit = int(Path("/proc/sys/vm/max_map_count").read_text())
            self.programs[op] = [mmap.mmap(-1, 1) for _ in range(limit // 2)]

    def take_rows(self, x, rows):
        self.compile_once("take_rows")
        return super().take_rows(x, rows)

    def gated_silu(self, gate_up):
        self.compile_once("gated_silu")
        return super().gated_silu(gate_up)
