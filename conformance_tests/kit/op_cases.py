"""Inputs for single ops, and playing a script through attention alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.judge import Judge
from conformance_tests.kit.script import Blocks, Script, Seq, describe, ints
from conformance_tests.kit.shadow import Shadow
from fd_backends.contract import AttentionOptions, CacheShape, RopeOptions, Tensor
from fd_backends.kernels.limits import nearest


def noise(*shape: int, dtype: str = "float32") -> NDArray[Any]:
    """Standard normal values, seeded by their shape."""
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def angles(shadow: Shadow, positions: Sequence[int], count: int, scale: float = 1.0) -> Tensor:
    """The rotation of some positions, at `count` of the usual frequencies."""
    frequencies = (10_000 ** -(np.arange(count) / count)).astype(np.float32)
    return shadow.rope_angles(*shadow.upload([ints(positions), frequencies]), scale)


def attend(
    shadow: Shadow,
    judge: Judge,
    script: Script,
    heads: int | None = None,
    kv_heads: int = 2,
    dim: int | None = None,
    window: int | None = None,
    block_size: int | None = None,
    sharp: bool = False,
    rotation: tuple[RopeOptions, int] | None = None,
) -> None:
    """Every slot holds NaN until the script writes it. Sizes left out suit the backend's kernel."""
    heads = heads or kv_heads * nearest(2, shadow.aim.group_sizes)
    dim, block_size = dim or nearest(16, shadow.aim.head_dims), block_size or shadow.block_size
    num_blocks = 4 + sum(-(-seq.length // block_size) for seq in {p.seq for s in script for p in s})
    shape = CacheShape(block_size=block_size, num_kv_heads=kv_heads, head_dim=dim)
    options = AttentionOptions(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=dim,
        scale=(256 if sharp else 1.5) * dim**-0.5,
        sliding_window=window,
    )
    cache, width = shadow.allocate_cache(shape, num_blocks), (heads + 2 * kv_heads) * dim
    about = (
        f"{heads} query and {kv_heads} key heads of {dim}, blocks of {block_size}, window {window}"
    )
    about = f"{judge.scenario}, blocks of {block_size}" if rotation else about
    judge.scenario = f"{about}; filling the cache with NaN"
    everything = Seq("NaN", num_blocks * block_size, blocks=list(range(num_blocks)))
    plan = shadow.plan_attention(Blocks(block_size, num_blocks).layout([everything[:]]), shape)
    poison = shadow.activations(np.full((everything.length, width), np.nan))
    shadow.ops.attention(poison, cache.actual, plan.actual, options)

    blocks = Blocks(block_size, num_blocks, script)
    for number, parts in enumerate(script, 1):
        judge.scenario = f"{about}, NaN in unused slots; {describe(script[:number])}"
        layout = blocks.layout(parts)
        qkv = np.random.default_rng(number).standard_normal((len(layout.positions), width))
        qkv = qkv.round() if sharp else qkv  # Whole scores are exact in every dtype.
        qkv, plan = shadow.activations(qkv), shadow.plan_attention(layout, shape)
        if rotation:
            turns = angles(shadow, layout.positions.tolist(), rotation[1])
            shadow.rope_attention(qkv, turns, rotation[0], cache, plan, options)
        else:
            shadow.attention(qkv, cache, plan, options)
