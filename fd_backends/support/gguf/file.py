"""`GgufFile`: the metadata and tensors of a GGUF file, or of all the parts of a split one.

The `gguf` package gives the types and their sizes. Its `GGUFReader` is not used: it makes several
arrays for each token, which takes seconds, and it maps the file, so a truncation kills the process.
"""

from __future__ import annotations

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, Final, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.errors import ModelError
from fd_backends.support.checkpoint_files import GGUF_MAGIC, weight_files
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.tensor_files import read_into

FLOAT_TYPES: Final = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TYPES: Final = (*FLOAT_TYPES, *"Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q4_K Q5_K Q6_K MXFP4".split())  # noqa: SIM905
"""The types of tensor that can be loaded."""
MXFP4_BYTES: Final = 17
"""Those of a group: its scale, and then its codes."""

_MAX_HEADER_BYTES: Final = 100_000_000  # The largest vocabularies take a sixth of this.
_SCALARS: Final = {
    "UINT8": "<u1", "INT8": "<i1", "UINT16": "<u2", "INT16": "<i2", "UINT32": "<u4", "INT32": "<i4",
    "UINT64": "<u8", "INT64": "<i8", "FLOAT32": "<f4", "FLOAT64": "<f8", "BOOL": "?",
}  # fmt: skip


class GgufTensor(NamedTuple):
    """A tensor's entry in the header of a file."""

    path: Path
    type: str
    """One of `TYPES`."""
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    offset: int
    row_bytes: int
    """Those of one run along the last axis."""

    @property
    def rows(self) -> int:
        """How many such runs it has."""
        return math.prod(self.shape[:-1])


class GgufFile:
    """One version of a model's GGUF file. A read raises `ModelError` if it has changed since."""

    def __init__(self, version: FolderVersion) -> None:
        self.version, self.paths = version, weight_files(version.folder)
        self.name = self.paths[0].name
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, GgufTensor] = {}
        for number, path in enumerate(self.paths):
            metadata, tensors = _read_header(path)
            place = metadata.get("split.no", 0), metadata.get("split.count") or 1
            if place != (number, len(self.paths)):
                raise ModelError(
                    f"{path} has split.no={place[0]} and split.count={place[1]}, which its name "
                    "contradicts; parts are named like NAME-00001-of-00002.gguf"
                )
            if twice := tensors.keys() & self.tensors:
                raise ModelError(f"the tensor {min(twice)} is in {path.name} and in another part")
            self.metadata = self.metadata or metadata
            self.tensors |= tensors
        if (count := self.metadata.get("split.tensors.count")) not in (None, len(self.tensors)):
            raise ModelError(
                f"{self.name} announces {count} tensors, and its parts hold {len(self.tensors)}"
            )

    def read(self, name: str, rows: range | None = None) -> NDArray[Any]:
        """Read consecutive rows as [rows, in], or if they are quantized as [rows, bytes]."""
        tensor = self.tensors[name]
        rows = range(tensor.rows) if rows is None else rows
        out = np.empty((len(rows), tensor.row_bytes), np.uint8)
        read_into(out, self.version, tensor.path, tensor.offset + rows.start * tensor.row_bytes)
        return np.asarray(out.view(FLOAT_TYPES.get(tensor.type, np.uint8)))


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
    if not path.is_file():
        raise ModelError(f"{path} is missing, or is not a file")
    try:
        with path.open("rb") as stream:
            if stream.read(4) != GGUF_MAGIC:
                raise ModelError(f"{path} is not a GGUF file: it does not begin with 'GGUF'")
            return _Header(stream, path).parse()
    except ModelError:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} has a damaged header: {error!s:.200}") from error


class _Header:
    """Parses what follows the first four bytes."""

    def __init__(self, stream: BinaryIO, path: Path) -> None:
        import gguf

        self._gguf, self._stream, self._path = gguf, stream, path
        self._left = _MAX_HEADER_BYTES

    def parse(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        """Return the metadata and the tensors, which must all lie within the file."""
        version, num_tensors, num_keys = self._numbers("<IQQ")
        if version not in (2, 3):
            found = f"has version {version}" if version & 0xFFFF else "is big-endian"
            raise ModelError(f"{self._path} {found}; little-endian versions 2 and 3 are supported")
        self._require_room(num_tensors + num_keys, each=12)
        metadata = {self._text(): self._value(*self._numbers("<I")) for _ in range(num_keys)}
        entries = [self._entry() for _ in range(num_tensors)]
        alignment = metadata.get("general.alignment", self._gguf.GGUF_DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1:
            raise ValueError(f"general.alignment is {alignment!r}")
        start = self._stream.tell() + -self._stream.tell() % alignment
        tensors = {name: one._replace(offset=start + one.offset) for name, one in entries}
        if len(tensors) < len(entries):
            raise ValueError("two tensors have the same name")
        end = max((one.offset + one.rows * one.row_bytes for one in tensors.values()), default=0)
        if (size := self._path.stat().st_size) < end:
            raise ModelError(
                f"{self._path} is incomplete: it has {size:,} bytes, and its header says {end:,}"
            )
        return metadata, tensors

    def _entry(self) -> tuple[str, GgufTensor]:
        name, [axes] = self._text(), self._numbers("<I")
        if not 1 <= axes <= 4:
            raise ValueError(f"the tensor {name!r} has {axes} axes")
        *shape, number, offset = self._numbers(f"<{axes}QIQ")
        names = {one.value: one.name for one in self._gguf.GGMLQuantizationType}
        if (kind := names.get(number, f"number {number}")) not in TYPES:
            raise ModelError(
                f"{self._path.name} stores {name!r:.80} in the type {kind}, which is not "
                f"supported; these are: {', '.join(TYPES)}"
            )
        size, num_bytes = self._gguf.GGML_QUANT_SIZES[number]
        if 0 in shape or shape[0] % size:
            raise ValueError(f"the {kind} tensor {name!r} has the shape {shape}")
        row_bytes = shape[0] // size * num_bytes
        return name, GgufTensor(self._path, kind, tuple(shape[::-1]), offset, row_bytes)

    def _value(self, number: int) -> Any:
        if (kind := self._gguf.GGUFValueType(number).name) == "ARRAY":
            return self._values(*self._numbers("<IQ"))
        [value] = self._values(number, 1)
        # The shortest decimal that gives this float32 is what the model's config had.
        return float(str(np.float32(value))) if kind == "FLOAT32" else value

    def _values(self, number: int, count: int) -> list[Any]:
        if dtype := _SCALARS.get(kind := self._gguf.GGUFValueType(number).name):
            return [*np.frombuffer(self._bytes(count * np.dtype(dtype).itemsize), dtype).tolist()]
        self._require_room(count, each=8)
        return [self._text() if kind == "STRING" else self._value(number) for _ in range(count)]

    def _text(self) -> str:
        return self._bytes(int.from_bytes(self._bytes(8), "little")).decode(errors="replace")

    def _numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _require_room(self, count: int, *, each: int) -> None:
        if count * each > self._left:
            raise ValueError(f"it would take more than {_MAX_HEADER_BYTES:,} bytes")

    def _bytes(self, count: int) -> bytes:
        if count > self._left:
            self._require_room(count, each=1)
        self._left -= count
        if len(data := self._stream.read(count)) < count:
            raise ModelError(f"{self._path} is incomplete: it ends within its header")
        return data
