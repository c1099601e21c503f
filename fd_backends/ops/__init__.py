"""Portable `Ops` to subclass. Each loads its framework when it is first named."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fd_backends.contract.host import free_host_memory, physical_index, usable_cpus
from fd_backends.ops.paddle.backend import PaddleBackend

if TYPE_CHECKING:
    from fd_backends.ops.numpy_ops import NumpyOps
    from fd_backends.ops.paddle.fused import FusedPaddleOps
    from fd_backends.ops.paddle.portable import PaddleOps
    from fd_backends.ops.torch_ops import TorchOps

__all__ = [
    "FusedPaddleOps",
    "NumpyOps",
    "PaddleBackend",
    "PaddleOps",
    "TorchOps",
    "free_host_memory",
    "physical_index",
    "usable_cpus",
]


def __getattr__(name: str) -> Any:
    modules = {
        "FusedPaddleOps": "paddle.fused",
        "NumpyOps": "numpy_ops",
        "PaddleOps": "paddle.portable",
        "TorchOps": "torch_ops",
    }
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)
