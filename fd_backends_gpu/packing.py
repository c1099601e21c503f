"""Several int32 and float32 arrays in one buffer, so that one copy moves them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def room(size: int) -> int:
    """Round a number of 4-byte values up, so that the next array is aligned to 16 bytes.

    Triton compiles a kernel again for a pointer that is not aligned so.
    """
    return -(-size // 4) * 4


def pack(arrays: Sequence[NDArray[Any]], *, pinned: bool) -> Tensor:
    """Copy the arrays into one new int32 buffer on the host.

    A pinned buffer may be dropped early: torch reuses it only once the copies that read it have
    ended.
    """
    size = sum(room(array.size) for array in arrays)
    packed = torch.empty(size, dtype=torch.int32, device="cpu", pin_memory=pinned)
    words, at = packed.numpy(), 0
    for array in arrays:
        words[at : at + array.size] = array.reshape(-1).view(np.int32)
        at += room(array.size)
    return packed


def unpack(packed: Tensor, arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    """Return views of `packed`, or of a copy of it, in the arrays' shapes and types."""
    tensors, at = [], 0
    for array in arrays:
        tensor = packed[at : at + array.size]
        if array.dtype == np.float32:
            tensor = tensor.view(torch.float32)
        tensors.append(tensor if array.ndim == 1 else tensor.view(array.shape))
        at += room(array.size)
    return tensors
