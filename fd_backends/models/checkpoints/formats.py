"""Named tensors: from safetensors files, from memory, or random ones for benchmarks."""

from __future__ import annotations

import itertools
import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fd_backends.contract import ModelError, weight_files
from fd_backends.models.checkpoints import paddle_names
from fd_backends.support.checkpoint_files import is_leftover, unwrapped

FORMATS: Final = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_MOST_MAPPED_BYTES: Final = 32 << 20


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

    def __init__(self, folder: Path) -> None:
        self._files: dict[str, Path] = {}
        self._stored_names: dict[str, str] = {}
        self._open_files: dict[tuple[Path, str], Any] = {}
        self._mapped_bytes = 0
        self.dtypes, self.shapes = {}, {}
        for path in weight_files(folder):
            self._index(path)
        if paddle_names.are_used(self.shapes):  # Paddle hands bfloat16 to NumPy as uint16.
            self.dtypes |= {name: "bfloat16" for name, kind in self.dtypes.items() if kind == "U16"}

    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        is_fp8 = self.dtypes[name] == "F8_E4M3"  # safetensors hands that type only to torch.
        file = self._open(self._files[name], "pt" if is_fp8 else "numpy")
        part = file.get_slice(self._stored_names[name])[at]
        if is_fp8:
            import torch

            part = part.view(torch.uint8).numpy().copy()
        chunk: NDArray[Any] = np.asarray(part)
        self._mapped_bytes += chunk.nbytes
        return chunk.view(ml_dtypes.bfloat16) if chunk.dtype == np.uint16 else chunk

    def _open(self, path: Path, framework: str) -> Any:
        """A file stays open for a while, since its header may list 100,000 small tensors.

        Not for longer, because mapped pages count as this process's memory until it is closed.
        """
        if self._mapped_bytes > _MOST_MAPPED_BYTES:
            self._open_files, self._mapped_bytes = {}, 0
        if (path, framework) not in self._open_files:
            self._open_files[path, framework] = safe_open(path, framework)
        return self._open_files[path, framework]

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy") as file:
                for stored in itertools.filterfalse(is_leftover, file.keys()):
                    if (name := unwrapped(stored)) in self._files:
                        raise ModelError(
                            f"the weight {name} is in both {self._files[name].name} and {path.name}"
                        )
                    tensor = file.get_slice(stored)
                    self._files[name], self._stored_names[name] = path, stored
                    self.dtypes[name] = FORMATS.get(tensor.get_dtype(), tensor.get_dtype())
                    self.shapes[name] = tuple(tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error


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
