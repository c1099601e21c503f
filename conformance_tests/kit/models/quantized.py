"""Quantized twins of the tiny models. The reference of each runs on its dequantized weights."""

from __future__ import annotations

import json
import math
import shutil
import zlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Final

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from conformance_tests.kit.models.checkpoints import Model
from fd_backends.contract import QuantizedFormat, weight_files
from fd_backends.ops import NumpyOps

Tensors = dict[str, NDArray[Any]]
_GROUP: Final = 32
_PRODUCTS: Final = (
    "_proj", "in_proj_qkv", "in_proj_z", "in_proj_qkvz", "kv_a_proj_with_mqa",
    "per_layer_model_projection", "per_layer_input_gate", "per_layer_projection",
)  # fmt: skip
"""How the names end of the modules that quantization rounds."""


def _is_product(name: str) -> bool:
    return name.endswith(tuple(f"{module}.weight" for module in _PRODUCTS))


def _is_stack(name: str) -> bool:
    """Whether it holds one projection of all experts: [E, out, in], or in gpt-oss [E, in, out]."""
    return name.endswith(("experts.gate_up_proj", "experts.down_proj"))


def stored_weights(model: Model) -> Tensors:
    """All of a checkpoint's tensors, by name."""
    return {k: v for path in weight_files(model.folder) for k, v in load_file(path).items()}


def _copy(model: Model, name: str, weights: Tensors, **config: Any) -> Path:
    folder = model.folder.with_name(f"{model.folder.name}-{name}")
    shutil.copytree(
        model.folder, folder, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True
    )
    (folder / "config.json").write_text(json.dumps(model.config | config))
    # safetensors writes an array's memory as it lies, whatever its order.
    in_order = {key: np.asarray(weight, order="C") for key, weight in weights.items()}
    save_file(in_order, folder / "model.safetensors", {"format": "pt"})
    return folder


def dequantized_twin(model: Model, name: str, folder: Path, dequantized: Tensors) -> Model:
    """The model in `folder`, whose reference has these weights."""
    wide = {key: weight.astype(np.float32) for key, weight in dequantized.items()}
    return Model(
        f"{model.name}-{name}", folder, reference_folder=_copy(model, f"{name}-reference", wide)
    )


def _kept_in_8_bits(weights: Tensors, depth: int, one_by_one: bool) -> tuple[str, ...]:
    """The beginnings of the names of the layers' tensors that a 4-bit mode spares."""
    names = []
    for index in range(depth):
        layer = f"model.layers.{index}"
        if one_by_one and f"{layer}.self_attn.v_proj.weight" in weights:
            names.append(f"{layer}.self_attn.v_proj")
        elif index < depth // 6:
            names += [f"{layer}.self_attn.{part}" for part in "qkv"]
        if one_by_one and depth >= 12 and index in (0, depth - 1):
            more = ["self_attn.o"] if index == 0 else ["mlp.gate", "mlp.up", "mlp.gate_up"]
            names += [f"{layer}.{part}_proj" for part in (*more, "mlp.down")]
    return (*names,)


def rounded_model(
    model: Model, mode: str, group_sizes: Mapping[str, int], *, joins: bool = True
) -> Model:
    """The model as the option `quantization` should leave it, by docs/models.md.

    `joins` says whether the backend has `concat_columns`.
    """
    weights, tied = stored_weights(model), model.config["tie_word_embeddings"]
    spared = _kept_in_8_bits(weights, model.config["num_hidden_layers"], joins and mode == "w4a8")
    for name, weight in weights.items():
        is_table = name == "model.embed_tokens.weight"
        is_head = name == "lm_head.weight" or (is_table and tied)
        is_rounded = _is_product(name) or _is_stack(name) or "embed_tokens_per_layer" in name
        if is_table or is_head or (is_rounded and "kv_b_proj" not in name):
            is_narrow = "4" in mode and not is_head
            codes: Any = "int4" if is_narrow and not name.startswith(spared) else "int8"
            by_input = _is_stack(name) and model.config["model_type"] == "gpt_oss"
            rows = weight.swapaxes(1, 2) if by_input else weight
            inputs = rows.shape[-1]
            size = group_sizes[codes] or inputs + -inputs % 32
            format = QuantizedFormat(codes=codes, group_size=size, short_scales=is_narrow)
            rounded = NumpyOps().round_weights(rows.reshape(-1, inputs), format)
            rows = rounded.dequantize(format)[:, :inputs].reshape(rows.shape)
            weights[name] = rows.swapaxes(1, 2).copy() if by_input else rows
    twin = dequantized_twin(
        model, "-".join([mode, *map(str, group_sizes.values())]), model.folder, weights
    )
    twin.quantization = mode
    return twin


def _packed(fields: NDArray[Any]) -> NDArray[np.int32]:
    """Put each eight 4-bit fields of the last axis into an int32, the first in its low bits."""
    words = fields.astype(np.uint32).reshape(len(fields), -1, 8) << 4 * np.arange(
        8, dtype=np.uint32
    )
    return np.asarray(words.sum(axis=2, dtype=np.uint32)).view(np.int32)


def _gptq(
    module: str, outputs: int, inputs: int, size: int = _GROUP, desc_act: bool = True
) -> tuple[Tensors, NDArray[Any]]:
    """Asymmetric. With `desc_act`, modules that share their input share its order."""
    random = np.random.default_rng(zlib.crc32(module.encode()))
    sharing = module.rpartition(".")[0] + str(module.endswith(("o_proj", "down_proj")))
    order = np.random.default_rng(zlib.crc32(sharing.encode())).permutation(inputs)
    groups = (order if desc_act else np.arange(inputs)) // size
    codes = random.integers(16, size=(outputs, inputs))
    zeros = random.integers(6, 10, (outputs, groups.max() + 1))
    scales = (random.uniform(0.1, 0.35, zeros.shape) / math.sqrt(inputs)).astype(np.float16)
    tensors: Tensors = {
        "qweight": _packed(codes).T,
        "qzeros": _packed(zeros.T - 1),
        "scales": scales.T,
        "g_idx": groups.astype(np.int32),
    }
    return tensors, (codes - zeros[:, groups]) * scales[:, groups].astype(np.float64)


def _int8_rows(module: str, outputs: int, inputs: int) -> tuple[Tensors, NDArray[Any]]:
    random = np.random.default_rng(zlib.crc32(module.encode()))
    codes = random.integers(-128, 128, (outputs, inputs), np.int8)
    scales = (random.uniform(0.008, 0.02, (outputs, 1)) / math.sqrt(inputs)).astype(np.float32)
    return {"weight": codes, "weight_scale": scales}, codes * scales


def _fp8_blocks(
    module: str, outputs: int, inputs: int, size: int = _GROUP
) -> tuple[Tensors, NDArray[Any]]:
    random = np.random.default_rng(zlib.crc32(module.encode()))
    codes = (64 * random.standard_normal((outputs, inputs))).astype(ml_dtypes.float8_e4m3fn)
    blocks = -(-outputs // size), -(-inputs // size)
    scales = (random.uniform(0.008, 0.024, blocks) / math.sqrt(inputs)).astype(np.float32)
    each = np.kron(scales, np.ones((size, size)))[:outputs, :inputs]
    return {"weight": codes, "weight_scale_inv": scales}, codes.astype(np.float64) * each


_WRITERS: Final[dict[str, tuple[Callable[..., tuple[Tensors, NDArray[Any]]], dict[str, Any]]]] = {
    "gptq": (
        _gptq,
        {"quant_method": "gptq", "bits": 4, "group_size": _GROUP, "sym": False, "desc_act": True},
    ),
    "gptq-128": (
        partial(_gptq, size=128, desc_act=False),
        {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": False, "desc_act": False},
    ),
    "fp8-128": (
        partial(_fp8_blocks, size=128),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "fp8": (_fp8_blocks, {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]}),
    "int8": (
        _int8_rows,
        {
            "quant_method": "compressed-tensors",
            "format": "int-quantized",
            "config_groups": {"all": {"targets": ["Linear"], "weights": {"strategy": "channel"}}},
        },
    ),
}


def _mxfp4_experts(model: Model, seed: str) -> Model:
    stored, dequantized = stored_weights(model), stored_weights(model)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in filter(_is_stack, [*stored]):
        count, inputs, outputs = stored.pop(name).shape
        random = np.random.default_rng(zlib.crc32((seed + name).encode()))
        codes = random.integers(16, size=(count, outputs, inputs // 32, 32), dtype=np.uint8)
        powers = random.integers(-3, 0, codes.shape[:-1]) - round(math.log2(inputs) / 2)
        stored[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = (powers + 127).astype(np.uint8)
        values = np.where(codes < 8, 1, -1) * sizes[codes % 8] * 2.0 ** powers[..., None]
        dequantized[name] = values.reshape(count, outputs, inputs).swapaxes(1, 2).copy()
    folder = _copy(model, "mxfp4", stored, quantization_config={"quant_method": "mxfp4"})
    return dequantized_twin(model, "mxfp4", folder, dequantized)


def quantized_checkpoint(model: Model, format: str) -> Model:
    """The model with random codes in its layers' products, stored in a format of `_WRITERS`.

    With "mxfp4", only gpt-oss's experts have codes.
    """
    seed = model.recipe.seed if model.recipe else ""
    if format == "mxfp4":
        return _mxfp4_experts(model, seed)
    write, config = _WRITERS[format]
    stored, dequantized = stored_weights(model), stored_weights(model)
    for name in filter(_is_product, [*stored]):
        module = name.removesuffix(".weight")
        tensors, dequantized[name] = write(seed + module, *stored.pop(name).shape)
        stored |= {f"{module}.{key}": np.ascontiguousarray(one) for key, one in tensors.items()}
    return dequantized_twin(
        model, format, _copy(model, format, stored, quantization_config=config), dequantized
    )
