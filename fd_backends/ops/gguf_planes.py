"""Taking GGUF's groups apart, so that one formula dequantizes every type.

A weight is `(code - zero) * (scale * sub_scale) - minimum * sub_minimum`. A type may lack any of
the last three. All products but Q6_K's last are exact in float32.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import GGUF_TYPES
from fd_backends.contract.gguf_types import last_codes

Bytes = NDArray[np.uint8]


def split_into_planes(stored: Bytes, codes: str) -> dict[str, NDArray[Any]]:
    """Return the fields of a `PackedWeight` for some rows. Their `codes` are one to a byte."""
    kind = GGUF_TYPES[codes]
    groups, scales = kind.groups(stored), kind.scales(stored)
    planes = {"scales": scales[..., 0]}
    if kind.size == 32:
        planes["codes"] = last_codes(groups, 8 if kind.bits == 8 else 4)
        if kind.bits == 5:
            planes["high_bits"] = groups[..., -20:-16]
        if not kind.zero:  # These types add theirs.
            planes["minimums"] = -scales[..., 1]
    elif kind.bits == 6:
        planes["codes"] = _fields(groups[..., :128], run=64, bits=4)
        planes["high_bits"] = _joined(_fields(groups[..., 128:192], run=32, bits=2), bits=2)
        planes["sub_scales"] = groups[..., 192:208].view(np.int8)
    else:
        planes["codes"] = _fields(groups[..., -128:], run=32, bits=4)
        if kind.bits == 5:
            planes["high_bits"] = _joined(_fields(groups[..., 16:48], run=32, bits=1), bits=1)
        planes["minimums"] = scales[..., 1]
        planes["sub_scales"] = _six_bits(groups[..., 4:8], groups[..., 12:16] & 15)
        planes["sub_minimums"] = _six_bits(groups[..., 8:12], groups[..., 12:16] >> 4)
    return {name: plane.reshape(len(stored), -1) for name, plane in planes.items()}


def _fields(packed: Bytes, *, run: int, bits: int) -> Bytes:
    """Each run of bytes holds so many values in its lowest bits, the next ones above, and so on."""
    runs = packed.reshape(len(packed), -1, run)
    return np.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=2)


def _joined(fields: Bytes, *, bits: int) -> Bytes:
    """Put consecutive fields into each byte, the first in its lowest bits."""
    each = fields.reshape(len(fields), -1, 8 // bits)
    joined = each[..., 0].copy()
    for number in range(1, 8 // bits):
        joined |= each[..., number] << number * bits
    return joined


def _six_bits(first: Bytes, low_bits_of_last: NDArray[Any]) -> NDArray[np.int8]:
    """A group's eight factors. The last four have their top bits above the first four."""
    return np.concatenate([first & 63, low_bits_of_last | first >> 6 << 4], axis=-1).view(np.int8)
