"""Finding NVIDIA GPUs. ROCm, MetaX, Kunlunxin and ZLUDA all answer to the name `cuda` too."""

from __future__ import annotations

import ctypes
import importlib.util
import re
import subprocess
from typing import Final

from fd_backends.contract import Probe

INSTALL: Final = "pip install '.[gpu]'  # In a clone of fd-backends."
_REINSTALL: Final = f"pip uninstall torch && {INSTALL}"
NEEDED: Final = "it needs an NVIDIA GPU of compute capability 8.0 or more"
_OLDEST: Final = (8, 0)  # The first with bfloat16 matrix instructions.
_BLACKWELL: Final = (10, 0)


def has_driver() -> bool:
    """Tell whether NVIDIA's driver is installed. This is quick, and initialises nothing."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def newest_capability() -> tuple[int, int]:
    """Return the highest compute capability among the cards, known without any framework."""
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        said = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):  # There is no driver yet, so no card is known.
        return _OLDEST
    found = re.findall(r"^(\d+)\.(\d+)$", said, re.MULTILINE)
    return max(((int(major), int(minor)) for major, minor in found), default=_OLDEST)


def cuda_for(capability: tuple[int, int]) -> tuple[int, int]:
    """Return the oldest CUDA whose build of Paddle runs on such a card."""
    return (12, 9) if capability >= _BLACKWELL else (11, 0)


def install_paddle(capability: tuple[int, int]) -> str:
    """Return the command that installs the build of Paddle for such a card."""
    index = "cu129" if capability >= _BLACKWELL else "cu126"
    return (
        "pip install 'paddlepaddle-gpu>=3.3.0.dev0' "
        f"-i https://www.paddlepaddle.org.cn/packages/stable/{index}/"
    )


def is_nvidia(device_name: str) -> bool:
    """Tell by its name whether a device that answers to `cuda` is really NVIDIA's."""
    return bool(re.match(r"(NVIDIA|Tesla|Quadro|GRID) (?!.*ZLUDA)", device_name))


def is_usable(device_name: str, capability: tuple[int, int]) -> bool:
    """Tell whether a device is an NVIDIA GPU that is new enough for the backends."""
    return is_nvidia(device_name) and capability >= _OLDEST


def usable_devices() -> list[int]:
    """Return torch's indices of the devices that `probe_torch` lists."""
    import torch

    return [
        index
        for index in range(torch.cuda.device_count())
        if is_usable(torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
    ]


def probe_torch() -> Probe:
    """List the GPUs that the `gpu` backend can use, or say why there are none."""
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
