"""AutoRound's own format, which stores GPTQ's, AWQ's or FP8 tensors under options of its own."""

from __future__ import annotations

from typing import Any, Final

from fd_backends.contract import QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.quantized.awq import Awq
from fd_backends.models.checkpoints.quantized.base import (
    ACTIVATION_OPTIONS,
    AUTO_ROUND_NOTES,
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
)
from fd_backends.models.checkpoints.quantized.fp8 import BlockFp8, per_row, read_fp8_codes
from fd_backends.models.checkpoints.quantized.gptq import Gptq

_LAYOUTS: Final = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptq:exllamav2": "gptq",
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round:exllamav2": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
    "auto_round:fp8": "fp8",
    "auto_round:fp8_static": "fp8",
}
"""What each `packing_format` stores."""


class AutoRound(CheckpointFormat):
    """Reads AutoRound's default export, with the reader that its `packing_format` calls for."""

    method = "auto-round"

    def __init__(self, options: Options) -> None:
        is_float = options.choose("data_type", among=("int", "fp", "fp8"), default="int") != "int"
        packing, older = options.take("packing_format"), options.take("backend")
        usual = "auto_round:fp8" if is_float else "auto_round:auto_gptq"
        packing = packing or (usual if older in (None, "auto") else older)
        known = [name for name, layout in _LAYOUTS.items() if (layout == "fp8") == is_float]
        if packing not in known:
            raise options.refusal("packing_format", packing, ", ".join(map(repr, known)))
        activation_bits = options.take("act_bits", default=16)
        self.rounds_activations = activation_bits not in (16, 32)
        per_module = _module_options(options)
        self._reader = (
            _fp8_reader(options)
            if is_float
            else _integer_reader(options, _LAYOUTS[packing], per_module)
        )
        options.finish(*AUTO_ROUND_NOTES, *ACTIVATION_OPTIONS)
        self.usual = self._reader.usual
        self.int8_activations = activation_bits == 8 and self.usual.allows_int8_activations

    def open(self, module: Module) -> QuantizedMatrix | None:
        return self._reader.open(module)


def _module_options(options: Options) -> dict[str, dict[str, Any]]:
    """The quantized modules that have options of their own. Their tensors show the rest."""
    if not isinstance(extra := options.take("extra_config", default={}), dict):
        raise options.refusal("extra_config", extra, "an object")
    modules = {}
    for name, values in extra.items():
        own = Options(values, f"quantization_config.extra_config.{name}")
        if own.take("bits") in (16, 32):
            continue
        own.choose("data_type", among=("int", "fp", "fp8"), default="int")
        own.finish("group_size", "sym", "scale_dtype", *ACTIVATION_OPTIONS)
        modules[name] = {key: values[key] for key in ("bits", "group_size", "sym") if key in values}
    return modules


def _integer_reader(
    options: Options, layout: str, per_module: dict[str, dict[str, Any]]
) -> CheckpointFormat:
    sizes = {name: options.take(name) for name in ("bits", "group_size", "sym")}
    if layout == "awq":
        return Awq(Options(sizes), [own.get("group_size") for own in per_module.values()])
    return Gptq(Options(sizes | {"checkpoint_format": layout, "dynamic": per_module}))


def _fp8_reader(options: Options) -> CheckpointFormat:
    options.choose("bits", among=[8], default=8)
    options.choose("sym", among=[True], default=True)
    options.choose("fmt", among=["e4m3"], default="e4m3")
    options.take("activation_scheme")
    if block := options.take("weight_block_size"):
        options.take("group_size")
        return BlockFp8(Options({"weight_block_size": block}))
    options.choose("group_size", among=(0, -1), default=0)
    return _RowFp8()


class _RowFp8(CheckpointFormat):
    """FP8 with one scale for each tensor, or for each row."""

    method = "fp8"
    usual = QuantizedFormat(codes="fp8", group_size=0, scale_format="float32")

    def open(self, module: Module) -> QuantizedMatrix | None:
        if module.dtype("weight") != "F8_E4M3":
            return None
        outputs, inputs = module.expect("weight", ["F8_E4M3"], None, None)
        is_per_row = module.has("weight_scale") and module.read("weight_scale").size > 1
        height = 1 if is_per_row else outputs
        scale_format = module.expect_scales("weight_scale", outputs // height, 1)
        module.skip("input_scale")

        def read(rows: slice) -> QuantizedRows:
            scales = per_row(module.read("weight_scale"), rows, height, 1)
            return QuantizedRows(read_fp8_codes(module, rows, inputs), scales)

        format = QuantizedFormat(codes="fp8", group_size=inputs, scale_format=scale_format)
        return QuantizedMatrix(shape=(outputs, inputs), format=format, read=read)
