"""What the stand-ins share: a tensor's values on the host, rounding, and the check of a rule."""

from __future__ import annotations

import ctypes
import math
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Tensor
from fd_backends.ops.paddle.host_tensors import paddle_host_tensor


def require(holds: object, rule: str) -> None:
    """Raise unless one of a kernel's rules holds."""
    if not holds:
        raise ValueError(f"the emulated kernel's rule is broken: {rule}")


def type_of(tensor: Tensor) -> np.dtype[Any]:
    """Return a tensor's type as NumPy's."""
    return np.dtype(str(tensor.dtype).removeprefix("paddle."))


def rounded(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Round values to a 16-bit type, and keep them in their own. A wider type changes nothing."""
    return values if dtype.itemsize > 2 else values.astype(dtype).astype(values.dtype)


def to_host(tensor: Tensor) -> NDArray[Any]:
    """Return a tensor's values.

    On the CPU they are its own memory, which a kernel may also write.
    """
    dtype = type_of(tensor)
    size = math.prod(shape := tuple(tensor.shape))  # `Tensor.size` is many times slower.
    if not (tensor.place.is_cpu_place() and tensor.is_contiguous() and size):
        return np.asarray(tensor.numpy()).view(dtype)  # Paddle hands bfloat16 over as integers.
    memory = (ctypes.c_byte * (size * dtype.itemsize)).from_address(tensor.data_ptr())
    vars(memory)["owner"] = tensor  # The array must keep the tensor alive.
    return np.frombuffer(memoryview(memory), dtype).reshape(shape)


def like(tensor: Tensor, array: NDArray[Any]) -> Tensor:
    """Return the array, rounded to the tensor's type and put on its device."""
    own = array.astype(type_of(tensor))
    made = paddle_host_tensor(own.view(np.uint16) if own.dtype == ml_dtypes.bfloat16 else own)
    return made if tensor.place.is_cpu_place() else made._copy_to(tensor.place, True)
