"""Warning of a ptxas, the assembler that Triton calls, which may miscompile attention on Hopper."""

from __future__ import annotations

import logging
from typing import Final

from triton.backends.nvidia.compiler import get_ptxas

logger = logging.getLogger(__name__)

_HOPPER: Final = 9
# Older releases can reuse the input registers of a matrix instruction that is still running.
_OLDEST_SAFE: Final = (13, 3)


def warn_of_old_ptxas(capability: tuple[int, int]) -> None:
    """Log a warning if Triton would assemble kernels for this GPU with an affected ptxas."""
    if capability[0] != _HOPPER:
        return
    ptxas = get_ptxas(10 * capability[0] + capability[1])
    if tuple(map(int, ptxas.version.split("."))) >= _OLDEST_SAFE:
        return
    # Triton has two copies. On Hopper, 3.6 uses the one for Ampere, and 3.9 the one for Blackwell.
    variable = "TRITON_PTXAS_PATH" if ptxas == get_ptxas(80) else "TRITON_PTXAS_BLACKWELL_PATH"
    logger.warning(
        "Triton uses ptxas %s (%s). On Hopper GPUs, a ptxas older than %d.%d can miscompile "
        "attention, which then gives wrong values or an illegal memory access. Install Triton 3.9 "
        "or later, or set %s to a newer ptxas.",
        ptxas.version,
        ptxas.path,
        *_OLDEST_SAFE,
        variable,
    )
