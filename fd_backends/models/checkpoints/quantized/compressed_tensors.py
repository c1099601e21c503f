"""compressed-tensors, which llm-compressor writes: packed integers, int8 and FP8."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import regex
from numpy.typing import NDArray

from fd_backends.contract import ModelError, QuantizedFormat, QuantizedRows
from fd_backends.models.checkpoints.quantized.base import (
    AUTO_ROUND_NOTES,
    CheckpointFormat,
    Module,
    Options,
    QuantizedMatrix,
    unpack,
)
from fd_backends.models.checkpoints.quantized.fp8 import per_row, read_fp8_codes

_LAYOUTS: Final = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_MATCH_SECONDS: Final = 1.0


@dataclass(frozen=True, kw_only=True, slots=True)
class _Scheme:
    """One entry of `config_groups`."""

    targets: list[str]
    format: QuantizedFormat
    height: int
    """How many rows share their scales. 0 stands for all of them."""
    scattered: bool
    rounds_activations: bool
    int8_activations: bool


def _read_scheme(values: object, place: str) -> _Scheme:
    group = Options(values, place)
    if group.take("weights") is None:
        raise group.refusal("weights", None, "only groups that quantize weights")
    weights = Options(dict(values)["weights"], f"{place}.weights")  # type: ignore[call-overload]
    targets = group.take("targets")
    if not (isinstance(targets, list) and all(isinstance(target, str) for target in targets)):
        raise group.refusal("targets", targets, "a list of names and patterns")
    group.choose("format", among=_LAYOUTS, default=_LAYOUTS[0])
    activations = group.take("input_activations")
    has_8_bits = isinstance(activations, dict) and activations.get("num_bits", 8) == 8
    group.finish()

    is_float = weights.choose("type", among=("int", "float"), default="int") == "float"
    bits = weights.choose("num_bits", among=[8] if is_float else [4, 8], default=8)
    symmetric = weights.choose(
        "symmetric", among=[True] if is_float else [True, False], default=True
    )
    strategy = weights.choose("strategy", among=("tensor", "channel", "group", "block"))
    height, size = int(strategy != "tensor"), 0
    if strategy == "group":
        size = weights.group_size("group_size")
    elif strategy == "block":
        height, size = weights.block("block_structure")
    else:
        weights.choose("group_size", among=[-1], default=-1)
    order = weights.choose(
        "actorder", among=(False, "weight", "static", True, "group", "dynamic"), default=False
    )
    weights.finish("observer", "observer_kwargs", "scale_dtype", "zp_dtype")
    format = QuantizedFormat(
        codes="fp8" if is_float else "int4" if bits == 4 else "int8",
        group_size=size,
        has_zeros=not symmetric,
    )
    return _Scheme(
        targets=targets,
        format=format,
        height=height,
        scattered=order in (True, "group", "dynamic"),
        rounds_activations=bool(activations),
        int8_activations=bool(activations) and has_8_bits and format.allows_int8_activations,
    )


class CompressedTensors(CheckpointFormat):
    """Reads checkpoints whose `config_groups` give each module a scheme."""

    method = "compressed-tensors"

    def __init__(self, options: Options) -> None:
        options.choose("format", among=(*_LAYOUTS, "mixed-precision"))
        options.choose("quantization_status", among=("compressed", "frozen"), default="compressed")
        groups = options.take("config_groups")
        if not (isinstance(groups, dict) and groups):
            raise options.refusal("config_groups", groups, "one or more named schemes")
        self._schemes = [
            _read_scheme(values, f"quantization_config.config_groups.{name}")
            for name, values in groups.items()
        ]
        sparsity = options.take("sparsity_config")
        if sparsity and not (isinstance(sparsity, dict) and sparsity.get("format") == "dense"):
            raise options.refusal("sparsity_config", sparsity, "only the format 'dense'")
        options.finish(
            "ignore",  # The tensors show which modules are quantized.
            "version",
            "global_compression_ratio",
            "run_compressed",
            "dequantize",
            "use_optimized_inference",
            *AUTO_ROUND_NOTES,
        )
        self.usual = self._schemes[0].format
        self.rounds_activations = any(scheme.rounds_activations for scheme in self._schemes)
        self.int8_activations = all(scheme.int8_activations for scheme in self._schemes)

    def _scheme_of(self, name: str) -> _Scheme:
        """A target that is a module's name comes first, then a pattern, and then a class."""
        kind = "Embedding" if "embed" in name else "Linear"
        for matches in (name.__eq__, lambda target: _matches(target, name), kind.__eq__):
            for scheme in self._schemes:
                if any(map(matches, scheme.targets)):
                    return scheme
        raise ModelError(f"{name} is quantized, but no entry of config_groups targets it")

    def open(self, module: Module) -> QuantizedMatrix | None:
        packed = module.has("weight_packed")
        if not packed and module.dtype("weight") not in ("I8", "F8_E4M3"):
            return None
        scheme = self._scheme_of(module.name)
        outputs, inputs = _check_codes(module, scheme.format, packed)
        height, size = scheme.height or outputs, min(scheme.format.group_size or inputs, inputs)
        bands, count = -(-outputs // height), -(-inputs // size)
        scale_format = module.expect_scales("weight_scale", bands, count)
        format = dataclasses.replace(scheme.format, group_size=size, scale_format=scale_format)
        if format.has_zeros:
            _check_zeros(module, format, bands, count)
        elif module.has("weight_zero_point") and module.read("weight_zero_point").any():
            raise ModelError(f"{module.name} has zero points, but its scheme is symmetric")
        if scheme.scattered:
            module.expect("weight_g_idx", ["I32", "I64"], inputs)
        module.skip("weight_zero_point", "input_scale", "input_zero_point")

        def read(rows: slice) -> QuantizedRows:
            zeros = None
            if format.has_zeros:
                zeros = per_row(_read_zeros(module, format), rows, height, count)
            scales = per_row(module.read("weight_scale"), rows, height, count)
            return QuantizedRows(_read_codes(module, format, rows, inputs), scales, zeros)

        groups = module.scattered_groups("weight_g_idx", inputs, size, count)
        return QuantizedMatrix(
            shape=(outputs, inputs), format=format, read=read, scattered_groups=groups
        )


def _matches(target: str, name: str) -> bool:
    try:
        return target.startswith("re:") and bool(
            regex.match(target.removeprefix("re:"), name, timeout=_MATCH_SECONDS)
        )
    except (regex.error, TimeoutError) as error:
        raise ModelError(f"the target {target!r:.60} of config_groups fails: {error}") from error


def _check_codes(module: Module, format: QuantizedFormat, packed: bool) -> tuple[int, int]:
    """Return the weight's outputs and inputs."""
    if packed and format.codes != "fp8":
        module.expect("weight_shape", ["I32", "I64"], 2)
        outputs, inputs = module.read("weight_shape").tolist()
        module.expect("weight_packed", ["I32"], outputs, -(-inputs * format.bits // 32))
    else:
        dtype = "F8_E4M3" if format.codes == "fp8" else "I8"
        outputs, inputs = module.expect("weight", [dtype], None, None)
    return outputs, inputs


def _read_codes(module: Module, format: QuantizedFormat, rows: slice, inputs: int) -> NDArray[Any]:
    """Packed codes are unsigned already, and those in a plain int8 tensor are signed."""
    if format.codes == "fp8":
        return read_fp8_codes(module, rows, inputs)
    if module.has("weight_packed"):
        words = module.read("weight_packed", rows, slice(-(-inputs * format.bits // 32)))
        return unpack(words, format.bits)[:, :inputs]
    return _unsigned(module, "weight", module.read("weight", rows, slice(inputs)), format)


def _unsigned(
    module: Module, tensor: str, signed: NDArray[np.int8], format: QuantizedFormat
) -> NDArray[np.uint8]:
    codes = signed.view(np.uint8) + np.uint8(format.zero)
    if int(codes.max()) >> format.bits:
        raise ModelError(f"{module.name}.{tensor} has values that do not fit {format.bits} bits")
    return codes


def _check_zeros(module: Module, format: QuantizedFormat, bands: int, count: int) -> None:
    """Zero points are packed along the outputs, or else stored as the scales are."""
    if module.dtype("weight_zero_point") == "I32":
        module.expect("weight_zero_point", ["I32"], -(-bands * format.bits // 32), count)
    else:
        module.expect(
            "weight_zero_point", ["I8"], *([1] if bands == count == 1 else [bands, count])
        )


def _read_zeros(module: Module, format: QuantizedFormat) -> NDArray[np.uint8]:
    stored = module.read("weight_zero_point")
    if stored.dtype == np.int32:
        return unpack(stored.T, format.bits).T
    return _unsigned(module, "weight_zero_point", stored, format)
