"""Reading safetensors files that another process may replace, rewrite or truncate meanwhile.

The safetensors library maps a file even to parse its header, and the system kills a process that
touches a mapped page after a truncation. So these files are read with plain reads.
"""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.errors import ModelError
from fd_backends.support.checkpoint_files import INDEX_FILE, is_leftover, unwrapped, weight_files
from fd_backends.support.folder_version import FileVersion, FolderVersion, changed_error

_MAX_HEADER_BYTES: Final = 100_000_000  # The format's own limit.
_PIECE_BYTES: Final = 16 << 20
_DTYPES: Final[Mapping[str, Any]] = {
    "F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn, "F8_E5M2": ml_dtypes.float8_e5m2, "BOOL": np.bool_,
    "I64": np.int64, "I32": np.int32, "I16": np.int16, "I8": np.int8,
    "U64": np.uint64, "U32": np.uint32, "U8": np.uint8,
    "U16": ml_dtypes.bfloat16,  # Paddle labels bfloat16 so.
}  # fmt: skip


class StoredTensor(NamedTuple):
    """A tensor's entry in the header of a file."""

    path: Path
    dtype: str
    """As the format spells it, such as "BF16"."""
    shape: tuple[int, ...]
    offset: int


class TensorFiles(Mapping[str, NDArray[Any]]):
    """The tensors of one version of a folder, by name. Each is read when it is asked for.

    A read raises `ModelError` if its file is no longer that version. `paths` default to the
    checkpoint's weight files. Leftover buffers are skipped, and wrappers' prefixes removed.
    """

    def __init__(self, version: FolderVersion, paths: list[Path] | None = None) -> None:
        self._version = version
        self._paths = paths or weight_files(version.folder)
        self.stored: dict[str, StoredTensor] = {}
        for path in self._paths:
            for given, tensor in self._read_header(path).items():
                if is_leftover(given):
                    continue
                if other := self.stored.get(name := unwrapped(given)):
                    raise ModelError(
                        f"the weight {name} is in both {other.path.name} and {path.name}"
                    )
                self.stored[name] = tensor

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.stored

    def __iter__(self) -> Iterator[str]:
        return iter(self.stored)

    def __len__(self) -> int:
        return len(self.stored)

    def read(self, name: str, at: tuple[slice, ...] = ()) -> NDArray[Any]:
        """Read a tensor, or the part that slices without a step give along its first axes."""
        tensor = self.stored[name]
        if tensor.dtype not in _DTYPES:
            raise ModelError(f"the weight {name} is stored as {tensor.dtype}, which cannot be read")
        at += (slice(None),) * (len(tensor.shape) - len(at))
        ranges = [range(size)[part] for size, part in zip(tensor.shape, at, strict=True)]
        out = np.empty([len(one) for one in ranges], _DTYPES[tensor.dtype])
        if out.size:
            self._read_part(tensor.path, tensor.offset, tensor.shape, ranges, out)
        return out

    def copy_to(self, folder: Path) -> None:
        """Write these tensors' files, and an index of them, into an empty folder."""
        names = {path: f"model-{number}.safetensors" for number, path in enumerate(self._paths)}
        index = {"weight_map": {name: names[one.path] for name, one in self.stored.items()}}
        try:
            for path, name in names.items():
                shutil.copyfile(path, folder / name)
            (folder / INDEX_FILE).write_text(json.dumps(index))
        except OSError as error:
            self._version.require_unchanged()
            raise ModelError(f"cannot copy the weights to {folder}: {error}; set TMPDIR") from error
        self._version.require_unchanged()

    def _read_part(
        self, path: Path, offset: int, shape: tuple[int, ...], at: list[range], out: NDArray[Any]
    ) -> None:
        row_bytes = math.prod(shape[1:]) * out.itemsize
        offset += at[0].start * row_bytes if at else 0
        if out.shape[1:] == shape[1:]:
            read_into(out, self._version, path, offset)
        elif len(shape) > 2:
            for number, matrix in enumerate(out):
                self._read_part(path, offset + number * row_bytes, shape[1:], at[1:], matrix)
        else:  # Some columns. Whole rows are read, since a call for each row would take longer.
            step = max(1, _PIECE_BYTES // row_bytes)
            for first in range(0, len(out), step):
                rows = np.empty((min(step, len(out) - first), shape[1]), out.dtype)
                read_into(rows, self._version, path, offset + first * row_bytes)
                out[first : first + step] = rows[:, at[1].start : at[1].stop]

    def _read_header(self, path: Path) -> dict[str, StoredTensor]:
        read_into(length := np.empty(1, "<u8"), self._version, path, 0)
        try:
            if length[0] > _MAX_HEADER_BYTES:
                raise ValueError("its header is too large")
            read_into(header := np.empty(length[0], np.uint8), self._version, path, 8)
            tensors, end = _parse_header(path, header.tobytes())
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ModelError(f"cannot read {path} as safetensors: {error!r:.200}") from error
        if (version := self._version[path]) and version.size != end:
            raise ModelError(
                f"cannot read {path}: it has {version.size:,} bytes, and its header says {end:,}"
            )
        return tensors


def read_into(out: NDArray[Any], version: FolderVersion, path: Path, offset: int) -> None:
    """Fill an array from a file, which must still be that version."""
    rest = out.reshape(-1).view(np.uint8).data
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A named pipe would block.
        try:
            while rest and (count := os.preadv(descriptor, [rest], offset)):
                rest, offset = rest[count:], offset + count
            found = FileVersion.of(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if FileVersion.of(path) != version[path]:
            raise changed_error(path) from error
        raise ModelError(f"cannot read {path}: {error}") from error
    if found != version[path]:
        raise changed_error(path)
    if rest:
        raise ModelError(f"cannot read {path}: it is incomplete")


def _parse_header(path: Path, header: bytes) -> tuple[dict[str, StoredTensor], int]:
    """The tensors, which must lie end to end, and the size that the file must then have."""
    entries = json.loads(header)
    entries.pop("__metadata__", None)
    tensors, start, position = {}, 8 + len(header), 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        (first, end), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
        if any(type(number) is not int or number < 0 for number in (first, end, *shape)):
            raise ValueError(f"{name} has a negative or fractional size")
        size = math.prod(shape) * np.dtype(_DTYPES[dtype]).itemsize if dtype in _DTYPES else None
        if first != position or end < first or size not in (None, end - first):
            raise ValueError(f"the offsets of {name} do not fit its shape")
        tensors[name], position = StoredTensor(path, dtype, shape, start + first), end
    return dict(sorted(tensors.items())), start + position
