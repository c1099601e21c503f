"""Named tensors: from safetensors files, from memory, or random ones for benchmarks."""

from __future__ import annotations

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError
from fd_backends.models.checkpoints import paddle_names
from fd_backends.support.checkpoint_files import is_leftover
from fd_backends.support.tensor_files import TensorFiles

FORMATS: Final = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


class StoredTensors(ABC):
    """The tensors of a checkpoint, under the names and in the shapes in which it stores them."""

    dtypes: dict[str, str]
    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        """Read a part of a tensor, given as one slice for each axis."""


class ArrayTensors(StoredTensors):
    """Tensors in memory, as a trainer hands them over."""

    def __init__(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._arrays = arrays = {name: one for name, one in arrays.items() if not is_leftover(name)}
        self.dtypes = {name: array.dtype.name for name, array in arrays.items()}
        self.shapes = {name: array.shape for name, array in arrays.items()}

    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        return self._arrays[name][at]


class SafetensorsFiles(StoredTensors):
    """Tensors in a folder's safetensors files. An FP8 tensor is read as its bytes."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self.shapes = {name: one.shape for name, one in files.stored.items()}
        self.dtypes = {n: FORMATS.get(one.dtype, one.dtype) for n, one in files.stored.items()}
        if paddle_names.are_used(self.shapes):  # Paddle hands bfloat16 to NumPy as uint16.
            self.dtypes |= {name: "bfloat16" for name, kind in self.dtypes.items() if kind == "U16"}

    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        part = self._files.read(name, at)
        return part.view(np.uint8) if self.dtypes[name] == "F8_E4M3" else part


class DummyTensors(StoredTensors):
    """Seeded random weights, scaled so that activations stay near 1."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], dtype: str) -> None:
        if dtype not in FORMATS.values():
            raise ModelError(f"config.json sets dtype={dtype!r}; use bfloat16, float16 or float32")
        self.shapes, self.dtypes = dict(shapes), dict.fromkeys(shapes, dtype)

    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        shape, dtype = self.shapes[name], self.dtypes[name]
        if len(shape) == 1 or name.endswith("bias"):
            return np.full(shape, 0 if name.endswith("bias") else 1, dtype)[at]
        # Drawing billions of values takes minutes, so rows are windows on one run of them.
        random = np.random.default_rng(zlib.crc32(name.encode()))
        spread = math.sqrt(12 / shape[1])  # A uniform variable of width w has variance w^2 / 12.
        run = ((random.random(sum(shape) - 1, np.float32) - 0.5) * spread).astype(dtype)
        return np.lib.stride_tricks.sliding_window_view(run, shape[1])[at]
