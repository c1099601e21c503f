"""The tiny models as GGUF files, laid out as llama.cpp's converter does, by the `gguf` package."""

from __future__ import annotations

import collections
import json
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Final

import gguf
import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.models.checkpoints import Model
from conformance_tests.kit.models.gguf_metadata import ARCHITECTURES, metadata_of
from conformance_tests.kit.models.quantized import Tensors, dequantized_twin, stored_weights
from conformance_tests.kit.models.recipes import Recipe
from fd_backends.contract import QuantizedFormat
from fd_backends.engine.lifecycle.model_files import ModelFiles
from fd_backends.kernels.quantized_cases import random_gguf_rows

QUANTIZED_TYPES: Final = ("Q6_K", "Q4_K", "Q5_0", "Q5_K", "Q4_1", "Q8_0", "Q5_1", "Q4_0", "MXFP4")
_BY_HAND: Final = {
    "router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale",
    "linear_attn.dt_bias": "ssm_dt.bias", "layer_scalar": "layer_output_scale.weight",
    "self_attn.sinks": "attn_sinks.weight", "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    "mlp.moe_statics.e_score_correction_bias": "exp_probs_b.bias",
}  # fmt: skip
_EXPERT: Final = re.compile(r"(.*experts)\.(\d+)\.(\w+)\.weight")


def with_whole_groups(recipe: Recipe) -> Recipe:
    """A model whose widths GGUF's types can hold. Two ranks cut through a group of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 64}
    sizes |= {"head_dim": 64, "linear_value_head_dim": 64}
    return recipe.but("gguf", **{key: size for key, size in sizes.items() if key in recipe.config})


def gguf_twin(model: Model, types: Sequence[str] = QUANTIZED_TYPES) -> Model:
    """The model with random codes in its matrices, which take these types in turn if they fit."""
    weights, stored = stored_weights(model), {}
    seed = model.recipe.seed if model.recipe else ""
    # To follow each value through the conversion, it gets the number of its place.
    starts = np.cumsum([0, *(one.size for one in weights.values())])
    values = np.concatenate([one.astype(np.float32).ravel() for one in weights.values()])
    numbers = {
        name: np.arange(start, start + one.size).reshape(one.shape)
        for (name, one), start in zip(weights.items(), starts, strict=False)
    }
    turn = 0
    for name, places in _converted(numbers, model.config).items():
        fitting = [t for t in types if not places.shape[-1] % _group_size(t)]
        is_small = re.search("gate_inp|conv1d|bias|probs|ssm_(b|a)|attn_._b", name)
        if places.ndim == 1 or is_small or not fitting:
            stored[name] = _shifted(name, values[places], model.config), "F32"
            continue
        turn += "ffn_up_exps" not in name  # An expert's gate and up share a type.
        kind = stored.get(name.replace("up_exps", "gate_exps"), (0, fitting[turn % len(fitting)]))[
            1
        ]
        kind = stored.get(name.replace("gate_exps", "up_exps"), (0, kind))[1]
        stored[name] = _random_tensor(seed + name, values[places], kind), kind
        values[places] = gguf.dequantize(stored[name][0], gguf.GGMLQuantizationType[kind])
    label = "-".join(["gguf", *types])
    path = model.folder.with_name(f"{model.folder.name}-{label}.gguf")
    keys, factors = metadata_of(model.config)
    architecture = ARCHITECTURES[model.config["model_type"]]
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    stored |= {name: (one, "F32") for name, one in factors.items()}
    write_gguf(path, architecture, metadata | _vocabulary(model), stored)
    twin = dequantized_twin(
        model, label, model.folder, {n: values[at] for n, at in numbers.items()}
    )
    twin.folder, twin.config = path, ModelFiles(path, None).config(None)
    return twin


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, tuple[NDArray[Any], str]],
    **options: Any,
) -> None:
    """Write tensors, each with its type. `options` are those of `gguf.GGUFWriter`."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (array, kind) in tensors.items():
        writer.add_tensor(
            name, np.ascontiguousarray(array), raw_dtype=gguf.GGMLQuantizationType[kind]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _group_size(kind: str) -> int:
    return int(gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0])


def _random_tensor(name: str, like: NDArray[np.float32], kind: str) -> NDArray[Any]:
    """The package cannot round to the K types, so the codes are random, with the same spread."""
    if kind in ("F32", "F16", "BF16", "MXFP4"):
        return np.asarray(gguf.quantize(like, gguf.GGMLQuantizationType[kind]))
    format, random = (
        QuantizedFormat.of_gguf(kind.lower()),
        np.random.default_rng(zlib.crc32(name.encode())),
    )
    shape, step = (math.prod(like.shape[:-1]), like.shape[-1]), 3 * like.std() / (1 << format.bits)
    return random_gguf_rows(random, format, shape, step).codes.reshape(*like.shape[:-1], -1)


def _vocabulary(model: Model) -> dict[str, Any]:
    described = json.loads((model.folder / "tokenizer.json").read_bytes())
    added = {one["content"]: one for one in described["added_tokens"]}
    ids = described["model"]["vocab"] | {text: one["id"] for text, one in added.items()}
    tokens = sorted(ids, key=ids.__getitem__)
    options = json.loads((model.folder / "tokenizer_config.json").read_bytes())
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [(3 if added[t]["special"] else 4) if t in added else 1 for t in tokens],
        "merges": [" ".join(pair) for pair in described["model"]["merges"]],
        "eos_token_id": ids[options["eos_token"]],
    }
    template = {"tokenizer.chat_template": options["chat_template"]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | template


def _shifted(name: str, values: NDArray[np.float32], config: Mapping[str, Any]) -> NDArray[Any]:
    if name.endswith("ssm_a"):
        return np.asarray(-np.exp(values))
    adds_one = config["model_type"] == "gemma3_text" or "linear_num_key_heads" in config
    return values + 1 if adds_one and re.search(r"(?<!ssm)_norm\.", name) else values


def _converted(tensors: Tensors, config: Mapping[str, Any]) -> Tensors:
    """Rename the tensors, and move their values about."""
    architecture = ARCHITECTURES[config["model_type"]]
    [number] = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config["num_hidden_layers"])
    out: Tensors = {}
    stacks: dict[str, dict[int, NDArray[Any]]] = collections.defaultdict(dict)
    for given, whole in tensors.items():
        layer, own = re.sub(r"model\.layers\.(\d+\.).*", r"blk.\1", given), given.split(".", 3)[-1]
        if found := _EXPERT.fullmatch(given):
            part = {"w1": "gate", "w3": "up", "w2": "down"}.get(found[3], found[3][:-5])
            stacks[f"{layer}ffn_{part}_exps.weight"][int(found[2])] = whole
        elif parts := dict(_cut(own, whole, config)):
            out |= {layer + name: part for name, part in parts.items()}
        else:
            name = (
                layer + _BY_HAND[own]
                if own in _BY_HAND
                else names.get_name(given, (".weight", ".bias"))
            )
            out[name] = _reordered(own, whole, architecture, config)
    return out | {name: np.stack([e[n] for n in sorted(e)]) for name, e in stacks.items()}


def _cut(name: str, whole: NDArray[Any], config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """The parts of a layer's tensor, if the converter cuts it up or transposes it."""
    if name.endswith("kv_b_proj.weight"):
        heads = whole.reshape(config["num_attention_heads"], -1, whole.shape[1])
        yield "attn_k_b.weight", heads[:, : config["qk_nope_head_dim"]].swapaxes(1, 2)
        yield "attn_v_b.weight", heads[:, config["qk_nope_head_dim"] :]
    elif name.endswith("in_proj_qkvz.weight"):
        heads = whole.reshape(config["linear_num_key_heads"], -1, whole.shape[1])
        key = config["linear_key_head_dim"]
        cuts = np.split(heads, [key, 2 * key, key + heads.shape[1] // 2], axis=1)
        *qkv, z = (part.reshape(-1, whole.shape[1]) for part in cuts)
        yield from (("attn_qkv.weight", np.concatenate(qkv)), ("attn_gate.weight", z))
    elif config["model_type"] == "gpt_oss" and "experts" in name:
        ending, rows = ("bias", whole) if "bias" in name else ("weight", whole.swapaxes(1, 2))
        parts = ("down",) if "down" in name else ("gate", "up")
        for first, part in enumerate(parts):
            yield f"ffn_{part}_exps.{ending}", rows[:, first :: len(parts)]
    elif name.endswith(("experts.gate_up_proj", "moe.input_linear.weight")):
        yield "ffn_gate_up_exps.weight", whole
    elif name.endswith(("experts.down_proj", "moe.output_linear.weight")):
        yield "ffn_down_exps.weight", whole


def _reordered(name: str, whole: NDArray[Any], architecture: str, config: Mapping[str, Any]) -> Any:
    if architecture.startswith(("llama", "granite")) and re.search(r"\.[qk]_proj", name):
        heads = config["num_attention_heads" if ".q_" in name else "num_key_value_heads"]
        return whole.reshape(heads, 2, -1, *whole.shape[1:]).swapaxes(1, 2).reshape(whole.shape)
    whole = whole.squeeze() if "conv1d" in name else whole
    if not (architecture.startswith("qwen35") and re.match(r"linear_attn\.(?!norm)", name)):
        return whole
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    rows = whole.T if "out_proj" in name else whole
    first = 2 * keys * config["linear_key_head_dim"] if re.search("qkv|conv", name) else 0
    tiled = (
        rows[first:].reshape(keys, values // keys, -1).swapaxes(0, 1).reshape(rows[first:].shape)
    )
    rows = np.concatenate([rows[:first], tiled])
    return rows.T if "out_proj" in name else rows
