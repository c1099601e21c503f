"""A Llama or GraniteMoE checkpoint as a GGUF file, so that llama.cpp runs the very same weights."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file

_ARCHITECTURES: Final = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
_PRE_TOKENIZERS: Final = {"llama": "smollm", "granitemoe": "refact"}  # Of the measured models.


def write_gguf(folder: Path, path: Path, precision: str) -> None:
    """Convert a checkpoint into a GGUF file. `precision` is "BF16" or "F16"."""
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    architecture = _ARCHITECTURES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if architecture == gguf.MODEL_ARCH.GRANITE_MOE:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    _add_vocabulary(writer, folder, config)
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for name, tensor in _tensors(folder):
        if count := heads.get(name.split(".")[-2]):
            tensor = _pair_neighbours(tensor, count)
        target = names.get_name(name, try_suffixes=(".weight",))
        if tensor.ndim == 1 or ".router." in name:  # As llama.cpp's own converter does.
            writer.add_tensor(target, tensor.astype(np.float32))
        elif precision == "F16":
            writer.add_tensor(target, tensor.astype(np.float16))
        else:
            writer.add_tensor(
                target,
                tensor.astype(ml_dtypes.bfloat16).view(np.uint8),
                raw_dtype=gguf.GGMLQuantizationType.BF16,
            )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, target: Path, kind: str) -> None:
    """Have llama.cpp's own quantizer make a file of a type such as "Q4_0", with its defaults."""
    import llama_cpp

    quiet = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(quiet, None)
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), params):
        raise RuntimeError(f"llama.cpp could not quantize {source} to {kind}")


def _add_vocabulary(writer: Any, folder: Path, config: dict[str, Any]) -> None:
    """The engines are fed token ids, but building a tokenizer is a part of their load time."""
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
    texts = {id_: text for text, id_ in tokenizer["model"]["vocab"].items()} | added
    ids, types = range(config["vocab_size"]), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[config["model_type"]])
    writer.add_token_list([texts.get(id_, f"[PAD{id_}]") for id_ in ids])
    writer.add_token_types([types.CONTROL if id_ in added else types.NORMAL for id_ in ids])
    merges = tokenizer["model"]["merges"]
    writer.add_token_merges([one if isinstance(one, str) else " ".join(one) for one in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])


def _tensors(folder: Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """The checkpoint's tensors, with the experts' gates apart from their up projections."""
    for name, tensor in load_file(folder / "model.safetensors").items():
        if ".input_linear." not in name:
            yield name, tensor
            continue
        for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
            yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", np.ascontiguousarray(half)


def _pair_neighbours(weight: NDArray[Any], heads: int) -> NDArray[Any]:
    """llama.cpp rotates adjacent values, where the checkpoint rotates a head's two halves."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])
    return halves.swapaxes(1, 2).reshape(weight.shape)
