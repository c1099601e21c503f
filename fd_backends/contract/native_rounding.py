"""Rounding weights with the `cpu` backend's kernel, for every backend on a host where it is built.

It gives the bits of `rounding.round_weights` many times faster. Only the compiled module is loaded,
and nothing of that backend's package.
"""

from __future__ import annotations

import functools
import importlib
import logging
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import rounding
from fd_backends.contract.quantization import QuantizedFormat, QuantizedRows
from fd_backends.support.host import usable_cpus

logger = logging.getLogger(__name__)

_MODULE: Final = "_fd_backends_cpu"
_TYPES: Final = ("float32", "float16", "bfloat16")


def round_on_native_device(
    device: Any, values: NDArray[Any], format: QuantizedFormat
) -> QuantizedRows:
    """Do the work of `Ops.round_weights` on a `Device` of the compiled module."""
    native, search = importlib.import_module(_MODULE), rounding.ScaleSearch.of(format)
    (rows, inputs), size = values.shape, format.group_size
    scales = np.empty((rows, -(-inputs // size)), "bfloat16")
    codes = np.empty((rows, scales.shape[1] * size), np.uint8)
    device.round_weights(
        native.Rounding(size, format.zero, format.short_scales, *search),
        np.ascontiguousarray(values).view(np.uint8),
        native.Format[values.dtype.name],
        inputs,
        codes,
        scales.view(np.uint16),
    )
    return QuantizedRows(codes, scales)


def round_quickly(values: NDArray[Any], format: QuantizedFormat) -> QuantizedRows:
    """Round natively if that is possible here, and otherwise in NumPy."""
    if values.dtype.name not in _TYPES or (variant := _right_variant()) is None:
        return rounding.round_weights(values, format)
    device = importlib.import_module(_MODULE).Device(variant, usable_cpus())
    return round_on_native_device(device, values, format)


@functools.cache
def _right_variant() -> str | None:
    """The widest instruction set whose kernel gives the definition's bits on this processor."""
    try:
        native = importlib.import_module(_MODULE)
    except ImportError as error:
        logger.warning("weights are rounded in NumPy, which is slow: %s", error)
        return None
    values = np.random.default_rng(0).standard_normal((3, 600), np.float32)
    format = QuantizedFormat(codes="int4", group_size=32, short_scales=True)
    expected = rounding.round_weights(values, format).dequantize(format)
    for variant in native.variants():
        actual = round_on_native_device(native.Device(variant, 1), values, format)
        if np.array_equal(actual.dequantize(format), expected):
            return str(variant)
    logger.warning("weights are rounded in NumPy, which is slow: the native kernel disagrees")
    return None
