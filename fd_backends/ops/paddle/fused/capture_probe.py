"""Finding out whether a device can capture a graph at all, and whether one holds a certain product.

If a capture fails as it begins, as it does on a plugin without graph hooks, Paddle stays in its
capturing state and every later allocation raises. So a custom device is tried in another process.
"""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Callable
from typing import Any, Final

import numpy as np
import paddle
from paddle.device.cuda import graphs

from fd_backends.contract import Tensor
from fd_backends.ops.paddle.fused.calls import ChipCalls
from fd_backends.support.host import python_command

_SECONDS: Final = 120
_SIDE: Final = 128


@functools.cache
def why_no_capture(device: str, *product: str) -> str:
    """Return why capturing a graph fails on the device, or "" if it works.

    `product` has the arguments of `_weight_only_product`, if the graph is to hold that. The first
    call takes a few seconds.
    """
    command = [*python_command(__name__), device, *product]
    try:
        run = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS)
    except subprocess.TimeoutExpired:
        return f"a trial capture did not end within {_SECONDS} s"
    if run.returncode == 0:
        return ""
    said = " ".join(run.stderr.split())[-200:]
    return f"a trial capture ended with status {run.returncode}: {said}"


def why_product_is_not_captured(place: Any, dtype: str, codes: str, group_size: int) -> str:
    """Return why a graph does not replay `weight_only_linear` on the current device, or ""."""
    if isinstance(place, paddle.CustomPlace):
        return why_no_capture(paddle.get_device(), dtype, codes, str(group_size))
    try:
        _try_capture(place, dtype, _weight_only_product(dtype, codes, str(group_size)))
    except Exception as error:  # Paddle reports a failed capture with many kinds of exception.
        return f"a trial capture raised {type(error).__name__}: {' '.join(str(error).split()):.200}"
    return ""


def _weight_only_product(dtype: str, codes: str, group_size: str) -> Callable[[Tensor], Tensor]:
    """Any layout reads these bytes as one code throughout, which is not that of 0."""
    size, bits = int(group_size), int(codes[-1])
    weight = paddle.to_tensor(np.full((_SIDE * bits // 8, _SIDE), 0x11, np.int8))
    scales = paddle.ones([_SIDE] if size < 0 else [_SIDE // size, _SIDE], dtype)
    return lambda x: ChipCalls().weight_only_linear(
        x, weight, weight_scale=scales, weight_dtype=codes, arch=None, group_size=size
    )


def _try_capture(place: Any, dtype: str, function: Callable[[Tensor], Tensor]) -> None:
    """Raise unless a replay on new values gives what a plain call gives."""
    x, other = paddle.zeros([4, _SIDE], dtype), paddle.ones([4, _SIDE], dtype)
    expected = function(other).astype("float32").numpy()
    graph = graphs.CUDAGraph(place, pool_id=graphs.CoreCUDAGraph.gen_new_memory_pool_id())
    graph.capture_begin()
    try:
        result = function(x)
    finally:
        graph.capture_end()
    x.copy_(other, False)
    graph.replay()
    actual = result.astype("float32").numpy()
    graph.reset()
    if not np.array_equal(actual, expected):
        raise RuntimeError("the replay gave other values than a plain call")


def _main(device: str, *product: str) -> None:
    place = paddle.set_device(device)
    if not graphs.is_cuda_graph_supported():
        graphs.CUDAGraph(place)  # It raises, and says why.
    if product:
        _try_capture(place, product[0], _weight_only_product(*product))
    else:
        _try_capture(place, "float32", lambda x: x + x)


if __name__ == "__main__":
    _main(*sys.argv[1:])
