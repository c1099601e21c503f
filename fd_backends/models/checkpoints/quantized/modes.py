"""The option `quantization`: which float weights are rounded while they load, and to what."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, Final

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

_DEEP: Final = 12  # With fewer layers, the weights at both ends would be much of the model.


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


def _sensitive_modules(decoder: Decoder, *, in_pieces: bool) -> Iterator[str]:
    """Name the layers' modules that keep 8 bits among weights of 4, as they do most harm.

    The values' projection reads a few huge activations through weights so small that 4 bits lose
    them: in SmolLM2 it causes a quarter of the error. If products can be cut `in_pieces`, it keeps
    8 bits in every layer. So do, in a deep model, the first layer's two outputs and the last MLP.
    If they cannot, or a layer has no `v_proj` of its own, the whole projection to queries, keys and
    values keeps 8 bits in the first sixth of the layers.
    """
    depth = len(decoder.layers)
    ends = {"layers.0.output", "layers.0.down"}
    ends |= {f"layers.{depth - 1}.{name}" for name in ("gate_up", "down")}
    early = {
        f"layers.{index}.{name}"
        for index in range(depth // 6)
        for name in ("qkv", "query_latent", "query", "latent")
    }
    for spec in decoder.weights():
        modules = [tensor.module for tensor in spec.tensors]
        values = [module for module in modules if module.endswith(".v_proj")]
        is_end = spec.name in ends and spec.role == "linear" and depth >= _DEEP
        if in_pieces and values and spec.divisible:
            yield from values
        elif spec.name in early or (in_pieces and is_end):
            yield from modules


class Rounding:
    """Shows a checkpoint's float weights as quantized ones. Rows are rounded as they are read.

    The head keeps 8 bits, since its errors reach the logits undamped. With w8a8 it also keeps
    float activations, whose rounding would be a large part of that mode's error. In the 4-bit modes
    the `_sensitive_modules` keep 8 bits too, and scales outside the head take only one byte each.
    """

    def __init__(self, mode: QuantizationMode, ops: Ops, decoder: Decoder, *, joins: bool) -> None:
        """`joins` says whether the ops can join the results of a product that is cut in pieces."""
        self._mode, self._ops = mode, ops
        # On the accelerators that run wint4, each piece would cost launches.
        self.in_pieces = joins and mode == "w4a8"
        """Whether the modules of one product may get different formats."""
        self._sensitive = {*_sensitive_modules(decoder, in_pieces=self.in_pieces)}

    def _format(self, spec: WeightSpec, tensor: TensorSpec) -> QuantizedFormat:
        is_narrow = self._mode in ("wint4", "w4a8") and not spec.is_head
        codes: Any = "int4" if is_narrow and tensor.module not in self._sensitive else "int8"
        inputs = tensor.shape[1]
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
        format = self._format(spec, tensor)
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
