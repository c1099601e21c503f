"""GGUF's types of quantized weights, as far as an op must know them to find its way in a row."""

from __future__ import annotations

from types import MappingProxyType
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

GgufCodes: TypeAlias = Literal["q4_0", "q8_0", "q4_1", "q5_0", "q5_1", "q4_k", "q5_k", "q6_k"]


class GgufType(NamedTuple):
    """One group of weights, which GGUF calls a block."""

    size: int
    """How many weights it has."""
    num_bytes: int
    bits: int
    zero: int
    """The code of 0. The types with minimums have 0."""
    scale_at: int = 0
    """Where its float16 scale lies. That of the minimums comes next, if it has any."""

    def groups(self, stored: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """View the bytes of some rows as [rows, groups, num_bytes]."""
        return stored.reshape(len(stored), -1, self.num_bytes)

    def scales(self, stored: NDArray[np.uint8]) -> NDArray[Any]:
        """View some rows' float16 numbers as [rows, groups, 1], or with minimums [..., 2]."""
        first = self.scale_at // 2
        return self.groups(stored).view(np.float16)[..., first : first + (1 if self.zero else 2)]


GGUF_TYPES: Final = MappingProxyType(
    {
        "q4_0": GgufType(32, 18, bits=4, zero=8),
        "q8_0": GgufType(32, 34, bits=8, zero=128),
        "q4_1": GgufType(32, 20, bits=4, zero=0),
        "q5_0": GgufType(32, 22, bits=5, zero=16),
        "q5_1": GgufType(32, 24, bits=5, zero=0),
        "q4_k": GgufType(256, 144, bits=4, zero=0),
        "q5_k": GgufType(256, 176, bits=5, zero=0),
        "q6_k": GgufType(256, 210, bits=6, zero=32, scale_at=208),
    }
)
"""Each type, by its name as `QuantizedFormat.codes`."""


def dequantize_gguf(stored: NDArray[np.uint8], codes: str) -> NDArray[np.float32]:
    """Return the weights that some rows' bytes stand for. The `gguf` package defines them."""
    import gguf

    return np.asarray(gguf.dequantize(stored, gguf.GGMLQuantizationType[codes.upper()]))


def last_codes(groups: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """Unpack the 32 codes with which each group ends, to unsigned ones: [..., bytes] -> [..., 32].

    Of 4-bit codes, the first 16 are the low halves of their bytes. 8-bit ones are stored signed.
    """
    if bits == 8:
        return groups[..., -32:] ^ np.uint8(128)
    return np.concatenate([groups[..., -16:] & 15, groups[..., -16:] >> 4], axis=-1)
