import logging

import pytest
import torch

from fd_backends import BackendUnavailableError
from fd_backends.plugins.selection import choose_backend
from fd_backends_gpu import probes

H100, T4 = ("NVIDIA H100 80GB HBM3", (9, 0)), ("Tesla T4", (7, 5))


@pytest.fixture
def machine(monkeypatch):
    def pretend(*devices, version="2.11.0+cu130", cuda="13.0", hip=None):
        monkeypatch.setattr(probes, "has_driver", lambda: True)
        monkeypatch.setattr(torch, "__version__", version)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(devices))
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: devices[index][0])
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: devices[index][1])

    return pretend


def test_auto_takes_an_nvidia_gpu_and_lists_only_usable_ones(machine, plugins):
    machine(T4, H100)
    backend, found = choose_backend(plugins, "auto")
    assert (backend.name, found.devices, probes.usable_devices()) == ("gpu", (H100[0],), [1])


@pytest.mark.parametrize(
    ("devices", "build", "reason"),
    [
        ([("AMD Instinct MI300X", (9, 4))], {"hip": "6.4", "cuda": None}, "another vendor's"),
        ([("MetaX C500", (8, 0))], {"version": "2.11.0+metax3.3"}, "another vendor's"),
        ([("GPU", (8, 6))], {}, r"found \['GPU'\]"),
        ([("NVIDIA GeForce RTX 4090 [ZLUDA]", (8, 8))], {}, "needs an NVIDIA GPU"),
        ([T4], {}, "capability 8.0 or more"),
        ([], {}, "finds no device. To mend it: check CUDA_VISIBLE_DEVICES"),
        ([], {"cuda": None}, r"without CUDA. To mend it: .*pip install .\.\[gpu\]"),
    ],
)
def test_other_stacks_that_say_cuda_are_refused(machine, plugins, devices, build, reason):
    machine(*devices, **build)
    with pytest.raises(BackendUnavailableError, match=reason):
        choose_backend(plugins, "gpu")


def test_auto_warns_only_of_a_gpu_that_is_there(machine, monkeypatch, plugins, caplog):
    monkeypatch.setattr(probes, "has_driver", lambda: False)
    with caplog.at_level(logging.WARNING):
        assert choose_backend(plugins, "auto")[0].name == "cpu"
        assert caplog.text == ""
        machine(cuda=None)
        assert choose_backend(plugins, "auto")[0].name == "cpu"
    assert "built without CUDA" in caplog.text
