"""The ways to turn packed codes into floats on a Paddle device, the cheapest first.

XPU3 has no bit shifts, and its integer division is a closed library's. So a reader only casts, or
looks the stored words up in a table. Each is tried on the device before a weight is given to it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fd_backends.contract import Floats, QuantizedFormat, Tensor, UnsupportedError
from fd_backends.ops.paddle.portable.expert_stacks import Gather

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True, slots=True)
class CodeReader:
    """Reads one kind of code. Of two 4-bit codes in a byte, the low one comes first."""

    name: str
    word: str
    """The integer type in which the bytes lie on the device."""
    flips_top_bit: bool = False
    """Whether each byte is stored less 128, as a signed number."""
    read: Callable[[Tensor], Tensor]
    """Gives the words' codes, less the usual zero point and divided by `unit`, in any shape."""
    unit: float = 1
    by_table: bool = False

    def words(self, packed: NDArray[np.uint8]) -> NDArray[Any]:
        """Return packed bytes as the device is to hold them."""
        stored = packed ^ np.uint8(128) if self.flips_top_bit else packed
        return np.ascontiguousarray(stored).view(self.word)


def _values_of_bytes(format: QuantizedFormat) -> Floats:
    """[256, codes in a byte]. FP8's two NaNs, which no weight has, become 0."""
    values, every = np.nan_to_num(format.code_values() - format.zero), np.arange(256)
    return values[np.stack([every & 15, every >> 4], 1)] if format.bits == 4 else values[:, None]


class CodeReaders:
    """Finds the cheapest reader that is right on one device, for each kind of code."""

    def __init__(self, place: Any, dtype: Any, gather: Gather, *, casts_fp8: bool) -> None:
        self._place, self._dtype, self._gather, self._casts_fp8 = place, dtype, gather, casts_fp8
        self._chosen: dict[tuple[str, bool], CodeReader] = {}

    def of(self, format: QuantizedFormat, *, int32_words: bool) -> CodeReader:
        """Return a format's reader. `int32_words` asks for plain bytes in int32, if possible."""
        key = format.codes, int32_words
        if key not in self._chosen:
            self._chosen[key] = self._choose(format, int32_words)
        return self._chosen[key]

    def _choose(self, format: QuantizedFormat, int32_words: bool) -> CodeReader:
        causes: list[str] = []
        for reader in self._candidates(format, int32_words):
            if not (cause := self._failure_of(reader, format)):
                logger.debug("%s reads %s codes; unusable: %s", reader.name, format.codes, causes)
                return reader
            causes.append(f"{reader.name}: {cause}")
        raise UnsupportedError(f"this device cannot read {format.codes} codes: {'; '.join(causes)}")

    def _failure_of(self, reader: CodeReader, format: QuantizedFormat) -> str:
        every = np.arange(256, dtype=np.uint8)
        if format.codes == "fp8":
            every[every & 0x7F == 0x7F] = 0
        packed = np.stack([every, every[::-1]], axis=1).reshape(2, -1)
        try:
            values = reader.read(paddle.to_tensor(reader.words(packed), place=self._place))
            found = values.astype("float32").numpy().ravel() * reader.unit
        except Exception as error:  # Paddle reports a missing kernel with many kinds of exception.
            return f"{' '.join(str(error).split()):.150}"
        is_right = np.array_equal(found, _values_of_bytes(format)[packed].ravel())
        return "" if is_right else "it gave other values"

    def _candidates(self, format: QuantizedFormat, int32_words: bool) -> Iterator[CodeReader]:
        dtype, gather, values = self._dtype, self._gather, _values_of_bytes(format)
        # With values up to 1, a group's unscaled product does not overflow float16.
        unit = float(2 ** np.ceil(np.log2(np.abs(values).max()))) if dtype == "float16" else 1

        def lookup(table: Floats) -> Callable[[Tensor], Tensor]:
            on_device = paddle.to_tensor(table / np.float32(unit), place=self._place).astype(dtype)
            return lambda indices: gather(on_device, indices.flatten())

        def in_pairs() -> Callable[[Tensor], Tensor]:
            """Half of the int16 words are negative, and so count from the table's end."""
            pairs = np.arange(1 << 16, dtype=np.uint16).view(np.uint8)
            look_up = lookup(values[pairs].reshape(1 << 16, -1))
            return lambda words: look_up(words.astype("int32"))

        if int32_words:
            read = in_pairs()
            yield CodeReader(
                name="a table of half words",
                word="int32",
                read=lambda words: read(
                    words if words.dtype == paddle.int16 else words.view("int16")
                ),
                unit=unit,
            )
        if format.codes == "int8":
            yield CodeReader(
                name="a cast", word="int8", flips_top_bit=True, read=lambda w: w.astype(dtype)
            )
        if format.codes == "fp8" and self._casts_fp8:
            yield CodeReader(
                name="a cast", word="int8", read=lambda w: w.view("float8_e4m3fn").astype(dtype)
            )
        yield CodeReader(
            name="a table of byte pairs", word="int16", read=in_pairs(), unit=unit, by_table=True
        )
        look_up = lookup(values)
        yield CodeReader(
            name="a table of bytes",
            word="int8",
            flips_top_bit=True,
            read=lambda words: look_up(words.astype("int32") + 128),
            unit=unit,
            by_table=True,
        )
