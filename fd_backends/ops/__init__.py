"""Portable `Ops` to subclass. Each loads its framework when it is first named.

Each framework has a folder with the same layout: `portable.py` holds its `Ops` class, and
`attention.py` and `sampling.py` hold the two long algorithms. Where the framework can run on
several devices, `ranks.py` connects their processes.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fd_backends.ops.host_memory import free_host_memory
from fd_backends.ops.packed_weights import PackedWeight
from fd_backends.ops.paddle.backend import PaddleBackend
from fd_backends.support.host import physical_index, usable_cpus

if TYPE_CHECKING:
    from fd_backends.ops.numpy.portable import NumpyOps
    from fd_backends.ops.paddle.flash import FlashPaddleOps
    from fd_backends.ops.paddle.fused import FusedPaddleOps
    from fd_backends.ops.paddle.host_tensors import paddle_host_tensor
    from fd_backends.ops.paddle.portable import PaddleOps
    from fd_backends.ops.paddle.split_cache import Heads, SplitCache
    from fd_backends.ops.paddle.step_parts import StepPart
    from fd_backends.ops.paddle.weight_only import WeightOnlyKernel
    from fd_backends.ops.torch.portable import TorchOps

__all__ = [
    "FlashPaddleOps",
    "FusedPaddleOps",
    "Heads",
    "NumpyOps",
    "PackedWeight",
    "PaddleBackend",
    "PaddleOps",
    "SplitCache",
    "StepPart",
    "TorchOps",
    "WeightOnlyKernel",
    "free_host_memory",
    "paddle_host_tensor",
    "physical_index",
    "usable_cpus",
]


def __getattr__(name: str) -> Any:
    modules = {
        "FlashPaddleOps": "paddle.flash",
        "FusedPaddleOps": "paddle.fused",
        "Heads": "paddle.split_cache",
        "NumpyOps": "numpy.portable",
        "PaddleOps": "paddle.portable",
        "SplitCache": "paddle.split_cache",
        "StepPart": "paddle.step_parts",
        "TorchOps": "torch.portable",
        "WeightOnlyKernel": "paddle.weight_only",
        "paddle_host_tensor": "paddle.host_tensors",
    }
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)
