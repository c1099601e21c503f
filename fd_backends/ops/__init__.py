"""Portable `Ops` to subclass. Each loads its framework when it is first named.

Each framework has a folder. `portable` holds its `Ops` class, and the long algorithms, such as
attention and sampling, have a file each. Paddle's folder also has the kernels of its device builds.
The files beside this one hold the layouts and plans that need no framework.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fd_backends.ops.cache_layout import slot_shape, stored_slot_shape
from fd_backends.ops.host_memory import free_host_memory
from fd_backends.ops.packed_weights import PACKED_CODES, PackedWeight
from fd_backends.ops.paddle.backend import PaddleBackend
from fd_backends.support.host import physical_index, usable_cpus

if TYPE_CHECKING:
    from fd_backends.ops.numpy.portable import NumpyOps
    from fd_backends.ops.paddle.fused.attention.split_cache import Heads, SplitCache
    from fd_backends.ops.paddle.fused.attention.step_parts import StepPart
    from fd_backends.ops.paddle.fused.flash_ops import FlashPaddleOps
    from fd_backends.ops.paddle.fused.ops import FusedPaddleOps
    from fd_backends.ops.paddle.fused.weight_only.kernel import ScaleConvention, WeightOnlyKernel
    from fd_backends.ops.paddle.host_tensors import paddle_host_tensor
    from fd_backends.ops.paddle.portable.ops import PaddleOps
    from fd_backends.ops.torch.portable import TorchOps

__all__ = [
    "PACKED_CODES",
    "FlashPaddleOps",
    "FusedPaddleOps",
    "Heads",
    "NumpyOps",
    "PackedWeight",
    "PaddleBackend",
    "PaddleOps",
    "ScaleConvention",
    "SplitCache",
    "StepPart",
    "TorchOps",
    "WeightOnlyKernel",
    "free_host_memory",
    "paddle_host_tensor",
    "physical_index",
    "slot_shape",
    "stored_slot_shape",
    "usable_cpus",
]


def __getattr__(name: str) -> Any:
    modules = {
        "FlashPaddleOps": "paddle.fused.flash_ops",
        "FusedPaddleOps": "paddle.fused.ops",
        "Heads": "paddle.fused.attention.split_cache",
        "NumpyOps": "numpy.portable",
        "PaddleOps": "paddle.portable.ops",
        "ScaleConvention": "paddle.fused.weight_only.kernel",
        "SplitCache": "paddle.fused.attention.split_cache",
        "StepPart": "paddle.fused.attention.step_parts",
        "TorchOps": "torch.portable",
        "WeightOnlyKernel": "paddle.fused.weight_only.kernel",
        "paddle_host_tensor": "paddle.host_tensors",
    }
    if name not in modules:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{modules[name]}"), name)
