"""FP8 with a scale for each block, as DeepSeek and Qwen publish it."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelError, QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.quantized.base import (
    ACTIVATION_OPTIONS,
    AUTO_ROUND_NOTES,
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
)


def read_fp8_codes(module: Module, rows: slice, inputs: int) -> NDArray[np.uint8]:
    """Read some rows of a module's E4M3 weight, as bytes."""
    codes = module.read("weight", rows, slice(inputs))
    if (codes & 0x7F).max() == 0x7F:
        raise ModelError(f"the weight {module.name}.weight holds NaN")
    return codes


def per_row(blocks: NDArray[Any], rows: slice, height: int, count: int) -> NDArray[Any]:
    """Give each of some rows the `count` values of its band, which is `height` rows high."""
    return blocks.reshape(-1, count).take(np.arange(rows.start, rows.stop) // height, axis=0)


class BlockFp8(CheckpointFormat):
    """Reads checkpoints with `weight_scale_inv`. Despite its name, that multiplies the codes."""

    method = "fp8"
    rounds_activations = True

    def __init__(self, options: Options) -> None:
        self._height, size = options.block("weight_block_size")
        options.choose("fmt", among=["e4m3"], default="e4m3")
        options.choose("activation_scheme", among=("dynamic", "static"), default="dynamic")
        options.choose("scale_fmt", among=("float", "ue8m0"), default="float")
        options.choose("expert_dtype", among=["fp8"], default="fp8")
        # AutoRound says the same again, in its own words.
        options.choose("bits", among=[8], default=8)
        options.choose("data_type", among=("fp", "fp8"), default="fp")
        options.choose("sym", among=[True], default=True)
        options.finish(
            *AUTO_ROUND_NOTES, *ACTIVATION_OPTIONS, "group_size", "extra_config",
            # The tensors show which modules are quantized.
            "modules_to_not_convert", "ignored_layers", "modules_to_convert", "dequantize",
        )  # fmt: skip
        self.usual = QuantizedFormat(codes="fp8", group_size=size, scale_format="float32")

    def open(self, module: Module) -> QuantizedMatrix | None:
        if module.dtype("weight") != "F8_E4M3":
            return None
        outputs, inputs = module.expect("weight", ["F8_E4M3"], None, None)
        height, count = self._height, -(-inputs // self.usual.group_size)
        scale_format = module.expect_scales("weight_scale_inv", -(-outputs // height), count)
        module.skip("activation_scale", "input_scale")

        def read(rows: slice) -> QuantizedRows:
            scales = per_row(module.read("weight_scale_inv"), rows, height, count)
            return QuantizedRows(read_fp8_codes(module, rows, inputs), scales)

        format = dataclasses.replace(self.usual, scale_format=scale_format)
        return QuantizedMatrix(shape=(outputs, inputs), format=format, read=read)
