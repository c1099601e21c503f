"""Making a Paddle tensor in host memory, as every step does several times."""

from __future__ import annotations

from typing import Any

import paddle
from numpy.typing import NDArray

from fd_backends.contract import Tensor


def paddle_host_tensor(array: NDArray[Any]) -> Tensor:
    """Copy an array into a new Paddle tensor on the host. Paddle takes uint16 for bfloat16.

    In Paddle 3.3, `to_tensor` leaks about 100 bytes a call, which is gigabytes in a server's day.
    """
    tensor = paddle.empty([0], "int32")
    tensor.get_tensor().set(array, paddle.CPUPlace())
    return tensor
