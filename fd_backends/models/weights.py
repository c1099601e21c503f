"""Which tensors a decoder has, and how they are joined into the weights that `Ops` loads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ModelSpec, Ops, Weight, WeightSource
from fd_backends.models.checkpoint import Checkpoint, DummyCheckpoint, SafetensorsCheckpoint, Shapes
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


def _source(name: str, recipe: _Recipe, checkpoint: Checkpoint) -> WeightSource:
    formats = {checkpoint.format(f"{module}.weight") for module in recipe.modules}
    common = formats.pop() if len(formats) == 1 else "float32"

    def chunks(kind: str = "weight", dtype: str = common) -> Iterator[NDArray[Any]]:
        for module in recipe.modules:
            for chunk in checkpoint.chunks(f"{module}.{kind}"):
                yield chunk.astype(dtype, copy=False)

    shapes = list(recipe.modules.values())
    return WeightSource(
        name=name,
        role=recipe.role,
        shape=(sum(shape[0] for shape in shapes), *shapes[0][1:]),
        format=common,
        chunks=chunks,
        bias=np.concatenate(list(chunks("bias", "float32"))) if recipe.bias else None,
    )


def load_weights(ops: Ops, config: DecoderConfig, spec: ModelSpec) -> dict[str, Weight]:
    """Load every weight, under names such as "layers.0.qkv"."""
    recipes = dict(_recipes(config))
    expected = {name: shape for recipe in recipes.values() for name, shape in recipe.tensors()}
    checkpoint: Checkpoint
    if spec.load_format == "dummy":
        checkpoint = DummyCheckpoint(expected, config.stored_dtype)
    else:
        checkpoint = SafetensorsCheckpoint(spec.folder, expected)
    weights = {}
    for name, recipe in recipes.items():
        weights[name] = ops.load_weight(_source(name, recipe, checkpoint))
        if spec.on_progress:
            spec.on_progress(len(weights), len(recipes))
    return weights
