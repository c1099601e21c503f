"""Building the simulated `metax_gpu` device against the installed Paddle, and loading it."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from fd_backends.contract import BackendUnavailableError


def load_simulated_device() -> None:
    """Build the simulated device, and import Paddle with it.

    Paddle looks for custom devices only when it is imported, so this must come first.
    """
    if paddle := sys.modules.get("paddle"):
        if not paddle.is_compiled_with_custom_device("metax_gpu") or (
            "Simulated" not in paddle.device.get_device_properties("metax_gpu:0").name
        ):
            raise BackendUnavailableError("its emulation must start before Paddle is imported")
        return
    if not (spec := importlib.util.find_spec("paddle")) or not spec.origin:
        raise ImportError("it is not installed")
    with tempfile.TemporaryDirectory() as folder:
        _build(Path(spec.origin).with_name("include"), Path(folder, "libsimulated_metax.so"))
        paddle = _import_paddle(custom_device_root=folder)
    # A strided view needs a kernel on its own device to become contiguous again.
    paddle.set_flags({"FLAGS_use_stride_kernel": False})


def _import_paddle(custom_device_root: str) -> ModuleType:
    """The environment is restored, since child processes must not inherit the temporary folder."""
    environment = os.environ.copy()
    os.environ["CUSTOM_DEVICE_ROOT"] = custom_device_root
    try:
        return importlib.import_module("paddle")
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)


def _build(headers: Path, library: Path) -> None:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = ["-std=c++17", "-O1", "-shared", "-fPIC", f"-I{headers}", f"-I{headers}/third_party"]
    command = [*compiler, *flags, str(Path(__file__).with_name("simulated_device.cpp"))]
    try:
        subprocess.run([*command, "-o", library], check=True, capture_output=True, text=True)
    except FileNotFoundError:
        raise BackendUnavailableError(f"its emulation needs the compiler {compiler[0]}") from None
    except subprocess.CalledProcessError as error:
        cause = f"the simulated device does not compile: {error.stderr[-600:]}"
        raise BackendUnavailableError(cause) from None
