"""The option `quantization`: which float weights are rounded while they load, and to what."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from fd_backends.contract import (
    QUANTIZATION_BLOCK,
    ConfigError,
    Ops,
    QuantizationMode,
    QuantizedFormat,
    QuantizedRows,
)
from fd_backends.models.checkpoints.checkpoint import Checkpoint
from fd_backends.models.checkpoints.quantized.base import CheckpointFormat, QuantizedMatrix
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.weights import TensorSpec, WeightSpec


def check_mode(mode: QuantizationMode, stored: CheckpointFormat | None) -> None:
    """Refuse a mode for a quantized checkpoint, unless it chooses other activations for it."""
    if not stored or stored.only_experts or stored.mixes_types:
        return
    bits, rounds = stored.usual.bits, mode.endswith("a8")
    modes = [f"w{bits}a8"] * stored.usual.allows_int8_activations
    modes += [f"wint{bits}"] * stored.int8_activations
    if mode not in modes:
        advice = f"leave the option out, or use {' or '.join(modes)}" if modes else "leave it out"
        raise ConfigError(
            f"quantization={mode!r} does not suit this checkpoint, which is quantized already "
            f"({stored.method}, with {stored.usual.codes} codes"
            f"{' and zero points' * (rounds and stored.usual.has_zeros)}); {advice}"
        )


class Rounding:
    """Shows a checkpoint's float weights as quantized ones. Rows are rounded as they are read.

    A few weights do most harm when they are rounded, and are treated more gently:

    - The head keeps 8 bits, since its errors reach the logits undamped. With w8a8 it also keeps
      float activations, whose rounding would be a large part of that mode's error.
    - In the first sixth of the layers, attention's queries, keys and values keep 8 bits.

    With 4 bits, short scales make up for those bytes.
    """

    def __init__(self, mode: QuantizationMode, ops: Ops, decoder: Decoder) -> None:
        self._mode, self._ops = mode, ops
        self._sensitive = {
            f"layers.{index}.{name}"
            for index in range(len(decoder.layers) // 6)
            for name in ("qkv", "query_latent", "query", "latent")
        }

    def format(self, spec: WeightSpec) -> QuantizedFormat:
        """The format that a weight is rounded to."""
        is_narrow = self._mode in ("wint4", "w4a8") and not spec.is_head
        codes: Any = "int4" if is_narrow and spec.name not in self._sensitive else "int8"
        inputs = spec.tensors[0].shape[1]
        whole_row = inputs + -inputs % QUANTIZATION_BLOCK
        return QuantizedFormat(
            codes=codes,
            group_size=self._ops.quantization_group_sizes[codes] or whole_row,
            short_scales=is_narrow,
            int8_activations=self._mode == "w4a8" or (self._mode == "w8a8" and not spec.is_head),
        )

    def matrix(
        self, checkpoint: Checkpoint, spec: WeightSpec, tensor: TensorSpec
    ) -> QuantizedMatrix:
        """One of a weight's tensors. Every rank rounds whole rows, and so gets the same codes.

        One that is stored quantized keeps its codes, and takes only the mode's activations.
        """
        outputs, inputs = tensor.shape
        format = self.format(spec)
        if stored := checkpoint.matrix(tensor.module):
            rounds = format.int8_activations and stored.format.allows_int8_activations
            own = dataclasses.replace(stored.format, int8_activations=rounds)
            return dataclasses.replace(stored, format=own)

        def read(rows: slice) -> QuantizedRows:
            part = range(rows.start, rows.stop), range(inputs)
            first, *more = checkpoint.chunks(f"{tensor.module}.weight", part)
            rounded = self._ops.round_weights(np.vstack([first, *more]) if more else first, format)
            return rounded._replace(codes=rounded.codes[:, :inputs])

        return QuantizedMatrix(shape=(outputs, inputs), format=format, read=read)
