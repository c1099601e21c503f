"""`GgufTensors`: a GGUF file that reads as the checkpoint from which it was converted."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import GGUF_TYPES, MXFP4, ModelError, QuantizedFormat, QuantizedRows
from fd_backends.contract.gguf_types import dequantize_gguf, last_codes
from fd_backends.models.checkpoints.formats import FORMATS, StoredTensors
from fd_backends.models.checkpoints.gguf.names import gguf_name
from fd_backends.models.checkpoints.gguf.views import Rows, View, Views
from fd_backends.models.checkpoints.quantized.base import QuantizedMatrix
from fd_backends.support.checkpoint_files import some_names
from fd_backends.support.gguf.file import MXFP4_BYTES, GgufFile

_IN_THE_CONFIG: Final = (
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
)


class GgufTensors(StoredTensors):
    """Offers the tensors in `shapes`. Making one checks that the file has just those.

    Quantized ones read as float32, and `matrices` has their codes.
    """

    def __init__(self, file: GgufFile, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._file, self.shapes = file, dict(shapes)
        views = Views(file, self.shapes)
        self._views = {name: views.of(name) for name in shapes}
        self.dtypes, self.matrices = {}, {}
        for name, view in self._views.items():
            kind, *others = {file.tensors[stored].type for stored, _ in view.parts}
            is_as_stored = not (others or view.compute)
            self.dtypes[name] = FORMATS.get(kind, "float32") if is_as_stored else "float32"
            if is_as_stored and kind not in FORMATS and len(shapes[name]) == 2:
                self.matrices[name] = self._matrix(view, kind, shapes[name])

    def require_nothing_left(self, layers: int, skipped: tuple[str, ...]) -> None:
        """Refuse other tensors, unless the family skips them or they predict further tokens."""
        used = {stored for view in self._views.values() for stored, _ in view.parts}
        architecture = self._file.metadata["general.architecture"]
        predicts = self._file.metadata.get(f"{architecture}.nextn_predict_layers")

        whole_names = (gguf_name(f"{prefix}proj.weight", architecture) for prefix in skipped)
        skipped = tuple(name.layer + name.module for name in whole_names)

        def is_spare(name: str) -> bool:
            layer = re.match(r"blk\.(\d+)\.", name)
            is_last = bool(predicts and layer and int(layer[1]) >= layers)
            return is_last or name.startswith((*_IN_THE_CONFIG, *skipped))

        if extra := [n for n in self._file.tensors if n not in used and not is_spare(n)]:
            raise ModelError(f"the model has no place for the tensors {some_names(extra)}")

    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        view, shape = self._views[name], self.shapes[name]
        width = shape[-1] if len(shape) > 1 else 1
        if view.compute:
            parts = (self._floats(*part, width).astype(np.float32) for part in view.parts)
            return view.compute(*parts).reshape(shape)[at]
        parts = (self._floats(*part, width) for part in _cut(view, at[0]))
        values = _joined([part.astype(self.dtypes[name], copy=False) for part in parts])
        values = values if view.columns is None else values[:, view.columns]
        return values.reshape(-1, *shape[1:])[(slice(None), *at[1:])]

    def _floats(self, name: str, rows: Rows, width: int) -> NDArray[Any]:
        """Read rows as floats. With a width of 1, each value is a row."""
        stored = self._file.read(name) if width == 1 else self._stored_rows(name, rows)
        if (kind := self._file.tensors[name].type) not in FORMATS:
            stored = dequantize_gguf(stored, kind)
        return stored.reshape(-1, 1)[rows] if width == 1 else stored

    def _stored_rows(self, name: str, rows: Rows) -> NDArray[Any]:
        if isinstance(rows, range):
            return self._file.read(name, rows)
        span = range(rows.min(), rows.max() + 1)
        return self._file.read(name, span)[rows - span.start]

    def _matrix(self, view: View, kind: str, shape: tuple[int, ...]) -> QuantizedMatrix:
        format = MXFP4 if kind == "MXFP4" else QuantizedFormat.of_gguf(kind.lower())
        names = tuple(stored for stored, _ in view.parts)

        def read(rows: slice) -> QuantizedRows:
            stored = _joined([self._stored_rows(*part) for part in _cut(view, rows)])
            if format.is_gguf:
                if not _are_finite(GGUF_TYPES[format.codes].scales(stored)):
                    raise ModelError(f"the scales of {names[0]} hold NaN or infinity")
                return QuantizedRows.of_gguf(stored, format.codes)
            groups = stored.reshape(len(stored), -1, MXFP4_BYTES)
            codes = last_codes(groups, 4).reshape(len(stored), -1)
            codes = codes if view.columns is None else codes[:, view.columns]
            return QuantizedRows(codes, groups[..., 0].copy().view(format.scale_format))

        columns = None if view.columns is None else view.columns.astype(np.int32)
        return QuantizedMatrix(
            shape=(shape[0], shape[1]),
            format=format,
            read=read,
            scattered_groups=None if columns is None else columns // format.group_size,
            columns=columns,
            tensors=names,
        )


def _cut(view: View, wanted: slice) -> list[tuple[str, Rows]]:
    """The stored rows of some of a view's rows."""
    parts, first = [], 0
    rows = range(sum(len(own) for _, own in view.parts))[wanted]
    for name, own in view.parts:
        if len(piece := own[max(rows.start - first, 0) : max(rows.stop - first, 0)]):
            parts.append((name, piece))
        first += len(own)
    return parts


def _joined(parts: list[NDArray[Any]]) -> NDArray[Any]:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _are_finite(halves: NDArray[Any]) -> bool:
    """NumPy's own test of float16 is several times slower than a look at the exponents."""
    return all(
        (halves[..., n].view(np.uint16) & 0x7C00).max() < 0x7C00 for n in range(halves.shape[-1])
    )
