"""MXFP4 as gpt-oss stores it: each projection of all of a layer's experts in two tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Final

import numpy as np

from fd_backends.contract import MXFP4, QuantizedRows
from fd_backends.models.checkpoints.quantized.base import (
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
    unpack,
)

_BYTES: Final = ("U8", "uint8")  # In a file, and in memory.
_PROJECTIONS: Final = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The matrices whose rows alternate in each stack."""


class Mxfp4(CheckpointFormat):
    """`_blocks` is [E, out, in / 32, 16] with the even input in a byte's low half.

    `_scales` is [E, out, in / 32].
    """

    method = "mxfp4"
    usual = MXFP4
    only_experts = True

    def __init__(self, options: Options) -> None:
        # The tensors show what is quantized, and `dequantize` changes no value.
        options.finish("modules_to_not_convert", "dequantize")

    def open(self, module: Module) -> None:
        return None

    def open_stack(self, module: Module) -> Mapping[str, QuantizedMatrix]:
        matrices = {}
        for stack, parts in _PROJECTIONS.items():
            if not module.has(f"{stack}_blocks"):
                continue
            count, rows, groups, _ = module.expect(f"{stack}_blocks", _BYTES, None, None, None, 16)
            module.expect(f"{stack}_scales", _BYTES, count, rows, groups)
            for expert in range(count):
                for first, part in enumerate(parts):
                    own = range(first, rows, len(parts))
                    matrix = _matrix(module, stack, expert, own, groups)
                    matrices[f"{module.name}.{expert}.{part}"] = matrix
        return matrices


def _matrix(module: Module, stack: str, expert: int, own: range, groups: int) -> QuantizedMatrix:
    """The matrix that has the rows `own` of one expert in a stack."""
    names = f"{stack}_blocks", f"{stack}_scales"

    def read(rows: slice) -> QuantizedRows:
        wanted = own[rows]
        at = slice(expert, expert + 1), slice(wanted[0], wanted[-1] + 1)
        blocks, scales = (module.read(name, *at)[0, :: own.step] for name in names)
        words = np.ascontiguousarray(blocks).reshape(len(wanted), -1).view(np.int32)
        return QuantizedRows(unpack(words, 4), scales.view(MXFP4.scale_format))

    return QuantizedMatrix(
        shape=(len(own), groups * MXFP4.group_size),
        format=MXFP4,
        read=read,
        tensors=tuple(f"{module.name}.{name}" for name in names),
    )
