"""The processors and memory that a process finds that it may use."""

import os
import subprocess
import sys

import pytest

from fd_backends.ops import free_host_memory
from fd_backends.support import host


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity masks here")
def test_thread_count_follows_the_affinity_mask():
    code = (
        "import os, fd_backends.ops as o; os.sched_setaffinity(0, "
        "[min(os.sched_getaffinity(0))]); print(o.usable_cpus())"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"1\n"


def test_threads_and_memory_follow_the_control_group(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    (tmp_path / "memory.max").write_text("1000\n")
    assert (host.usable_cpus(), free_host_memory().num_bytes) == (1, 0)
