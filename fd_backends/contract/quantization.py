"""The one description of a quantized weight, whatever checkpoint or mode it comes from."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract.arrays import Floats, Ints
from fd_backends.contract.gguf_types import GGUF_TYPES, GgufCodes, dequantize_gguf, last_codes
from fd_backends.contract.weights import WeightSource

QuantizationMode: TypeAlias = Literal["wint8", "wint4", "w8a8", "w4a8"]
"""The ways in which float weights can be rounded while they load."""

QUANTIZATION_BLOCK: Final = 32
"""Every group is a multiple of this many columns, and activations are rounded in such blocks."""

_FP8_VALUES: Final = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_FP4_SIZES: Final = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FLOAT_VALUES: Final[Mapping[str, Floats]] = {
    "fp8": _FP8_VALUES,
    "mxfp4": np.resize([_FP4_SIZES, -_FP4_SIZES], 256),
}


@dataclass(frozen=True, kw_only=True, slots=True)
class QuantizedFormat:
    """How a matrix is quantized. Each weight is `(code - zero point) * scale`.

    Consecutive columns form groups. Each row has a scale, and perhaps a zero point, for each group.
    """

    codes: Literal["int4", "int8", "fp8", "mxfp4", GgufCodes]
    """Integer codes are unsigned. An "fp8" code is the bits of an E4M3 number, and never NaN.
    An "mxfp4" code is those of an E2M1 number. That format is opt-in: an op gets it only if
    `load_quantized` and the op are marked with `honours("mxfp4")`, and otherwise int8 codes.

    GGUF's types, such as "q4_k", are opt-in in the same way, each under its name. They come as the
    file's own bytes, and have the formula, groups and float16 scales that GGUF gives them."""
    group_size: int
    scale_format: Literal["float32", "float16", "bfloat16", "float8_e8m0fnu"] = "bfloat16"
    """The type that holds the scales exactly. A scale may be negative. The last type is MXFP4's: a
    byte b stands for 2 ** (b - 127), and a backend may take the byte 0 for 0."""
    has_zeros: bool = False
    """Whether groups have zero points of their own. Otherwise all have `zero`."""
    short_scales: bool = False
    """A promise that lets a backend keep each scale in one byte: it is a bfloat16 with four bits
    of mantissa, and its exponent is at most 7 below the highest in its row."""
    int8_activations: bool = False
    """Whether a product first rounds x, in blocks of 32 columns. With `peak` as a block's largest
    magnitude, or 1e-30 if that is more, x becomes `rint(x * (127 / peak)) * (peak / 127)`. It is
    set only for a backend that declares `Feature.INT8_ACTIVATIONS`. It comes with zero points only
    for int4 codes, and only to ops that are marked with `honours("int8_with_zeros")`."""

    def __post_init__(self) -> None:
        is_mxfp4 = self.codes == "mxfp4"
        if is_mxfp4 != (self.scale_format == "float8_e8m0fnu") or (is_mxfp4 and self.has_zeros):
            raise ValueError(f"only mxfp4 has float8_e8m0fnu scales, and no zero points: {self}")
        if (kind := GGUF_TYPES.get(self.codes)) and (
            (self.group_size, self.scale_format) != (kind.size, "float16") or self.has_zeros
        ):
            raise ValueError(f"make the format of a GGUF type with `of_gguf`: {self}")

    @classmethod
    def of_gguf(cls, codes: Any) -> QuantizedFormat:
        """Return the format of one of `GGUF_TYPES`."""
        return cls(codes=codes, group_size=GGUF_TYPES[codes].size, scale_format="float16")

    @property
    def is_gguf(self) -> bool:
        """Whether its codes are one of `GGUF_TYPES`."""
        return self.codes in GGUF_TYPES

    @property
    def allows_int8_activations(self) -> bool:
        """Whether `int8_activations` may be set."""
        return self.codes != "fp8" and not (self.has_zeros and self.bits == 8)

    @property
    def bits(self) -> int:
        """The width of one code."""
        if self.is_gguf:
            return GGUF_TYPES[self.codes].bits
        return 4 if self.codes in ("int4", "mxfp4") else 8

    @property
    def zero(self) -> int:
        """The usual zero point: 8, 128, or 0 for float codes."""
        if self.is_gguf:
            return GGUF_TYPES[self.codes].zero
        return 0 if self.codes in _FLOAT_VALUES else 1 << (self.bits - 1)

    def code_values(self) -> Floats:
        """Return the number that each of the 256 values of a byte stands for, as a code."""
        return _FLOAT_VALUES.get(self.codes, np.arange(256, dtype=np.float32))


MXFP4: Final = QuantizedFormat(codes="mxfp4", group_size=32, scale_format="float8_e8m0fnu")
"""The format of gpt-oss's experts, at 4.25 bits a weight."""


class QuantizedRows(NamedTuple):
    """Some rows of a quantized matrix, on the host."""

    codes: NDArray[np.uint8]
    """[rows, groups * group_size], one code to a byte. For a GGUF type, the rows' stored bytes."""
    scales: NDArray[Any]
    """[rows, groups], in the `scale_format`. For a GGUF type, a view of those within `codes`."""
    zeros: NDArray[np.uint8] | None = None
    """[rows, groups], if the format has zero points."""

    @classmethod
    def of_gguf(cls, stored: NDArray[np.uint8], codes: str) -> QuantizedRows:
        """Wrap some rows' bytes, which must be contiguous."""
        return cls(stored, GGUF_TYPES[codes].scales(stored)[..., 0])

    def dequantize(self, format: QuantizedFormat) -> Floats:
        """Return the weight in each column."""
        if format.is_gguf:
            return dequantize_gguf(self.codes, format.codes)
        codes = self.codes.reshape(*self.scales.shape, -1)
        table = _FLOAT_VALUES.get(format.codes)
        values = codes.astype(np.float32) if table is None else table[codes]
        values -= format.zero if self.zeros is None else self.zeros[..., None]
        values *= self.scales.astype(np.float32)[..., None]
        return values.reshape(self.codes.shape)


@dataclass(frozen=True, kw_only=True, slots=True)
class QuantizedSource:
    """Describes one quantized weight to the `Ops` that load it, and reads it on demand."""

    name: str
    role: Literal["linear", "embedding", "tied_embedding", "experts"]
    """As in `WeightSource`."""
    shape: tuple[int, ...]
    """That of the weight which it stands for: [out, in], or [E, out, in]."""
    format: QuantizedFormat
    num_groups: int
    chunks: Callable[[], Iterator[QuantizedRows]]
    """Reads it in order, in pieces of whole rows. No piece holds rows of two experts."""
    places: Ints | None = None
    """The column that belongs to each input: [in], or [E, in]. With None, input k has column k.
    Columns that belong to no input are padding, and their codes mean nothing."""
    bias: Floats | None = None
    shard: tuple[int, int] = (0, 1)
    """As in `WeightSource`."""
    is_down: bool = False
    """A hint for choosing a layout: these are experts that will be given as `down`."""

    @property
    def loader(self) -> str:
        """The name of the op that loads it."""
        return "load_quantized"

    @property
    def width(self) -> int:
        """How many columns it has, padding included."""
        return self.num_groups * self.format.group_size

    @property
    def num_bytes(self) -> int:
        """The least memory that its codes, scales and zero points can take."""
        format = self.format
        if format.is_gguf:
            return math.prod(self.shape[:-1]) * self.num_groups * GGUF_TYPES[format.codes].num_bytes
        scale_bytes = 1 if format.short_scales else np.dtype(format.scale_format).itemsize
        row = self.width * format.bits // 8 + self.num_groups * (scale_bytes + format.has_zeros)
        return math.prod(self.shape[:-1]) * row

    def mxfp4_as_int8(self) -> QuantizedSource:
        """Return an MXFP4 weight with int8 codes. Doubled, its values are integers."""
        format = dataclasses.replace(self.format, codes="int8", scale_format="bfloat16")
        codes = (2 * self.format.code_values() + format.zero).astype(np.uint8)

        def chunks() -> Iterator[QuantizedRows]:
            for chunk in self.chunks():
                halved = chunk.scales.astype(np.float32) / 2
                yield QuantizedRows(codes[chunk.codes], halved.astype(format.scale_format))

        return dataclasses.replace(self, format=format, chunks=chunks)

    def without_opt_in(self) -> QuantizedSource | WeightSource:
        """Return the same values with int4 or int8 codes if those hold them, or in float32."""
        if self.format.codes == "mxfp4":
            return self.mxfp4_as_int8()
        if self.format.codes not in ("q4_0", "q8_0"):
            return self.dequantized() if self.format.is_gguf else self
        kind = GGUF_TYPES[self.format.codes]

        def chunks() -> Iterator[QuantizedRows]:
            for stored, scales, _ in self.chunks():
                codes = last_codes(kind.groups(stored), kind.bits).reshape(len(stored), -1)
                yield QuantizedRows(codes, np.ascontiguousarray(scales))

        format = dataclasses.replace(self.format, codes="int4" if kind.bits == 4 else "int8")
        return dataclasses.replace(self, format=format, chunks=chunks)

    def dequantized(self) -> WeightSource:
        """Return the same weight in float32, as `load_weight` or `load_experts` takes it."""
        outputs, inputs = self.shape[-2:]

        def chunks() -> Iterator[Floats]:
            row = 0
            for chunk in self.chunks():
                columns: slice | Ints = slice(inputs)
                if self.places is not None:
                    columns = self.places.reshape(-1, inputs)[row // outputs]
                yield np.ascontiguousarray(chunk.dequantize(self.format)[:, columns])
                row += len(chunk.codes)

        return WeightSource(
            name=self.name,
            role=self.role,
            shape=self.shape,
            format="float32",
            chunks=chunks,
            bias=self.bias,
            shard=self.shard,
        )
