"""Q4_0 files with random weights, for timing llama.cpp on shapes whose checkpoints are not at hand.

The types are those that llama.cpp's quantizer chooses for Q4_0: Q6_K for the head, float32 for
vectors, routers and convolutions, and Q4_0 for the rest.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Final

import gguf
import numpy as np
from numpy.typing import NDArray

_Config = Mapping[str, Any]
_Shapes = Iterator[tuple[str, tuple[int, ...]]]
_Q4_0: Final = gguf.GGMLQuantizationType.Q4_0
_Q6_K: Final = gguf.GGMLQuantizationType.Q6_K
_DISTINCT_BLOCKS: Final = 100_003  # A prime, so that no two rows nearby are equal.


def write_random_gguf(config: _Config, path: Path) -> None:
    """Write a dense Qwen3.5 or a DeepSeek-V2. The file has no vocabulary: it is fed token ids."""
    architecture, describe = {
        "qwen3_5_text": ("qwen35", _qwen3_5),
        "deepseek_v2": ("deepseek2", _deepseek_v2),
    }[config["model_type"]]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(hidden := config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(vocabulary := config["vocab_size"])
    writer.add_tokenizer_model("none")
    head = "token_embd.weight" if config["tie_word_embeddings"] else "output.weight"
    shapes: dict[str, tuple[int, ...]] = {"output_norm.weight": (hidden,)}
    shapes |= dict.fromkeys(("token_embd.weight", head), (vocabulary, hidden))
    shapes |= describe(config, writer)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:  # `ssm_a` holds the logarithm of a decay.
            writer.add_tensor(name, np.full(shape, -1 if "ssm_a" in name else 1, np.float32))
        elif "ffn_gate_inp" in name or "conv1d" in name:
            writer.add_tensor(name, random.standard_normal(shape, np.float32) * shape[-1] ** -0.5)
        else:
            kind = _Q6_K if name == head else _Q4_0
            writer.add_tensor(name, _random_blocks(kind, shape, random), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _random_blocks(kind: Any, shape: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
    """Random codes under scales that keep a product's outputs near 1, as dummy weights do."""
    values, width = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (_DISTINCT_BLOCKS, width), np.uint8)
    # The codes' standard deviation, for Q6_K times that of its signed byte of sub-scale.
    spread, scale_at = (4.6, slice(0, 2)) if kind == _Q4_0 else (18.5 * 74, slice(-2, None))
    signs = random.choice((-1, 1), (_DISTINCT_BLOCKS, 1))
    blocks[:, scale_at] = (signs / spread / math.sqrt(shape[-1])).astype(np.float16).view(np.uint8)
    return np.resize(blocks, (*shape[:-1], shape[-1] // values * width))


def _mlp(layer: str, suffix: str, hidden: int, inner: int, *stack: int) -> _Shapes:
    yield f"{layer}.ffn_gate{suffix}.weight", (*stack, inner, hidden)
    yield f"{layer}.ffn_up{suffix}.weight", (*stack, inner, hidden)
    yield f"{layer}.ffn_down{suffix}.weight", (*stack, hidden, inner)


def _qwen3_5(config: _Config, writer: Any) -> _Shapes:
    hidden, dim, size = config["hidden_size"], config["head_dim"], config["linear_key_head_dim"]
    queries, keys = config["num_attention_heads"] * dim, config["num_key_value_heads"] * dim
    heads, interval = config["linear_num_value_heads"], config["full_attention_interval"]
    channels = (2 * config["linear_num_key_heads"] + heads) * size
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(dim)
    writer.add_value_length(dim)
    writer.add_rope_dimension_count(int(dim * config["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(heads * size)
    writer.add_ssm_state_size(size)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_full_attention_interval(interval)
    attention = {
        "attn_q.weight": (2 * queries, hidden),
        "attn_k.weight": (keys, hidden),
        "attn_v.weight": (keys, hidden),
        "attn_output.weight": (hidden, queries),
        "attn_q_norm.weight": (dim,),
        "attn_k_norm.weight": (dim,),
    }
    delta_net = {
        "attn_qkv.weight": (channels, hidden),
        "attn_gate.weight": (heads * size, hidden),
        "ssm_conv1d.weight": (channels, config["linear_conv_kernel_dim"]),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads,),
        "ssm_beta.weight": (heads, hidden),
        "ssm_alpha.weight": (heads, hidden),
        "ssm_norm.weight": (size,),
        "ssm_out.weight": (hidden, heads * size),
    }
    for index in range(config["num_hidden_layers"]):
        layer, mixer = f"blk.{index}", delta_net if (index + 1) % interval else attention
        yield from ((f"{layer}.{name}", shape) for name, shape in mixer.items())
        yield f"{layer}.attn_norm.weight", (hidden,)
        yield f"{layer}.post_attention_norm.weight", (hidden,)
        yield from _mlp(layer, "", hidden, config["intermediate_size"])


def _deepseek_v2(config: _Config, writer: Any) -> _Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotated = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    experts, inner = config["n_routed_experts"], config["moe_intermediate_size"]
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(latent)
    writer.add_key_length(latent + rotated)
    writer.add_value_length(latent)
    writer.add_key_length_mla(plain + rotated)
    writer.add_value_length_mla(value)
    writer.add_rope_dimension_count(rotated)
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_count(experts)
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(inner)
    writer.add_expert_shared_count(config["n_shared_experts"])
    for index in range(config["num_hidden_layers"]):
        layer = f"blk.{index}"
        yield f"{layer}.attn_norm.weight", (hidden,)
        yield f"{layer}.attn_q.weight", (heads * (plain + rotated), hidden)
        yield f"{layer}.attn_kv_a_mqa.weight", (latent + rotated, hidden)
        yield f"{layer}.attn_kv_a_norm.weight", (latent,)
        yield f"{layer}.attn_k_b.weight", (heads, latent, plain)
        yield f"{layer}.attn_v_b.weight", (heads, value, latent)
        yield f"{layer}.attn_output.weight", (hidden, heads * value)
        yield f"{layer}.ffn_norm.weight", (hidden,)
        if index < config["first_k_dense_replace"]:
            yield from _mlp(layer, "", hidden, config["intermediate_size"])
        else:
            yield f"{layer}.ffn_gate_inp.weight", (experts, hidden)
            yield from _mlp(layer, "_exps", hidden, inner, experts)
            yield from _mlp(layer, "_shexp", hidden, inner * config["n_shared_experts"])
