"""Choosing a ptxas, the assembler that Triton calls, which does not miscompile for Hopper."""

from __future__ import annotations

import contextlib
import logging
from importlib import metadata
from typing import Any, Final

from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas, get_ptxas_version

from fd_backends.contract import BackendUnavailableError

logger = logging.getLogger(__name__)

_HOPPER: Final = 9
# Older releases can reuse the input registers of a matrix instruction that is still running.
_OLDEST_SOUND: Final = (13, 3)
_WHEEL: Final = "nvidia-cuda-nvcc"
# Triton 3.9 passes this against a fault of ptxas 13. Triton 3.6 was made for ptxas 12.
_WORKAROUND: Final = "--regAllocOptLevel=2"


def use_sound_ptxas(capability: tuple[int, int]) -> dict[str, str]:
    """Make Triton assemble this GPU's kernels with a sound ptxas. Returns options for each launch.

    A faulty one is replaced, for the whole process, by that of NVIDIA's wheel. Without the wheel,
    this raises `BackendUnavailableError`.
    """
    if capability[0] != _HOPPER:
        return {}
    arch = 10 * capability[0] + capability[1]
    # Triton has two copies. On Hopper, 3.6 uses the first, and 3.9 the second.
    for name in ("ptxas", "ptxas_blackwell"):
        if not _is_sound(used := get_ptxas(arch)) and getattr(knobs.nvidia, name) == used:
            setattr(knobs.nvidia, name, path := _replacement(used))
            logger.info("Triton now uses %s in place of ptxas %s", path, used.version)
    # This version is in the key of Triton's cache on disk, which may hold faulty kernels.
    get_ptxas_version.cache_clear()
    return {"ptx_options": " ".join(filter(None, (_WORKAROUND, knobs.nvidia.ptxas_options)))}


def _is_sound(ptxas: Any) -> bool:
    return tuple(map(int, ptxas.version.split("."))) >= _OLDEST_SOUND


def _replacement(faulty: Any) -> str:
    """Return the path of a sound ptxas from any copy of the wheel on `sys.path`."""
    files = (file for wheel in metadata.distributions(name=_WHEEL) for file in wheel.files or ())
    for path in (str(file.locate()) for file in files if file.name == "ptxas"):
        with contextlib.suppress(OSError):
            if (ptxas := knobs.NvidiaTool.from_path(path)) and _is_sound(ptxas):
                return path
    oldest = ".".join(map(str, _OLDEST_SOUND))
    raise BackendUnavailableError(
        f"Triton uses ptxas {faulty.version} ({faulty.path}), and on Hopper GPUs a ptxas older "
        f"than {oldest} miscompiles attention and the quantized products; "
        f"run: pip install '{_WHEEL}>={oldest}'"
    )
