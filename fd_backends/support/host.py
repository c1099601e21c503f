"""The processors and memory that this process may use, inside a container too."""

from __future__ import annotations

import gc
import math
import os
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _numbers(*files: str) -> list[int]:
    """The numbers in some control-group files; none if a file is absent or sets no limit."""
    try:
        numbers = [int(word) for file in files for word in (_CGROUP / file).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []


def usable_cpus() -> int:
    """Return the CPUs in this process's affinity mask, capped by its control group's quota."""
    process = psutil.Process()
    count = (
        len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    )
    if quota := _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        count = min(count, math.ceil(quota[0] / quota[1]))
    return max(count, 1)


def collect_garbage_rarely() -> None:
    """Make Python's garbage collector run less often. Call it only in a process of our own.

    At Python's default, collecting takes a quarter of the time of importing torch.
    """
    gc.set_threshold(50_000)


def python_command(module: str) -> list[str]:
    """Return the command that runs a module as a child process of ours, as `python -m` would.

    Unlike `python -m`, it keeps files in the working directory from hiding installed modules.
    """
    source = (
        "import sys; sys.path[:] = filter(None, sys.path); import runpy; "
        f"from {__name__} import collect_garbage_rarely; collect_garbage_rarely(); "
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    return [sys.executable, "-c", source]


def physical_index(variable: str, index: int) -> int:
    """Return a device's number among all cards, including those that `variable` hides.

    Vendors' management libraries count devices in that way.
    """
    visible = os.environ.get(variable)
    return int(visible.split(",")[index]) if visible else index


def host_memory() -> tuple[int, int]:
    """Return the free and total bytes of RAM, within this process's control group's limit."""
    total, free = psutil.virtual_memory()[:2]
    if limit := _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes"):
        total, free = min(total, limit[0]), min(free, limit[0] - psutil.Process().memory_info().rss)
    return max(free, 0), total
