"""Which tensors a decoder has, and how they are joined into the weights that `Ops` loads."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Ops, Rank, Weight, WeightSource
from fd_backends.models.checkpoints.formats import (
    ArrayCheckpoint,
    Checkpoint,
    DummyCheckpoint,
    Part,
    SafetensorsCheckpoint,
    Shapes,
    whole,
)
from fd_backends.models.config import DecoderConfig


@dataclass(frozen=True, slots=True)
class _Recipe:
    """Modules of the checkpoint, with their weights' shapes, to be stacked row-wise."""

    role: Literal["linear", "embedding", "tied_embedding", "norm"]
    modules: Shapes
    bias: bool = False

    def tensors(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        for module, shape in self.modules.items():
            yield f"{module}.weight", shape
            if self.bias:
                yield f"{module}.bias", shape[:1]


def _layer_recipes(c: DecoderConfig, at: str) -> Iterator[tuple[str, _Recipe]]:
    hidden, inner = c.hidden_size, c.intermediate_size
    queries, keys = c.num_heads * c.head_dim, c.num_kv_heads * c.head_dim

    def norm(module: str, size: int = hidden) -> _Recipe:
        return _Recipe("norm", {f"{at}.{module}": (size,)})

    def linear(bias: bool, inputs: int, outputs: dict[str, int]) -> _Recipe:
        return _Recipe("linear", {f"{at}.{m}": (size, inputs) for m, size in outputs.items()}, bias)

    qkv = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    gate_up = (
        {"mlp.gate_up_proj": 2 * inner}
        if c.family.fused_gate_up
        else {"mlp.gate_proj": inner, "mlp.up_proj": inner}
    )
    yield "attention_norm", norm("input_layernorm")
    yield "qkv", linear(c.qkv_bias, hidden, qkv)
    yield "output", linear(c.output_bias, queries, {"self_attn.o_proj": hidden})
    yield "mlp_norm", norm("post_attention_layernorm")
    yield "gate_up", linear(c.mlp_bias, hidden, gate_up)
    yield "down", linear(c.mlp_bias, inner, {"mlp.down_proj": hidden})
    if c.family.head_norm:
        yield "query_norm", norm("self_attn.q_norm", c.head_dim)
        yield "key_norm", norm("self_attn.k_norm", c.head_dim)
    if c.family.output_norms:
        yield "attention_output_norm", norm("post_self_attn_layernorm")
        yield "mlp_output_norm", norm("post_mlp_layernorm")


def _recipes(c: DecoderConfig) -> Iterator[tuple[str, _Recipe]]:
    table = (c.vocab_size, c.hidden_size)
    yield (
        "embedding",
        _Recipe("tied_embedding" if c.tied_head else "embedding", {"model.embed_tokens": table}),
    )
    for layer in range(len(c.windows)):
        for name, recipe in _layer_recipes(c, f"model.layers.{layer}"):
            yield f"layers.{layer}.{name}", recipe
    yield "final_norm", _Recipe("norm", {"model.norm": (c.hidden_size,)})
    if not c.tied_head:
        yield "head", _Recipe("linear", {"lm_head": table})


def _parts(recipe: _Recipe, module: str, c: DecoderConfig, rank: Rank) -> list[Part]:
    """What one rank holds of a module. With fewer key heads than ranks, several hold the same."""
    rows, *columns = whole(recipe.modules[module])

    def share(axis: range, count: int = rank.size) -> range:
        size, index = len(axis) // count, rank.index * count // rank.size
        return axis[index * size : (index + 1) * size]

    if recipe.role == "norm":
        return [(rows,)]
    if module.endswith(("k_proj", "v_proj")):
        return [(share(rows, min(rank.size, c.num_kv_heads)), *columns)]
    if module.endswith("gate_up_proj"):
        half = len(rows) // 2
        return [(share(rows[:half]), *columns), (share(rows[half:]), *columns)]
    if module.endswith(("q_proj", "gate_proj", "up_proj")):
        return [(share(rows), *columns)]
    return [(rows, share(columns[0]))]


def _source(
    name: str, recipe: _Recipe, checkpoint: Checkpoint, c: DecoderConfig, rank: Rank
) -> WeightSource:
    formats = {checkpoint.format(f"{module}.weight") for module in recipe.modules}
    common = formats.pop() if len(formats) == 1 else "float32"
    parts = [(m, part) for m in recipe.modules for part in _parts(recipe, m, c, rank)]

    def chunks() -> Iterator[NDArray[Any]]:
        for module, part in parts:
            for chunk in checkpoint.chunks(f"{module}.weight", part):
                yield chunk.astype(common, copy=False)

    bias = None
    # The ranks' results of these two are summed, so one rank adds the bias.
    if recipe.bias and not (rank.index and name.endswith((".output", ".down"))):
        pieces = [
            p for module, part in parts for p in checkpoint.chunks(f"{module}.bias", part[:1])
        ]
        bias = np.concatenate([piece.astype(np.float32) for piece in pieces])
    return WeightSource(
        name=name,
        role=recipe.role,
        shape=(sum(len(part[0]) for _, part in parts), *map(len, parts[0][1][1:])),
        format=common,
        chunks=chunks,
        bias=bias,
        shard=(0, 1) if recipe.role == "norm" else (rank.index, rank.size),
    )


def open_checkpoint(
    config: DecoderConfig, weights: Path | Mapping[str, NDArray[Any]] | None
) -> Checkpoint:
    """Check every name, shape and type. None gives dummy weights."""
    expected = {name: shape for _, recipe in _recipes(config) for name, shape in recipe.tensors()}
    if weights is None:
        return DummyCheckpoint(expected, config.stored_dtype)
    if isinstance(weights, Path):
        return SafetensorsCheckpoint(weights, expected)
    return ArrayCheckpoint(weights, expected)


def load_weights(
    ops: Ops,
    config: DecoderConfig,
    checkpoint: Checkpoint,
    rank: Rank,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Weight]:
    """Load one rank's part of every weight, under names such as "layers.0.qkv"."""
    recipes, weights = dict(_recipes(config)), {}
    try:
        for name, recipe in recipes.items():
            weights[name] = ops.load_weight(_source(name, recipe, checkpoint, config, rank))
            if on_progress:
                on_progress(len(weights), len(recipes))
    except BaseException as error:
        weights.clear()  # The traceback would keep them on the device, in the cache's room.
        traceback.clear_frames(error.__traceback__)
        raise
    return weights
