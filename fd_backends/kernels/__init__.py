"""Kernels with limits: declare a kernel once, and get its dispatch, self-test, fallback and counts.

docs/contract.md describes them. They work on a subclass of any `Ops`, in any framework.
"""

from fd_backends.kernels.declaration import kernel
from fd_backends.kernels.limits import Limits, StepFacts
from fd_backends.kernels.table import KernelTable, KernelUsage, kernels_of

__all__ = ["KernelTable", "KernelUsage", "Limits", "StepFacts", "kernel", "kernels_of"]
