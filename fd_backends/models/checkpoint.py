"""Named tensors: from safetensors files, or random ones for benchmarks."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final, Protocol

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fd_backends.contract import ModelError

Shapes = Mapping[str, tuple[int, ...]]

_FORMATS: Final = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_CHUNK_VALUES: Final = 4 << 20


class Checkpoint(Protocol):
    def format(self, name: str) -> str: ...

    def chunks(self, name: str) -> Iterator[NDArray[Any]]: ...


def _row_ranges(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(1, _CHUNK_VALUES // math.prod(shape[1:]))
    return (slice(row, min(row + step, shape[0])) for row in range(0, shape[0], step))


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


class SafetensorsCheckpoint:
    """The files of a folder, checked against the expected shapes before any weight is read."""

    def __init__(self, folder: Path, expected: Shapes) -> None:
        self._files: dict[str, Path] = {}
        self._dtypes: dict[str, str] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        for path in _weight_files(folder):
            self._index(path)
        self._check(expected)

    def format(self, name: str) -> str:
        return _FORMATS[self._dtypes[name]]

    def chunks(self, name: str) -> Iterator[NDArray[Any]]:
        for rows in _row_ranges(self._shapes[name]):
            # Mapped pages count as this process's memory until the file is closed.
            with safe_open(self._files[name], "numpy") as file:
                chunk = file.get_slice(name)[rows]
            yield chunk

    def _index(self, path: Path) -> None:
        try:
            with safe_open(path, "numpy") as file:
                for name in file.keys():  # noqa: SIM118  Not a dict.
                    if name in self._files:
                        raise ModelError(
                            f"the weight {name} is in both {self._files[name].name} and {path.name}"
                        )
                    tensor = file.get_slice(name)
                    self._files[name] = path
                    self._dtypes[name] = tensor.get_dtype()
                    self._shapes[name] = tuple(tensor.get_shape())
        except (OSError, SafetensorError) as error:
            raise ModelError(f"cannot read {path}: {error}") from error

    def _check(self, expected: Shapes) -> None:
        for name, dtype in self._dtypes.items():
            if dtype not in _FORMATS:
                raise ModelError(
                    f"the weight {name} is stored as {dtype}; quantized checkpoints are not "
                    "supported, only bfloat16, float16 and float32"
                )
        if missing := [name for name in expected if name not in self._files]:
            raise ModelError(f"the checkpoint lacks the weights {_some(missing)}")
        for name, shape in expected.items():
            if self._shapes[name] != shape:
                raise ModelError(
                    f"the weight {name} has the shape {list(self._shapes[name])}, "
                    f"but config.json implies {list(shape)}"
                )
        if extra := [
            name for name in self._files if name not in expected and not self._is_redundant(name)
        ]:
            hint = (
                " (config.json sets tie_word_embeddings, yet the head differs from the embedding)"
            )
            raise ModelError(
                f"the model has no place for the weights {_some(extra)}"
                + (hint if "lm_head.weight" in extra else "")
            )

    def _is_redundant(self, name: str) -> bool:
        """Older checkpoints store their rotary frequencies, and some store a tied head twice."""
        if name != "lm_head.weight":
            return name.endswith(".rotary_emb.inv_freq")
        embedding = "model.embed_tokens.weight"
        return self._shapes[name] == self._shapes[embedding] and all(
            a.tobytes() == b.tobytes()
            for a, b in zip(self.chunks(name), self.chunks(embedding), strict=True)
        )


def _weight_files(folder: Path) -> list[Path]:
    if (single := folder / "model.safetensors").exists():
        return [single]
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        raise ModelError(
            f"{folder} has neither {single.name} nor {index.name}; "
            "weights are read from safetensors only"
        )
    try:
        return [
            folder / name
            for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{index} has no readable weight_map: {error!r}") from error


class DummyCheckpoint:
    """Seeded random weights, scaled so that activations stay near 1."""

    def __init__(self, expected: Shapes, dtype: str) -> None:
        if dtype not in _FORMATS.values():
            raise ModelError(f"config.json sets dtype={dtype!r}; use bfloat16, float16 or float32")
        self._shapes = expected
        self._dtype = dtype

    def format(self, name: str) -> str:
        return self._dtype

    def chunks(self, name: str) -> Iterator[NDArray[Any]]:
        shape = self._shapes[name]
        if len(shape) == 1:
            yield np.full(shape, 0 if name.endswith(".bias") else 1, self._dtype)
            return
        random = np.random.default_rng(zlib.crc32(name.encode()))
        spread = math.sqrt(12 / shape[1])  # A uniform variable of width w has variance w^2 / 12.
        # Drawing billions of values takes minutes, so each chunk is the last, shifted by one.
        ranges = list(_row_ranges(shape))
        values = random.random(ranges[0].stop * shape[1] + len(ranges) - 1, np.float32)
        pool = ((values - 0.5) * spread).astype(self._dtype)
        for shift, rows in enumerate(ranges):
            yield pool[shift:][: (rows.stop - rows.start) * shape[1]].reshape(-1, shape[1])
