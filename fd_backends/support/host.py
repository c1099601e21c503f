"""The processors and memory that this process may use, inside a container too."""

from __future__ import annotations

import gc
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def _numbers(*files: str | Path) -> list[int]:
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


def last_level_cache_bytes() -> int | None:
    """Return the total size of the largest caches of this process's CPUs, if the system tells."""
    sizes = {}
    for cpu in os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ():
        for folder in sorted(Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"))[-1:]:
            for size, sharers in zip(
                _lines(folder / "size"), _lines(folder / "shared_cpu_list"), strict=False
            ):
                sizes[sharers] = int(size.removesuffix("K")) << 10
    return sum(sizes.values()) or None


def used_share_of_memory_maps() -> float:
    """Return how much of Linux's limit on a process's memory maps this one uses. Elsewhere, 0."""
    limit = _numbers("/proc/sys/vm/max_map_count")
    return len(_lines(Path("/proc/self/maps"))) / limit[0] if limit else 0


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
    """Return the free and total bytes of RAM, within the limits of the process's control groups."""
    total, free = psutil.virtual_memory()[:2]
    for group in _memory_groups():
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            total, free = min(total, limit[0]), min(free, limit[0] - _memory_in_use(group))
    return max(free, 0), total


def _memory_groups() -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in versions 2 and 1.

    A container sees its own group as the root. A job of Slurm or systemd is further down.
    """
    paths = {"": "/", "memory": "/"}
    for line in _lines(_MEMBERSHIP):
        _, controllers, path = line.split(":", 2)
        paths.update({name: path for name in controllers.split(",") if name in paths})
    for controller, path in paths.items():
        own = Path(path.lstrip("/"))
        yield from (Path(controller, group) for group in (own, *own.parents))


def _memory_in_use(group: Path) -> int:
    """What all of a group's processes hold, without the cached files that the kernel can drop."""
    used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
    counts = dict(line.split()[:2] for line in _lines(_CGROUP / group / "memory.stat"))
    if not used:
        return int(psutil.Process().memory_info().rss)
    kinds = ("active_file", "inactive_file")
    return used[0] - sum(int(counts.get(f"total_{kind}", counts.get(kind, 0))) for kind in kinds)


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").splitlines()
    except OSError:
        return []
