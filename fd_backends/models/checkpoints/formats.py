"""Named tensors: from safetensors files, from memory, or random ones for benchmarks."""

from __future__ import annotations

import itertools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Final

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fd_backends.contract import ModelError, weight_files
from fd_backends.support.checkpoint_files import is_leftover

Shapes = Mapping[str, tuple[int, ...]]

_FORMATS: Final = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CHUNK_VALUES: Final = 4 << 20


Part = tuple[range, ...]
"""The rows of a tensor, and for a matrix its columns."""


def whole(shape: tuple[int, ...]) -> Part:
    """The part that is all of a tensor."""
    return tuple(map(range, shape))


def _pieces(part: Part) -> Iterator[tuple[slice, ...]]:
    rows, *columns = (slice(axis.start, axis.stop) for axis in part)
    step = max(1, _CHUNK_VALUES // math.prod(map(len, part[1:])))
    return ((slice(row, min(row + step, rows.stop)), *columns) for row in part[0][::step])


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class Checkpoint(ABC):
    """A model's tensors by name. Making one checks their names, shapes and types."""

    _dtypes: dict[str, str]
    _shapes: Shapes
    _stored_as: Mapping[str, str] = MappingProxyType({})
    """For a tied weight that is stored only under its other name, that name."""

    def format(self, name: str) -> str:
        """The type in which a tensor is stored."""
        return self._dtypes[self._stored_as.get(name, name)]

    def chunks(self, name: str, part: Part) -> Iterator[NDArray[Any]]:
        """Read a part of a tensor, in pieces of whole rows."""
        stored = self._stored_as.get(name, name)
        return (np.ascontiguousarray(self._read(stored, at)) for at in _pieces(part))

    @abstractmethod
    def _read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]: ...

    def _check(self, expected: Shapes, tied: Mapping[str, str]) -> None:
        """`tied` names the tensors that may be there as exact copies of others, or for them."""
        self._stored_as = {
            original: copy
            for copy, original in tied.items()
            if copy in self._shapes and copy not in expected and original not in self._shapes
        }
        expected = {self._stored_as.get(name, name): shape for name, shape in expected.items()}
        for name, dtype in self._dtypes.items():
            if dtype not in _FORMATS.values():
                raise ModelError(
                    f"the weight {name} is stored as {dtype}; quantized checkpoints are not "
                    "supported, only bfloat16, float16 and float32"
                )
        if missing := [name for name in expected if name not in self._shapes]:
            raise ModelError(f"the checkpoint lacks the weights {_some(missing)}")
        for name, shape in expected.items():
            if self._shapes[name] != shape:
                raise ModelError(
                    f"the weight {name} has the shape {list(self._shapes[name])}, "
                    f"but config.json implies {list(shape)}"
                )
        if extra := [
            name
            for name in self._shapes
            if name not in expected and not self._is_redundant(name, tied)
        ]:
            hint = (
                " (config.json sets tie_word_embeddings, yet the head differs from the embedding)"
            )
            raise ModelError(
                f"the model has no place for the weights {_some(extra)}"
                + (hint if tied.keys() & extra else "")
            )

    def _is_redundant(self, name: str, tied: Mapping[str, str]) -> bool:
        """Whether a tensor is a tied head with the embedding's values, in whichever type."""
        if (embedding := tied.get(name)) is None:
            return False
        return self._shapes[name] == self._shapes[embedding] and all(
            self._read(name, at).astype(np.float32).tobytes()
            == self._read(embedding, at).astype(np.float32).tobytes()
            for at in _pieces(whole(self._shapes[name]))
        )


class ArrayCheckpoint(Checkpoint):
    """Tensors in memory, as a trainer hands them over."""

    def __init__(
        self, arrays: Mapping[str, NDArray[Any]], expected: Shapes, tied: Mapping[str, str]
    ) -> None:
        self._arrays = arrays = {name: one for name, one in arrays.items() if not is_leftover(name)}
        self._dtypes = {name: array.dtype.name for name, array in arrays.items()}
        self._shapes = {name: array.shape for name, array in arrays.items()}
        self._check(expected, tied)

    def _read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        return self._arrays[name][at]


class SafetensorsCheckpoint(Checkpoint):
    """Tensors in a folder's safetensors files."""

    _shapes: dict[str, tuple[int, ...]]

    def __init__(self, folder: Path, expected: Shapes, tied: Mapping[str, str]) -> None:
        self._files: dict[str, Path] = {}
        self._dtypes, self._shapes = {}, {}
        for path in weight_files(folder):
            self._index(path)
        self._check(expected, tied)

    def _read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        # Mapped pages count as this process's memory until the file is closed.
        with safe_open(self._files[name], "numpy") as file:
            chunk: NDArray[Any] = file.get_slice(name)[at]
        return chunk

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy") as file:
                for name in itertools.filterfalse(is_leftover, file.keys()):
                    if name in self._files:
                        raise ModelError(
                            f"the weight {name} is in both {self._files[name].name} and {path.name}"
                        )
                    tensor = file.get_slice(name)
                    self._files[name] = path
                    self._dtypes[name] = _FORMATS.get(tensor.get_dtype(), tensor.get_dtype())
                    self._shapes[name] = tuple(tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error


class DummyCheckpoint(Checkpoint):
    """Seeded random weights, scaled so that activations stay near 1."""

    def __init__(self, expected: Shapes, dtype: str) -> None:
        if dtype not in _FORMATS.values():
            raise ModelError(f"config.json sets dtype={dtype!r}; use bfloat16, float16 or float32")
        self._shapes, self._dtypes = expected, dict.fromkeys(expected, dtype)

    def _read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        shape, dtype = self._shapes[name], self._dtypes[name]
        if len(shape) == 1:
            return np.full(shape, 0 if name.endswith(".bias") else 1, dtype)[at]
        # Drawing billions of values takes minutes, so rows are windows on one run of them.
        random = np.random.default_rng(zlib.crc32(name.encode()))
        spread = math.sqrt(12 / shape[1])  # A uniform variable of width w has variance w^2 / 12.
        run = ((random.random(sum(shape) - 1, np.float32) - 0.5) * spread).astype(dtype)
        return np.lib.stride_tricks.sliding_window_view(run, shape[1])[at]
