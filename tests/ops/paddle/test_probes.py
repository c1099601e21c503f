"""Each backend's probe and start-up on a pretended chip, and without one."""

import enum
import logging
import os
import subprocess
import sys
from types import SimpleNamespace

import paddle
import pytest

from fd_backends import BackendUnavailableError
from fd_backends.contract import Rank, RunnerOptions
from fd_backends.kernels import kernels_of
from fd_backends.ops import FusedPaddleOps, PaddleOps
from fd_backends.ops.paddle.portable import ranks
from fd_backends.ops.paddle.portable.device import PaddleDevice
from fd_backends.plugins.selection import choose_backend
from fd_backends_metax import ops as metax_ops
from fd_backends_xpu.ops import XpuOps
from tests.conftest import write_entry_point

FALLBACK = "FLAGS_enable_api_kernel_fallback"
XPUVersion = enum.Enum("XPUVersion", "XPU2 XPU3")


@pytest.fixture
def wheel(tmp_path, monkeypatch, plugins):
    """Makes a backend's wheel look installed, beside the CPU build of Paddle."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(backend):
        name = plugins.backends[backend].distribution.replace("-", "_")
        write_entry_point(tmp_path, name, "unused")

    return install


@pytest.fixture
def pretend(monkeypatch, wheel):
    def set_up(backend, *devices):
        wheel(backend)
        core, device = paddle.base.core, paddle.device
        if backend == "xpu":
            monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: True)
            monkeypatch.setattr(device.xpu, "device_count", lambda: len(devices))
            monkeypatch.setattr(core, "XPUVersion", XPUVersion, raising=False)
            monkeypatch.setattr(core, "get_xpu_device_version", devices.__getitem__, raising=False)
        else:
            found = [SimpleNamespace(name=name, major=major, minor=0) for name, major in devices]
            monkeypatch.setattr(paddle.version, "cuda", lambda: "12.6")
            monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: True)
            monkeypatch.setattr(device.cuda, "device_count", lambda: len(devices))
            monkeypatch.setattr(device.cuda, "get_device_properties", found.__getitem__)

    return set_up


@pytest.mark.parametrize(
    ("backend", "index"), [("xpu", "xpu-p800"), ("metax", "maca"), ("gpu-paddle", "cu126")]
)
def test_without_its_wheel_a_backend_gives_the_command(plugins, backend, index):
    name = plugins.backends[backend].distribution
    with pytest.raises(
        BackendUnavailableError,
        match=f"{name} is not installed. To mend it: .*pip install .*{name}.*/stable/{index}/$",
    ):
        choose_backend(plugins, backend)


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        ("xpu", "has overwritten paddlepaddle-xpu; uninstall both, then run: pip install"),
        ("gpu-paddle", "has overwritten paddlepaddle-gpu"),
        ("metax", "has not loaded the custom device metax_gpu"),
    ],
)
def test_the_cpu_build_is_never_taken_for_a_device(plugins, wheel, backend, reason):
    wheel(backend)
    with pytest.raises(BackendUnavailableError, match=reason):
        choose_backend(plugins, backend)


@pytest.mark.parametrize(
    ("backend", "devices", "reason"),
    [
        ("xpu", [], "finds no device. To mend it: .* XPU_VISIBLE_DEVICES"),
        ("xpu", [XPUVersion.XPU2], "needs XPU3 .* found XPU2"),
        ("gpu-paddle", [], "finds no device. To mend it: .* CUDA_VISIBLE_DEVICES"),
        ("gpu-paddle", [("Tesla V100", 7)], "capability 8.0"),
        ("gpu-paddle", [("Iluvatar BI-V150", 8)], "needs an NVIDIA GPU"),
    ],
)
def test_a_missing_or_other_chip_is_refused(plugins, pretend, backend, devices, reason):
    pretend(backend, *devices)
    with pytest.raises(BackendUnavailableError, match=reason):
        choose_backend(plugins, backend)


def test_auto_takes_the_chip(plugins, pretend):
    pretend("xpu", XPUVersion.XPU3, XPUVersion.XPU3)
    backend, found = choose_backend(plugins, "auto")
    assert (backend.name, found.devices) == ("xpu", ("Kunlunxin XPU3",) * 2)


@pytest.fixture
def start(monkeypatch, plugins):
    """Makes a real backend's ops for device 1, as far as the calls that need the chip."""
    flags = {}

    def init(ops, device, *_, **__):
        ops.place = SimpleNamespace(name=device, get_device_id=lambda: 1)
        ops._device = PaddleDevice("cpu")
        kernels_of(ops).leave_out("add_rms_norm", "gated_silu", "rope", "attention", "make_graphs")

    monkeypatch.setattr(FusedPaddleOps, "__init__", init)
    monkeypatch.setattr(XpuOps, "_has_kernel", lambda *_: True)
    monkeypatch.setattr(paddle, "set_flags", flags.update)
    monkeypatch.setattr(paddle.base.core, "set_cublas_switch", lambda on: flags.update(tf32=on))
    monkeypatch.setattr(os, "environ", os.environ.copy())

    def make(backend, dtype="bfloat16"):
        runner = plugins.backends[backend].create_runner(RunnerOptions(dtype=dtype, device=1))
        return runner.ops, flags | {
            name: value for name, value in os.environ.items() if "XPU" in name
        }

    return make


@pytest.mark.parametrize(
    ("backend", "place", "exact"),
    [
        ("xpu", "xpu:1", {"XPU_PADDLE_FC_FLOAT": "1"}),
        ("metax", "metax_gpu:1", {"tf32": False}),
        ("gpu-paddle", "gpu:1", {"tf32": False}),
    ],
)
def test_a_real_device_forbids_the_cpu_fallback_and_rounded_float32(start, backend, place, exact):
    ops, settings = start(backend)
    assert (ops.place.name, settings) == (place, {FALLBACK: False})
    assert start(backend, "float32")[1] == {FALLBACK: False} | exact


def test_free_memory_comes_from_each_driver(monkeypatch, start):
    core, os.environ["XPU_VISIBLE_DEVICES"] = paddle.base.core, "3,5"
    monkeypatch.setattr(core, "get_xpu_device_total_memory", {5: 900}.get, raising=False)
    monkeypatch.setattr(core, "get_xpu_device_used_memory", {5: 200}.get, raising=False)
    assert start("xpu")[0].device_memory() == (700, 900)
    monkeypatch.setattr(paddle.cuda, "mem_get_info", {1: (300, 900)}.get)
    assert start("gpu-paddle")[0].device_memory() == (300, 900)
    memories = {6: SimpleNamespace(vramTotal=9, vramUse=4)}
    library = SimpleNamespace(mxSmlInit=lambda: None, mxSmlGetMemoryInfo=memories.get)
    monkeypatch.setitem(sys.modules, "pymxsml", library)
    os.environ["MACA_VISIBLE_DEVICES"] = "2,6"
    assert start("metax")[0].device_memory() == (5 * 1024, 9 * 1024)


def test_metax_registers_its_plugins_ops_before_its_paged_kernel(monkeypatch, tmp_path):
    from paddle.utils.cpp_extension import extension_utils

    loaded = []
    monkeypatch.setattr(extension_utils, "load_op_meta_info_and_register_op", loaded.append)
    monkeypatch.setenv("CUSTOM_DEVICE_ROOT", str(tmp_path))
    for name in ("libmetax.so", "README"):
        (tmp_path / name).touch()
    metax_ops._register_custom_ops()
    assert loaded == [str(tmp_path / "libmetax.so")]


@pytest.mark.parametrize(("cards", "index"), [("9.0\n", "cu126"), ("8.6\n12.0\n", "cu129")])
def test_list_prints_the_whole_command_for_the_machines_cards(tmp_path, cards, index):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{cards}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    narrow = os.environ | {"COLUMNS": "60", "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    command = [sys.executable, "-m", "fd_backends", "list"]
    lines = subprocess.run(command, env=narrow, capture_output=True, text=True).stdout.splitlines()
    assert (
        "    pip install 'paddlepaddle-gpu>=3.3.0.dev0' "
        f"-i https://www.paddlepaddle.org.cn/packages/stable/{index}/"
    ) in lines


def test_blackwell_needs_its_own_build(monkeypatch, plugins, pretend):
    pretend("gpu-paddle", ("NVIDIA H100", 9), ("NVIDIA B200", 10))
    with pytest.raises(
        BackendUnavailableError, match=r"no kernels for NVIDIA B200; run: .*/cu129/$"
    ):
        choose_backend(plugins, "gpu-paddle")
    monkeypatch.setattr(paddle.version, "cuda", lambda: "12.9")
    assert choose_backend(plugins, "gpu-paddle")[1].devices == ("NVIDIA H100", "NVIDIA B200")


def test_metax_without_its_management_library_says_so_once(monkeypatch, start, caplog):
    monkeypatch.setattr(PaddleOps, "device_memory", lambda ops: 77)
    ops, _ = start("metax")
    with caplog.at_level(logging.WARNING):
        assert [ops.device_memory() for _ in range(2)] == [77, 77]
    assert len(caplog.messages) == 1 and "pymxsml is not installed" in caplog.text


def test_metax_emulation_refuses_a_paddle_that_is_already_imported(plugins):
    with pytest.raises(BackendUnavailableError, match="must start before Paddle is imported"):
        choose_backend(plugins, "metax", emulate=True)


@pytest.mark.parametrize(("device", "collectives"), [("metax_gpu:3", "xccl"), ("xpu:3", "bkcl")])
def test_ranks_ask_for_their_devices_own_collectives(monkeypatch, device, collectives):
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "trainer", "MASTER_PORT": "1"})
    monkeypatch.setattr(paddle.distributed, "init_parallel_env", lambda: None)
    monkeypatch.setattr(ranks.loopback_store, "connect", lambda rank: None)
    ranks.join(device, Rank(index=1, size=2, port=9))
    assert os.environ["PADDLE_DISTRI_BACKEND"] == collectives
    assert os.environ[f"FLAGS_selected_{device[:-2]}s"] == "3"
    assert (os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]) == ("127.0.0.1", "9")
