"""`Checkpoint`: finding each tensor that a model declares among those that are stored."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError
from fd_backends.models.checkpoints.formats import FORMATS, StoredTensors
from fd_backends.models.checkpoints.quantized.base import QuantizedMatrix
from fd_backends.models.checkpoints.quantized.formats import QuantizedTensors
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.weights import Location, WeightSpec
from fd_backends.support.checkpoint_files import some_names

_CHUNK_VALUES: Final = 4 << 20

Part = tuple[range, ...]
"""The rows of a tensor, and for a matrix its columns."""
Wanted = Mapping[str, tuple[Location, ...]]
"""Where each declared tensor may be stored, by its own name: `module.weight` or `module.bias`."""


def wanted_by(weights: Iterable[WeightSpec]) -> dict[str, tuple[Location, ...]]:
    """Collect the tensors that some weights are made of."""
    wanted = {}
    for weight in weights:
        for tensor in weight.tensors:
            wanted[f"{tensor.module}.weight"] = tensor.locations
            if weight.bias:
                wanted[f"{tensor.module}.bias"] = tensor.bias_locations
    return wanted


def row_slices(rows: range, width: int) -> Iterator[slice]:
    """Cut some rows into pieces of a few megabytes."""
    step = max(1, _CHUNK_VALUES // width)
    return (slice(row, min(row + step, rows.stop)) for row in rows[::step])


class Checkpoint:
    """A model's tensors under their declared names. Making one checks names, shapes and types.

    `copies` names the places where a tied weight may be stored again, or instead. Stored tensors
    whose names begin with one of `skipped_prefixes` are left alone.
    """

    def __init__(
        self,
        decoder: Decoder,
        stored: StoredTensors,
        wanted: Wanted,
        copies: Wanted,
        skipped_prefixes: tuple[str, ...] = (),
    ) -> None:
        self.decoder = decoder
        """The model that it holds."""
        self._stored = stored
        self.skipped = [name for name in stored.shapes if name.startswith(skipped_prefixes)]
        """The stored tensors that the model does not use."""
        names = [name for name in stored.shapes if not name.startswith(skipped_prefixes)]
        self._check_types(names)
        self._found = self._find({n: (*at, *copies.get(n, ())) for n, at in wanted.items()}, names)
        self._check_shapes()
        self._check_nothing_is_left(names, copies)
        self._check_transforms()
        self._last_transformed: tuple[str, NDArray[Any]] | None = None

    def format(self, name: str) -> str:
        """The type in which a tensor is stored, or in which its transform leaves it."""
        at = self._found[name]
        return "float32" if at.transform and not at.keeps_type else self._stored.dtypes[at.name]

    def chunks(self, name: str, part: Part) -> Iterator[NDArray[Any]]:
        """Read a part of a tensor, in pieces of whole rows."""
        if not self._found[name].transform:
            return self._chunks(self._found[name], part)
        whole, columns = self._transformed(name), [slice(n.start, n.stop) for n in part[1:]]
        pieces = row_slices(part[0], math.prod(map(len, part[1:])))
        return (np.array(whole[(rows, *columns)], order="C") for rows in pieces)

    def _transformed(self, name: str) -> NDArray[Any]:
        """The last result is kept, since one tensor may be read in many parts."""
        if self._last_transformed and self._last_transformed[0] == name:
            return self._last_transformed[1]
        at, format, shape = self._found[name], self.format(name), self._declared_shapes[name]
        assert at.transform
        box = [slice(0, size) for size in at.shape]
        if at.index is not None:
            box[0] = slice(at.index, at.index + 1)
        stored = self._stored.read(at.name, tuple(box)).astype(format)  # A copy, so it may write.
        result = np.asarray(at.transform(stored if at.index is None else stored[0]))
        if result.shape != shape or (at.keeps_type and result.dtype != stored.dtype):
            raise ModelError(
                f"the transform of {at.name} gave {result.dtype} {list(result.shape)}, "
                f"but {name} is declared as {format} {list(shape)}"
            )
        if not np.isfinite(result := result.astype(format, copy=False)).all():
            raise ModelError(f"the weight {at.name} holds NaN or infinity after its transform")
        self._last_transformed = name, result
        return result

    @cached_property
    def _declared_shapes(self) -> dict[str, tuple[int, ...]]:
        tensors = [tensor for weight in self.decoder.weights() for tensor in weight.tensors]
        weights = {f"{tensor.module}.weight": tensor.shape for tensor in tensors}
        return weights | {f"{tensor.module}.bias": tensor.shape[:1] for tensor in tensors}

    def matrix(self, module: str) -> QuantizedMatrix | None:
        """A module's weight as the checkpoint has quantized it, or None if it has not."""
        location = self._found[f"{module}.weight"]
        if not isinstance(self._stored, QuantizedTensors):
            return None
        matrix = self._stored.matrices.get(location.name)
        if matrix and location != Location(location.name, location.shape):
            raise ModelError(f"{location.name} is quantized, and so cannot be fused or transposed")
        return matrix

    def _chunks(self, location: Location, part: Part) -> Iterator[NDArray[Any]]:
        first, step = location.first_row, location.row_step
        columns = [slice(axis.start, axis.stop) for axis in part[1:]]
        for rows in row_slices(part[0], math.prod(map(len, part[1:]))):
            at = (slice(first + rows.start * step, first + (rows.stop - 1) * step + 1), *columns)
            at = at[::-1] if location.transposed else at
            if (index := location.index) is None:
                chunk = self._stored.read(location.name, at)
            else:
                chunk = self._stored.read(location.name, (slice(index, index + 1), *at))[0]
            yield np.ascontiguousarray((chunk.T if location.transposed else chunk)[::step])

    def _check_types(self, names: list[str]) -> None:
        for name in names:
            if (dtype := self._stored.dtypes[name]) not in FORMATS.values():
                raise ModelError(
                    f"the weight {name} is stored as {dtype}; it must be bfloat16, float16 or "
                    "float32, or quantized as config.json's quantization_config describes"
                )

    def _find(self, wanted: Wanted, names: list[str]) -> dict[str, Location]:
        found, missing = {}, []
        for name, locations in wanted.items():
            if location := next((at for at in locations if at.name in self._stored.shapes), None):
                found[name] = location
            else:
                missing.append(locations)
        if missing:
            first, *others = (location.name for location in missing[0])
            expected = {at.name for locations in wanted.values() for at in locations}
            extra = [name for name in names if name not in expected]
            raise ModelError(
                f"the checkpoint lacks the weights {some_names(at[0].name for at in missing)}"
                + (f" ({first} may also be stored in {' or '.join(others)})" if others else "")
                + (
                    f"; and the model has no place for the weights {some_names(extra)}"
                    if extra
                    else ""
                )
            )
        return found

    def _check_shapes(self) -> None:
        for location in self._found.values():
            if (shape := self._stored.shapes[location.name]) != location.shape:
                raise ModelError(
                    f"the weight {location.name} has the shape {list(shape)}, "
                    f"but config.json implies {list(location.shape)}"
                )

    def _check_transforms(self) -> None:
        quantized = self._stored.matrices if isinstance(self._stored, QuantizedTensors) else ()
        for location in self._found.values():
            if location.transform and not location.dequantizes and location.name in quantized:
                raise ModelError(
                    f"{location.name} is quantized, and this family transforms it while loading; "
                    "use the float checkpoint, with the option quantization"
                )

    def _check_nothing_is_left(self, names: list[str], copies: Wanted) -> None:
        used, hint = {location.name for location in self._found.values()}, ""
        for original, locations in copies.items():
            for copy in locations:
                if copy.name in self._stored.shapes and copy.name not in used:
                    if self._are_equal(self._found[original], copy):
                        used.add(copy.name)
                    else:
                        hint = (
                            " (config.json sets tie_word_embeddings, yet the head differs from "
                            "the embedding)"
                        )
        if extra := [name for name in names if name not in used]:
            raise ModelError(f"the model has no place for the weights {some_names(extra)}{hint}")

    def _are_equal(self, original: Location, copy: Location) -> bool:
        """Whether a tied head has the embedding's values, in whichever type."""
        whole = tuple(map(range, original.shape))
        pairs = zip(self._chunks(original, whole), self._chunks(copy, whole), strict=True)
        return self._stored.shapes[copy.name] == copy.shape and all(
            a.astype(np.float32).tobytes() == b.astype(np.float32).tobytes() for a, b in pairs
        )
