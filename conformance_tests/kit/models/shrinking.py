"""Shrinks any model's config to a tiny one that keeps its kinds of layer and all its options.

Counts and widths fall, and a config that is tiny already keeps them. The size of a head stays,
since RoPE's options depend on it. An option that is not named here stays as it is.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Final

from conformance_tests.kit.models.recipes import VOCAB_SIZE

_POSITIONS: Final = 2048
_HIDDEN_SIZE: Final = 192  # Each number of heads that is left divides it.
_MAX_TINY_HIDDEN_SIZE: Final = 256
_MAX_TINY_LAYERS: Final = 8
_EXPERTS: Final = r"num_(local_)?experts|n_routed_experts|moe_num_experts"
_CHOSEN_EXPERTS: Final = r"num_experts_per_tok(en)?|experts_per_token|top_k_experts|moe_k"
_CAPS: Final = (
    (r"intermediate_size(_mlp)?|(\w+_)?ffn_(hidden_size|dim)", 160),
    (r"shared\w*_intermediate_size|q_lora_rank", 96),
    (r"\w+_intermediate_size|kv_lora_rank", 64),
    (r"hidden_size_per_layer_input", 32),
    (_EXPERTS, 16),
    (f"{_CHOSEN_EXPERTS}|n_group", 4),
    (r"topk_group", 2),
    # A window must be shorter than the checks' sequences, and no multiple of a block.
    (r"sliding_window|attention_chunk_size", 13),
)
"""The largest value that an option keeps. The first pattern that fits its name counts."""
_FIRST_OF_A_KIND: Final = ("first_k_dense_replace", "moe_layer_start_index", "max_window_layers")
_PERIOD: Final = re.compile(r"\w+_(interval|pattern|step|freq)")
_LEFT_OUT: Final = re.compile(r"(quantization|compression)(_config)?|auto_map|(torch_)?dtype")


def shrunk(config: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tiny form of a text model's config, for float weights and the suite's tokenizer.

    `defaults` are the options as transformers reads them, with those that the file leaves out.
    """
    known = {**defaults, **{key: value for key, value in config.items() if value is not None}}
    tiny = {key: value for key, value in config.items() if not _LEFT_OUT.fullmatch(key)}
    for key, value in [*tiny.items()]:
        cap = next((cap for pattern, cap in _CAPS if re.fullmatch(pattern, key)), None)
        if cap and type(value) is int:
            tiny[key] = min(value, cap)
    if known["hidden_size"] > _MAX_TINY_HIDDEN_SIZE:
        tiny |= _fewer_heads(known, states_head_dim=bool(config.get("head_dim")))
    if known["num_hidden_layers"] > _MAX_TINY_LAYERS:
        tiny |= _fewer_layers(known, config)
    return tiny | {
        **{key: VOCAB_SIZE for key in known if key.startswith("vocab_size")},
        **{key: None for key in known if re.fullmatch("(pad|bos|eos)_token_id", key)},
        "max_position_embeddings": max(known.get("max_position_embeddings", 0), _POSITIONS),
        "torch_dtype": "bfloat16",
    }


def with_every_expert_chosen(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return a tiny config whose routers weigh four experts, and leave none out.

    In a 16-bit type, rounding changes some choice in nearly every sequence, which then cannot be
    compared with the reference.
    """
    counts = {f"{_EXPERTS}|{_CHOSEN_EXPERTS}": 4, "n_group|topk_group": 1}
    return dict(config) | {
        key: count
        for pattern, count in counts.items()
        for key, value in config.items()
        if value and re.fullmatch(pattern, key)
    }


def _fewer_heads(known: Mapping[str, Any], *, states_head_dim: bool) -> dict[str, Any]:
    def fewer(heads: int, key_heads: int) -> tuple[int, int]:
        """Two key heads tell their order. An odd number of heads to each stays odd."""
        group, kept = heads // key_heads, min(key_heads, 2)
        return kept * (group if group < 4 else 2 + group % 2), kept

    all_heads = known["num_attention_heads"]
    heads, kv_heads = fewer(all_heads, known.get("num_key_value_heads") or all_heads)
    changes = {"num_attention_heads": heads, "hidden_size": _HIDDEN_SIZE}
    if not (states_head_dim or "qk_nope_head_dim" in known):
        changes["hidden_size"] = heads * (known["hidden_size"] // all_heads)
    if "num_key_value_heads" in known:
        changes["num_key_value_heads"] = kv_heads
    if known.get("num_global_key_value_heads"):
        changes["num_global_key_value_heads"] = 1
    if "linear_num_key_heads" in known:
        names = "linear_num_value_heads", "linear_num_key_heads"
        changes |= dict(zip(names, fewer(*(known[name] for name in names)), strict=True))
    if "mamba_n_heads" in known:  # transformers checks these even where no layer is Mamba.
        inner = known["mamba_expand"] * changes["hidden_size"]
        changes |= {"mamba_n_heads": 4, "mamba_d_head": inner // 4}
    return changes


def _fewer_layers(known: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the first layers, up to where each kind has appeared."""
    layers = known["num_hidden_layers"]
    lists = {
        key: value
        for key, value in known.items()
        if isinstance(value, list | tuple) and len(value) == layers
    }
    kinds = [*map(repr, zip(*lists.values(), strict=True))]
    periods = [v for key, v in known.items() if _PERIOD.fullmatch(key) and type(v) is int]
    count = min(layers, max([2, *periods, *(kinds.index(kind) + 1 for kind in kinds)]))
    changes: dict[str, Any] = {}
    if known.get("num_kv_shared_layers"):  # Each kind once with a cache, and once sharing it.
        changes["num_kv_shared_layers"], count = count, 2 * count
    changes |= {key: 1 for key in _FIRST_OF_A_KIND if 1 < (known.get(key) or 0) < layers}
    if (known.get("moe_layer_end_index") or 0) >= count:
        changes["moe_layer_end_index"] = count - 1
    if given.get("mlp_only_layers"):
        changes["mlp_only_layers"] = [at for at in given["mlp_only_layers"] if at < count]
    changes |= {key: [*value[:count]] for key, value in lists.items() if given.get(key)}
    return changes | {"num_hidden_layers": count}
