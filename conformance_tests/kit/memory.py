"""Measuring the memory that a backend holds, in each of the places where a leak may lie."""

from __future__ import annotations

import ctypes
import gc
import sys
from collections.abc import Callable, Mapping
from typing import Any, Final

import psutil

from conformance_tests.kit.judge import Judge
from fd_backends.contract import ModelRunner

_ALLOWANCES: Final = {
    "live Python objects": 0.1,
    "bytes on the C heap": 256,
    "bytes of resident memory": 16 << 10,
    "bytes of device memory": 256,
    "threads and open files": 0.005,
}
"""By how much each may grow per step. The resident size is coarse, since it moves by huge pages."""
LARGE_LEAKS: Final = {name: 3 << 20 for name in _ALLOWANCES if name.startswith("bytes")}
"""The allowances for work that would leak a whole small model each time."""
_ROUNDS_OF_GROWTH: Final = 4
_RUNAWAY_BYTES: Final = 1 << 30


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in (
            "arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks",
            "fordblks", "keepcost",
        )
    )  # fmt: skip


def own_processes() -> list[psutil.Process]:
    """This process and its children, such as ranks."""
    return [psutil.Process(), *psutil.Process().children()]


def resident_bytes(processes: list[psutil.Process]) -> int:
    """The memory that some processes hold in RAM, in all."""
    return sum(process.memory_info().rss for process in processes)


def memory_in_use(runner: ModelRunner[Any]) -> dict[str, int]:
    """Each measure that this platform and this device offer. Only its changes mean anything."""
    gc.collect()
    # The interpreter's cache of attributes keeps thousands of names that C code has looked up.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    libc = ctypes.CDLL(None)
    if trim := getattr(libc, "malloc_trim", None):
        trim(0)  # Free pages that glibc keeps would look like growth in resident memory.
    process, free = psutil.Process(), runner.free_memory()
    found = {
        "live Python objects": sys.getallocatedblocks(),
        "bytes of resident memory": resident_bytes(own_processes()),
        "threads and open files": process.num_threads() + process.num_fds(),
    }
    if ask := getattr(libc, "mallinfo2", None):  # It came with glibc 2.33.
        ask.restype = _HeapInfo
        found["bytes on the C heap"] = (heap := ask()).uordblks + heap.hblkhd
    if not free.shared_with_host:
        found["bytes of device memory"] = -free.num_bytes
    return found


def check_for_leaks(
    judge: Judge,
    runner: ModelRunner[Any],
    run_round: Callable[[], None],
    steps: int,
    unit: str,
    allowances: Mapping[str, float] = _ALLOWANCES,
) -> None:
    """Run a round of steps. If a measure grows in it, run more, until that stops or is a leak.

    A cache stops growing once it is full, and other processes' use of a device comes and goes.
    """
    first = before = memory_in_use(runner)
    growing = [name for name in allowances if name in first]
    for done in range(1, _ROUNDS_OF_GROWTH + 1):
        run_round()
        now = memory_in_use(runner)
        growing = [name for name in growing if now[name] - before[name] > steps * allowances[name]]
        if not growing:
            return
        if done == _ROUNDS_OF_GROWTH or any(now[n] - first[n] > _RUNAWAY_BYTES for n in growing):
            break
        before = now
    rates = (f"{(now[name] - first[name]) / (done * steps):,.1f} {name}" for name in growing)
    judge.fail(
        "the memory in use",
        "no lasting growth",
        f"{' and '.join(rates)} more with each of {done * steps:,} {unit}s",
        "Something keeps what it made: look for a list, a cache without a bound, or a buffer that "
        "is never freed.",
    )
