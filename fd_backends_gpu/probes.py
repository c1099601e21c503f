"""Finding NVIDIA GPUs. ROCm, MetaX, Kunlunxin and ZLUDA all answer to the name `cuda` too."""

from __future__ import annotations

import ctypes
import importlib.util
import re
from typing import Final

from fd_backends.contract import Probe

INSTALL: Final = "pip install 'fd-backends[gpu]'"
_REINSTALL: Final = f"pip uninstall torch && {INSTALL}"
NEEDED: Final = "it needs an NVIDIA GPU of compute capability 8.0 or more"
_OLDEST: Final = (8, 0)  # The first with bfloat16 matrix instructions.


def has_driver() -> bool:
    """Loading the driver's library is quick, and initialises nothing."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def is_nvidia(device_name: str) -> bool:
    return bool(re.match(r"(NVIDIA|Tesla|Quadro|GRID) (?!.*ZLUDA)", device_name))


def is_usable(device_name: str, capability: tuple[int, int]) -> bool:
    return is_nvidia(device_name) and capability >= _OLDEST


def usable_devices() -> list[int]:
    """torch's indices of the devices that `probe_torch` lists."""
    import torch

    return [
        index
        for index in range(torch.cuda.device_count())
        if is_usable(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
    ]


def probe_torch() -> Probe:
    if not has_driver():
        reason = "no NVIDIA driver is installed (libcuda.so.1 does not load)"
        return Probe(reason=reason, remedy=f"install the driver, then: {INSTALL}", no_chip=True)
    import torch

    if torch.version.hip or "metax" in torch.__version__:
        reason = f"torch {torch.__version__} is another vendor's build"
        return Probe(reason=reason, remedy=_REINSTALL, no_chip=True)
    if torch.version.cuda is None:
        return Probe(reason=f"torch {torch.__version__} is built without CUDA", remedy=_REINSTALL)
    if not torch.cuda.is_available():
        return Probe(
            reason=f"torch's CUDA {torch.version.cuda} finds no device",
            remedy="check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows that version or later",
        )
    if not (usable := usable_devices()):
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return Probe(
            reason=f"{NEEDED}, and found {names}",
            no_chip=not any(map(is_nvidia, names)),
        )
    if importlib.util.find_spec("triton") is None:
        return Probe(reason="Triton is not installed", remedy=INSTALL)
    return Probe(devices=tuple(torch.cuda.get_device_name(index) for index in usable))
