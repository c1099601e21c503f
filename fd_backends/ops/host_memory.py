"""Free memory, for ops whose device is the host itself."""

from __future__ import annotations

from fd_backends.contract import FreeMemory
from fd_backends.support.host import host_memory


def free_host_memory() -> FreeMemory:
    """Return the RAM that is available, within the limit of this process's control group."""
    free, total = host_memory()
    return FreeMemory(num_bytes=free, shared_with_host=True, total_bytes=total)
