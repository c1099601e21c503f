"""Choosing a quantized checkpoint's reader, and showing its modules as plain weights."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Collection, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError, QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.formats import StoredTensors
from fd_backends.models.checkpoints.quantized.auto_round import AutoRound
from fd_backends.models.checkpoints.quantized.awq import Awq
from fd_backends.models.checkpoints.quantized.base import (
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
)
from fd_backends.models.checkpoints.quantized.compressed_tensors import CompressedTensors
from fd_backends.models.checkpoints.quantized.fp8 import BlockFp8
from fd_backends.models.checkpoints.quantized.gguf import Gguf
from fd_backends.models.checkpoints.quantized.gptq import Gptq
from fd_backends.models.checkpoints.quantized.mxfp4 import Mxfp4

CONFIG_KEYS: Final = ("quantization_config", "compression_config")
"""The keys of `config.json` that describe a checkpoint's quantization. The second is older."""
_READERS: Final[Mapping[str, Any]] = {
    reader.method: reader
    for reader in (Gptq, Awq, CompressedTensors, BlockFp8, AutoRound, Mxfp4, Gguf)
} | {"intel/auto-round": AutoRound}


def read_format(config: Mapping[str, Any]) -> CheckpointFormat | None:
    """Check what `config.json` says about quantization. None stands for a float checkpoint."""
    if config.get("quantization"):  # MLX's key.
        raise ModelError(
            f"the checkpoint is quantized in a format that is not supported (quantization="
            f"{config['quantization']!r:.80}); supported: {', '.join(_READERS)}"
        )
    key = next((key for key in CONFIG_KEYS if config.get(key)), None)
    if key is None:
        return None
    options = Options(config[key], key)
    method = options.choose("quant_method", "method", among=_READERS)
    reader: CheckpointFormat = _READERS[method](options)
    return reader


class QuantizedTensors(StoredTensors):
    """Stored tensors, of which those of each quantized module appear as one float32 `weight`."""

    def __init__(self, stored: StoredTensors, matrices: Mapping[str, QuantizedMatrix]) -> None:
        self._stored, self.matrices = stored, matrices
        hidden = {name for matrix in matrices.values() for name in matrix.tensors}
        self.shapes = {name: shape for name, shape in stored.shapes.items() if name not in hidden}
        self.shapes |= {name: matrix.shape for name, matrix in matrices.items()}
        self.dtypes = stored.dtypes | dict.fromkeys(matrices, "float32")

    def read(self, name: str, at: tuple[slice, ...]) -> NDArray[Any]:
        if matrix := self.matrices.get(name):
            return matrix.dequantize(at[0])[:, at[1]]
        return self._stored.read(name, at)


def find_matrices(
    stored: StoredTensors,
    format: CheckpointFormat,
    wanted: Collection[str],
    skipped: tuple[str, ...],
) -> dict[str, QuantizedMatrix]:
    """Open every quantized module, by the name that its float weight would have.

    `wanted` names the tensors that the model has a place for, and `skipped` the prefixes to omit.
    """
    matrices = {}
    kept = (name for name in stored.shapes if not name.startswith(skipped))
    for name in dict.fromkeys(name.rpartition(".")[0] for name in kept):
        if matrix := format.open(module := Module(stored, name)):
            if module.has("weight") and f"{name}.weight" not in module.used:
                raise ModelError(f"{name} has both a quantized weight and a plain one")
            # AutoGPTQ gives every module a bias, which is 0 where the model has none.
            if (
                module.has("bias")
                and f"{name}.bias" not in wanted
                and not module.read("bias").any()
            ):
                module.skip("bias")
            matrices[f"{name}.weight"] = dataclasses.replace(matrix, tensors=tuple(module.used))
        matrices |= {f"{own}.weight": one for own, one in format.open_stack(module).items()}
    if not matrices:
        raise ModelError(
            f"the model's quantization_config has quant_method={format.method!r}, but none of "
            "these weights is stored in that format. If the weights are floats, and that entry or "
            'quantize_config.json is a leftover, pass hf_overrides={"quantization_config": null}'
        )
    return matrices


def dummy_matrix(name: str, shape: tuple[int, ...], usual: QuantizedFormat) -> QuantizedMatrix:
    """Make a weight of seeded random codes, scaled so that activations stay near 1."""
    outputs, inputs = shape
    format = dataclasses.replace(usual, group_size=min(usual.group_size or inputs, inputs))

    def read(rows: slice) -> QuantizedRows:
        random = np.random.default_rng(zlib.crc32(name.encode()))
        if format.codes == "fp8":
            run = random.standard_normal(outputs + inputs).astype("float8_e4m3fn").view(np.uint8)
        else:
            run = random.integers(1, 1 << format.bits, outputs + inputs, np.uint8)
        spread = float(format.code_values()[run].std()) * math.sqrt(inputs)
        sizes = rows.stop - rows.start, -(-inputs // format.group_size)
        return QuantizedRows(
            np.lib.stride_tricks.sliding_window_view(run, inputs)[rows],  # As in `DummyTensors`.
            np.full(sizes, 1 / spread, format.scale_format),
            np.full(sizes, format.zero, np.uint8) if format.has_zeros else None,
        )

    return QuantizedMatrix(shape=(outputs, inputs), format=format, read=read)
