"""Kernels with limits: declare a kernel once, and get its dispatch, self-test, fallback and counts.

docs/contract.md describes them. They work on a subclass of any `Ops`, in any framework.
"""

from fd_backends.kernels.declaration import kernel
from fd_backends.kernels.limits import Limits, StepFacts, WeightFacts
from fd_backends.kernels.precision import LowerPrecision
from fd_backends.kernels.table import KernelTable, KernelUsage, kernels_of

__all__ = [
    "KernelTable",
    "KernelUsage",
    "Limits",
    "LowerPrecision",
    "StepFacts",
    "WeightFacts",
    "kernel",
    "kernels_of",
]
