"""On Hopper, no kernel is assembled by a faulty ptxas. Scripts stand in for the programs."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas, get_ptxas_version

from fd_backends.contract import BackendUnavailableError
from fd_backends_gpu.device import Cuda
from fd_backends_gpu.ptxas import use_sound_ptxas


def write_ptxas(path, release):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V0'\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives Triton a ptxas of one release, and installs NVIDIA's wheel of another, or none."""
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def install(tritons, wheels=None):
        own = write_ptxas(tmp_path / "ptxas", tritons)
        knobs.nvidia.ptxas = knobs.nvidia.ptxas_blackwell = own
        get_ptxas_version.cache_clear()
        monkeypatch.setattr(sys, "path", [str(tmp_path)])
        if wheels:
            write_ptxas(tmp_path / "nvidia/cu13/bin/ptxas", wheels)
            (info := tmp_path / f"nvidia_cuda_nvcc-{wheels}.dist-info").mkdir()
            (info / "METADATA").write_text(f"Name: nvidia-cuda-nvcc\nVersion: {wheels}\n")
            (info / "RECORD").write_text("nvidia/cu13/bin/ptxas,,\n")

    yield install
    del knobs.nvidia.ptxas, knobs.nvidia.ptxas_blackwell
    get_ptxas_version.cache_clear()


@pytest.mark.parametrize(
    ("major", "tritons", "expected"),
    [
        (9, "12.8", "13.5"),
        (9, "13.2", "13.5"),
        (9, "13.3", "13.3"),
        (9, "13.10", "13.10"),
        (8, "12.8", "12.8"),
        (10, "12.8", "12.8"),
    ],
)
def test_only_a_faulty_ptxas_on_hopper_is_replaced(machine, major, tritons, expected):
    machine(tritons, wheels="13.5")
    get_ptxas_version(10 * major)  # As a trainer's kernel would have asked.
    options = use_sound_ptxas((major, 0))
    assert get_ptxas(10 * major).version == expected
    assert f"release {expected}," in get_ptxas_version(10 * major)
    assert options == ({"ptx_options": "--regAllocOptLevel=2"} if major == 9 else {})


@pytest.mark.parametrize("wheels", [None, "13.2"])
def test_hopper_is_refused_without_a_sound_ptxas(machine, monkeypatch, wheels):
    machine("12.8", wheels)
    h100 = SimpleNamespace(
        major=9, minor=0, multi_processor_count=132, shared_memory_per_block_optin=232_448
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: h100)
    with pytest.raises(BackendUnavailableError, match=r"pip install 'nvidia-cuda-nvcc>=13\.3'"):
        Cuda(0)
