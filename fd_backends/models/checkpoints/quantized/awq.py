"""AWQ in its `gemm` layout, whose 4-bit codes are packed along the outputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.quantized.base import (
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
    unpack,
)
from fd_backends.models.checkpoints.quantized.gptq import INERT_OPTIONS

# A word's fields hold the outputs 0, 2, 4, 6, 1, 3, 5 and 7. This is the field of each output.
_FIELDS: Final = np.array([0, 4, 1, 5, 2, 6, 3, 7])


class Awq(CheckpointFormat):
    """Reads the checkpoints of AutoAWQ and AutoRound. Channel scales are part of the weights."""

    method = "awq"

    def __init__(self, options: Options, other_sizes: Iterable[object] = ()) -> None:
        options.choose("bits", "w_bit", among=[4], default=4)
        size = options.group_size("group_size", "q_group_size", default=128)
        self._sizes = {size, *(one for one in other_sizes if isinstance(one, int))}
        # A symmetric checkpoint stores its zero points too.
        options.choose("zero_point", among=(True, False), default=True)
        for name in ("version", "format", "checkpoint_format"):
            options.choose(name, among=["gemm"], default="gemm")
        options.choose("pack_dtype", among=["int32"], default="int32")
        options.choose("data_type", among=["int"], default="int")
        if (backend := options.take("backend")) == "llm-awq":  # The others only choose kernels.
            raise options.refusal("backend", backend, "'autoawq'")
        options.finish(*INERT_OPTIONS, "sym", "do_fuse", "fuse_max_seq_len", "modules_to_fuse")
        self.usual = QuantizedFormat(
            codes="int4", group_size=size, scale_format="float16", has_zeros=True
        )

    def open(self, module: Module) -> QuantizedMatrix | None:
        if not module.has("qweight"):
            return None
        inputs, words = module.expect("qweight", ["I32"], None, None)
        size = module.group_size(self._sizes, inputs)
        count = -(-inputs // size)
        module.expect("qzeros", ["I32"], count, words)
        scale_format = module.expect_scales("scales", count, 8 * words)

        def unpacked(tensor: str, height: int, rows: slice) -> NDArray[np.uint8]:
            first, outputs = rows.start // 8, np.arange(rows.start, rows.stop)
            fields = unpack(module.read(tensor, slice(height), slice(first, -(-rows.stop // 8))), 4)
            chosen: NDArray[np.uint8] = fields.T[(outputs // 8 - first) * 8 + _FIELDS[outputs % 8]]
            return chosen

        def read(rows: slice) -> QuantizedRows:
            return QuantizedRows(
                unpacked("qweight", inputs, rows),
                module.read("scales", slice(count), rows).T,
                unpacked("qzeros", count, rows),
            )

        format = dataclasses.replace(self.usual, group_size=size, scale_format=scale_format)
        return QuantizedMatrix(shape=(8 * words, inputs), format=format, read=read)
