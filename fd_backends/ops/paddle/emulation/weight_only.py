"""Stand-ins for the three chips' `weight_only_linear`. None shares code with our own layouts."""

from __future__ import annotations

from typing import Any, Final, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import Floats, Tensor
from fd_backends.ops.paddle.emulation.tensors import like, require, rounded, to_host, type_of

_WEIGHTS_AT_ONCE: Final = 1 << 19


class Call(NamedTuple):
    """The arguments of one product, which has no bias."""

    x: Tensor
    weight: Tensor
    scale: Tensor
    weight_dtype: str
    arch: int | None
    group_size: int


def _sides(call: Call) -> tuple[int, int]:
    """Check what Paddle's `WeightOnlyLinearInferMeta` checks, and return the outputs and inputs."""
    (stored_rows, inputs), outputs = call.weight.shape, call.scale.shape[-1]
    require(call.weight_dtype in ("int8", "int4"), "codes are int8 or int4")
    require(call.weight.dtype == paddle.int8, "codes are stored as int8")
    require(call.group_size in (-1, 64, 128), "a group is a row, or 64 or 128 inputs")
    require(call.x.shape[1:] == [inputs], "x is a matrix with the weight's inputs")
    require(stored_rows * 8 == outputs * int(call.weight_dtype[-1]), "each output has its scales")
    require(stored_rows % 16 == inputs % 16 == 0, "the codes' sides are multiples of 16")
    groups = [] if call.group_size == -1 else [-(-inputs // call.group_size)]
    require(call.scale.shape == [*groups, outputs], "scales are [groups, out] or [out]")
    return outputs, inputs


def _nibbles(stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([stored & 15, stored >> 4], axis=-1)


def _product_of_rounded_weights(call: Call, codes: NDArray[np.int8]) -> Tensor:
    """Round each code times its scale to x's type, sum in float32, and round the result.

    So does CUTLASS in Paddle's `mma_tensorop_dequantizer.h`. Its last group may be short, since
    `dp_mma_multistage_finegrained.h` takes the next scale after each `group_size` inputs.
    """
    require(call.scale.dtype == call.x.dtype, "the scales are read in x's type")
    outputs, inputs = codes.shape
    require(outputs * inputs < 2**31, "the number of weights fits int32")
    x, scales = to_host(call.x).astype(np.float32), to_host(call.scale).astype(np.float32)
    scales, step = scales.reshape(-1, outputs).T, max(1, _WEIGHTS_AT_ONCE // inputs)
    if call.group_size > 0 and inputs % call.group_size:
        codes = np.pad(codes, ((0, 0), (0, -inputs % call.group_size)))
    parts: list[Floats] = []
    for rows in (slice(first, first + step) for first in range(0, outputs, step)):
        weights = codes[rows].reshape(*scales[rows].shape, -1) * scales[rows, :, None]
        weights = rounded(weights, type_of(call.x)).reshape(len(weights), -1)
        parts.append(x @ weights[:, :inputs].T)
    return like(call.x, np.concatenate(parts, axis=1))


def on_nvidia(call: Call) -> Tensor:
    """Follow Paddle's `phi/kernels/gpu/weight_only_linear_kernel.cu`.

    The layout is the one that `WeightLayoutDetails`, `WeightOnlyConverter` and
    `WeightPostProcessor` undo in `phi/kernels/funcs/weight_only_gemv.cu`.
    `arch` only chooses between that kernel and CUTLASS. CUTLASS reads the layout of the card that
    it runs on, which is taken to be SM 80 or later.
    """
    outputs, inputs = _sides(call)
    require(call.arch in (None, 70, 75, 80, 86, 89, 90, 100), "a known architecture")
    require(inputs % 64 == outputs % 64 == 0, "CUTLASS takes whole tiles")
    is_gemv = call.x.shape[0] <= 3 and call.arch != 70
    require(
        not is_gemv or type_of(call.x).itemsize > 2,
        "the path for up to three rows, whose threads sum in 16 bits, is not emulated",
    )
    stored: NDArray[Any] = to_host(call.weight).view(np.uint8)
    if call.weight_dtype == "int8":
        place = np.arange(16)
        thread, interleave, zero = place // 8 + place % 8 * 2, 2, 128
    else:
        place = np.arange(32)
        converted = place // 8 * 2 + place % 8 // 2 * 8 + place % 2
        thread = converted // 8 * 8 + converted % 8 // 2 + converted % 2 * 4
        stored, interleave, zero = _nibbles(stored), 4, 8
    in_order = np.take(stored.reshape(-1, len(thread)), thread, axis=1) - np.uint8(zero)
    runs = in_order.view(np.int8).reshape(outputs // interleave, inputs // 64, interleave, 64)
    return _product_of_rounded_weights(call, runs.swapaxes(1, 2).reshape(outputs, inputs))


def on_metax(call: Call) -> Tensor:
    """Follow PaddleCustomDevice's `metax_gpu/kernels/metax_kernel/weight_only_linear_kernel.cu`.

    It hands a column-major matrix to a closed library, whose rounding is taken to be CUTLASS's.
    Its int4 branch launches on the default stream, which the tests' graphs emulate.
    """
    outputs, inputs = _sides(call)
    require(call.x.dtype != paddle.float16, "x is read as bfloat16")
    codes = to_host(call.weight)
    if call.weight_dtype == "int4":
        codes = (_nibbles(codes.view(np.uint8)) << 4).view(np.int8) >> 4
    return _product_of_rounded_weights(call, codes.reshape(outputs, inputs))


def on_xpu(call: Call) -> Tensor:
    """Follow Paddle's `phi/kernels/xpu/weight_only_linear_kernel.cc`.

    It multiplies the codes in float32, and scales each output afterwards. The closed library is
    taken to read a scale as the row's largest weight, which is what FastDeploy's
    `quant2d_per_channel.cpp` makes for it. No source shows a negative one, so that is refused.
    """
    outputs, inputs = _sides(call)
    require(call.weight_dtype == "int8", "it throws for int4")
    require(call.group_size == -1, "it reads one scale for each output")
    require(call.scale.dtype in (paddle.float32, call.x.dtype), "scales are float32, or as x")
    largest = to_host(call.scale).astype(np.float32)
    require((largest >= 0).all(), "a largest weight is not negative")
    x, codes = to_host(call.x).astype(np.float32), to_host(call.weight)
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    parts = [x @ codes[row : row + step].astype(np.float32).T for row in range(0, outputs, step)]
    return like(call.x, np.concatenate(parts, axis=1) * (largest / 127))
