"""The cases of attention and of RoPE, whose heads and blocks are chosen inside given limits."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    KvCacheDtype,
    Ops,
    RopeOptions,
    Tensor,
)
from fd_backends.kernels.case_inputs import CaseInputs, ints
from fd_backends.kernels.limits import Limits, nearest

_KV_HEADS: Final = 2
_LATENT_DIM: Final = 96


def _angles(ops: Ops, positions: Sequence[int] | NDArray[Any], head_dim: int) -> Tensor:
    frequencies = np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32)
    uploaded = ops.upload([ints(positions), frequencies])
    return ops.rope_angles(uploaded[0], uploaded[1], 1.0)


def _sampled(usual: Sequence[int], allowed: Collection[int] | None) -> list[int]:
    """Each allowed value if they are few, and otherwise those nearest to the usual ones."""
    if allowed is not None and len(allowed) <= 3:
        return [*allowed]
    return [*dict.fromkeys(nearest(value, allowed) for value in usual)]


def head_shapes(limits: Limits) -> Iterator[tuple[CacheShape, int]]:
    """A few cache shapes within the limits, each with its number of query heads."""
    columns = (
        _sampled([16], limits.block_sizes),
        _sampled([128], limits.head_dims),
        _sampled([3], limits.group_sizes),
    )
    cases = zip(*map(itertools.cycle, columns), strict=True)
    for block_size, dim, group in itertools.islice(cases, max(map(len, columns))):
        shape = CacheShape(block_size=block_size, num_kv_heads=_KV_HEADS, head_dim=dim)
        yield shape, group * _KV_HEADS


def _sizes(shape: CacheShape, heads: int) -> tuple[dict[str, Any], int]:
    """The heads as options, and the width of a `qkv` row."""
    sizes = {"num_heads": heads, "num_kv_heads": _KV_HEADS, "head_dim": shape.head_dim}
    return sizes, (heads + 2 * _KV_HEADS) * shape.head_dim


def _layout(parts: Sequence[range], block_size: int, blocks_each: int) -> BatchLayout:
    """One range of positions for each sequence. Their blocks interleave, in falling order."""
    tables = np.arange(2 * blocks_each, dtype=np.int32)[::-1].reshape(-1, 2).T[: len(parts)]
    positions, counts = ints([*itertools.chain(*parts)]), [len(part) for part in parts]
    blocks = tables[np.repeat(np.arange(len(parts)), counts), positions // block_size]
    return BatchLayout(
        positions=positions,
        slot_mapping=blocks * block_size + positions % block_size,
        query_starts=ints([0, *itertools.accumulate(counts)]),
        seq_lens=ints([part.stop for part in parts]),
        block_tables=np.ascontiguousarray(tables),
    )


def _opt_in_values(make: CaseInputs, heads: int) -> dict[str, Any]:
    """A value for each opt-in option that is asked for, which changes the results by much."""
    values: dict[str, Callable[[], Any]] = {
        "soft_cap": lambda: 1.5,
        "sinks": lambda: make.weight("parameter", heads),
        "latent_dim": lambda: _LATENT_DIM,
        "kv_cache_dtype": lambda: "int8",
    }
    return {name: value() for name, value in values.items() if name in make.options}


def attention(ops: Ops, make: CaseInputs, *, rotated: bool = False) -> Iterator[Tensor]:
    """Two prompts, a chunk behind a prefix beside a decoding row, and decoding past a block."""
    for number, (shape, heads) in enumerate(head_shapes(make.limits)):
        end = max(8, min(shape.block_size + 5, make.limits.max_context or 1 << 30))
        steps = [
            (range(end - 5), range(3)),
            (range(end - 5, end - 2), range(3, 4)),
            (range(end - 2, end - 1), range(4, 5)),
            (range(end - 1, end),),
        ]
        (sizes, _), opted = _sizes(shape, heads), _opt_in_values(make, heads)
        dtype = opted.get("kv_cache_dtype")
        shape = dataclasses.replace(shape, latent_dim=opted.get("latent_dim"), kv_cache_dtype=dtype)
        width = sum(AttentionOptions(**sizes, scale=1, **opted).qkv_widths)
        blocks_each, table = -(-end // shape.block_size), make.weight("embedding", 47, width)
        for window in (None, 4) if make.limits.sliding_window and number == 0 else (None,):
            options = AttentionOptions(
                **sizes, scale=1.4 * shape.head_dim**-0.5, sliding_window=window, **opted
            )
            cache = ops.allocate_cache(shape, 2 * blocks_each)
            for parts in steps:
                layout = _layout(parts, shape.block_size, blocks_each)
                qkv = ops.embed(ops.upload([layout.slot_mapping * 5 % 47])[0], table)
                plan = ops.plan_attention(layout, shape)
                if rotated:
                    # A rotation's last bit could send a key to another code, so then none turns.
                    turned = np.zeros_like(layout.positions) if dtype else layout.positions
                    angles = _angles(ops, turned, shape.head_dim)
                    rope = RopeOptions(**sizes, interleaved=bool(window))
                    yield ops.rope_attention(qkv, angles, rope, cache, plan, options)
                else:
                    yield ops.attention(qkv, cache, plan, options)


def view_cache(
    ops: Ops, make: CaseInputs, dtype: KvCacheDtype | None = None, head_dim: int = 32
) -> Iterator[Tensor]:
    """A cache and its view take turns at the blocks, and each must find its own keys again."""
    wide = CacheShape(block_size=16, num_kv_heads=4, head_dim=head_dim, kv_cache_dtype=dtype)
    narrow = dataclasses.replace(wide, num_kv_heads=1, head_dim=2 * head_dim)
    ratio, rest = divmod(ops.cache_block_bytes(wide), ops.cache_block_bytes(narrow))
    if rest:
        return
    cache = ops.allocate_cache(wide, 4)
    view = ops.view_cache(cache, narrow, 4 * ratio)
    users = [(cache, wide, [2, 0]), (view, narrow, [ratio, 4 * ratio - 1])]
    for part, (own, shape, blocks) in itertools.product((range(31), range(31, 32)), users):
        positions, table = ints(part), ints(blocks)
        layout = BatchLayout(
            positions=positions,
            slot_mapping=table[positions // 16] * 16 + positions % 16,
            query_starts=ints([0, len(part)]),
            seq_lens=ints([part.stop]),
            block_tables=table[None],
        )
        options = AttentionOptions(
            num_heads=4,
            num_kv_heads=shape.num_kv_heads,
            head_dim=shape.head_dim,
            scale=0.1,
            kv_cache_dtype=dtype,
        )
        qkv = make.embedded(positions, sum(options.qkv_widths))
        yield ops.attention(qkv, own, ops.plan_attention(layout, shape), options)


def rope(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Both pairings, near and far."""
    for (shape, heads), interleaved in itertools.product(head_shapes(make.limits), (False, True)):
        positions, (sizes, width) = [7, 0, 900][: make.rows], _sizes(shape, heads)
        qkv, angles = make.embedded(positions, width), _angles(ops, positions, shape.head_dim)
        yield ops.rope(qkv, angles, RopeOptions(**sizes, interleaved=interleaved))


def rope_attention(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """The cases of `attention`, with a rotation before each."""
    return attention(ops, make, rotated=True)


def rope_angles(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """The first position is one that 16 bits cannot hold."""
    yield _angles(ops, [70_000, 0, 9][: make.rows], 64)


def decode_steps(ops: Ops, shape: CacheShape, heads: int, ranks: int) -> list[NDArray[Any]]:
    """Steps through every kind of op, from one graph if the ops make one."""
    make, (sizes, width) = CaseInputs.within(ops, Limits()), _sizes(shape, heads)
    table, norm = make.weight("embedding", 48, width), make.weight("norm", width)
    projection = make.weight("linear", 16, heads * shape.head_dim // 2)
    [frequencies] = ops.upload([np.geomspace(1, 1e-3, shape.head_dim // 2, dtype=np.float32)])
    rope, options = RopeOptions(**sizes, interleaved=False), AttentionOptions(**sizes, scale=0.02)
    blocks_each = -(-4 // shape.block_size)
    cache = ops.allocate_cache(shape, 2 * blocks_each)

    def forward(ids: Tensor, positions: Tensor, plan: Any) -> Tensor:
        qkv, _ = ops.add_rms_norm(ops.embed(ids, table), None, norm, 0.1)
        angles = ops.rope_angles(positions, frequencies, 1.0)
        attended = ops.rope_attention(qkv, angles, rope, cache, plan, options)
        out = ops.linear(ops.gated_silu(attended), projection)
        return ops.all_reduce(out) if ranks > 1 else out

    graphs, replay, results = ops.make_graphs(shape, 1, blocks_each), None, []
    try:
        for position in range(4):
            layout = _layout([range(position, position + 1)], shape.block_size, blocks_each)
            token = ints([9 + position])
            if graphs and (step := graphs.stage([token], layout)):
                replay = replay or graphs.capture(
                    lambda ids: forward(ids, step.positions, step.plan), step.tensors[0]
                )
                out = replay(step.tensors[0])
            else:
                (ids, positions), plan = ops.upload_step([token, layout.positions], layout, shape)
                out = forward(ids, positions, plan)
            results += ops.download([out])()
    finally:
        if graphs:
            graphs.close()
    return results
