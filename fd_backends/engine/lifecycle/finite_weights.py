"""Refuses a weight update that holds NaN or infinity, before any backend sees it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import GGUF_TYPES, MXFP4, ModelError
from fd_backends.support.gguf.file import MXFP4_BYTES, GgufFile
from fd_backends.support.multimodal import without_towers
from fd_backends.support.tensor_files import TensorFiles

_CHUNK_VALUES: Final = 1 << 20
_FLOAT_FORMATS: Final = ("F64", "F32", "F16", "BF16", "U16")  # Paddle labels bfloat16 as U16.

_Chunks = Iterator[tuple[str, NDArray[Any]]]
"""Runs of whole rows, each with the name of its tensor."""


def require_finite(weights: Mapping[str, NDArray[Any]] | GgufFile, dtype: str) -> None:
    """Raise `ModelError` for the first tensor with a value that is not finite in `dtype`.

    It looks at a few megabytes at a time. Names, shapes and types are for the runner to check.
    """
    if isinstance(weights, GgufFile):
        chunks = _gguf_chunks(weights)
    elif isinstance(weights, TensorFiles):
        chunks = _file_chunks(weights)
    else:
        chunks = _array_chunks(weights)
    for name, chunk in chunks:
        with np.errstate(over="ignore", invalid="ignore"):
            largest = np.abs(chunk.astype(np.float32, copy=False)).max(initial=0)  # Or NaN.
            if np.isfinite(largest.astype(dtype)):
                continue
        if np.isfinite(largest):
            found = f"a value of size {largest:g}, which overflows to infinity in {dtype}"
        else:
            found = "NaN" if np.isnan(largest) else "infinity"
        raise ModelError(f"the weight {name} holds {found}, so the update is refused")


def _row_slices(shape: Sequence[int]) -> Iterator[slice]:
    rows = max(1, _CHUNK_VALUES // max(1, math.prod(shape[1:])))
    return (slice(row, min(row + rows, shape[0])) for row in range(0, shape[0], rows))


def _array_chunks(arrays: Mapping[str, NDArray[Any]]) -> _Chunks:
    for name, given in without_towers(arrays).items():
        array = np.atleast_1d(given)
        yield from ((name, array[rows]) for rows in _row_slices(array.shape))


def _file_chunks(files: TensorFiles) -> _Chunks:
    for name, tensor in without_towers(files.stored).items():
        if tensor.dtype in _FLOAT_FORMATS:
            for rows in _row_slices(tensor.shape or [1]):
                yield name, files.read(name, (rows,) if tensor.shape else ())


def _gguf_chunks(file: GgufFile) -> _Chunks:
    """Of a quantized tensor, these are its scales. RoPE's factors are no weights."""
    for name, tensor in file.tensors.items():
        for rows in (
            () if name.startswith("rope_") else _row_slices([tensor.rows, tensor.shape[-1]])
        ):
            chunk = file.read(name, range(rows.start, rows.stop))
            if kind := GGUF_TYPES.get(tensor.type.lower()):
                chunk = kind.scales(chunk)
            elif tensor.type == "MXFP4":
                chunk = chunk[:, ::MXFP4_BYTES].view(MXFP4.scale_format)
            yield name, chunk
