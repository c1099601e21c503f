"""Small runs of each op that has a fused form. Two `Ops` that agree on one give the same values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np

from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    Floats,
    Ops,
    RopeOptions,
    Tensor,
    WeightSource,
)

SHAPE: Final = CacheShape(block_size=16, num_kv_heads=2, head_dim=128)
_HEADS: Final[dict[str, Any]] = {"num_heads": 6, "num_kv_heads": 2, "head_dim": 128}
_WIDTH: Final = 10 * 128
_ATTENTION: Final = AttentionOptions(**_HEADS, scale=0.12)


def _weight(ops: Ops, role: Any, *shape: int) -> Any:
    values = np.random.default_rng(shape).standard_normal(shape, np.float32)
    source = WeightSource(
        name="", role=role, shape=shape, format="float32", chunks=lambda: iter([values])
    )
    return ops.load_weight(source)


def _rows(ops: Ops, ids: Sequence[int]) -> Tensor:
    return ops.embed(
        ops.upload([np.array(ids, np.int32)])[0], _weight(ops, "embedding", 48, _WIDTH)
    )


def _layout(start: int, end: int) -> BatchLayout:
    positions = np.arange(start, end, dtype=np.int32)
    return BatchLayout(
        positions=positions,
        slot_mapping=positions,
        query_starts=np.array([0, end - start], np.int32),
        seq_lens=np.array([end], np.int32),
        block_tables=np.arange(3, dtype=np.int32)[None],
    )


def _angles(ops: Ops, positions: Tensor, frequencies: Tensor | None = None) -> Tensor:
    if frequencies is None:
        [frequencies] = ops.upload([np.geomspace(1, 1e-3, 64, dtype=np.float32)])
    return ops.rope_angles(positions, frequencies, 1.0)


def _add_rms_norm(ops: Ops) -> list[Tensor]:
    x, weight = _rows(ops, [0, 1, 2]), _weight(ops, "norm", _WIDTH)
    added = ops.add_rms_norm(x, _rows(ops, [3, 4, 5]), weight, 0.1)
    return [*added, *ops.add_rms_norm(x, None, weight, 0.1), x]


def _rope(ops: Ops) -> list[Tensor]:
    angles = _angles(ops, *ops.upload([np.array([7, 0, 900], np.int32)]))
    return [
        ops.rope(_rows(ops, [0, 1, 2]), angles, RopeOptions(**_HEADS, interleaved=interleaved))
        for interleaved in (False, True)
    ]


def attention(ops: Ops, chunks: Sequence[range] = (range(37),)) -> list[Tensor]:
    cache, results = ops.allocate_cache(SHAPE, 3), []
    for chunk in chunks:
        plan = ops.plan_attention(_layout(chunk.start, chunk.stop), SHAPE)
        results.append(ops.attention(_rows(ops, chunk), cache, plan, _ATTENTION))
    return results


def _decode_steps(ops: Ops) -> list[Tensor]:
    """Three steps through every kind of op, from one graph if the ops make one."""
    table, norm = _weight(ops, "embedding", 48, _WIDTH), _weight(ops, "norm", _WIDTH)
    cache, projection = ops.allocate_cache(SHAPE, 3), _weight(ops, "linear", 16, 3 * 128)
    [frequencies] = ops.upload([np.geomspace(1, 1e-3, 64, dtype=np.float32)])
    rope, options = RopeOptions(**_HEADS, interleaved=False), AttentionOptions(**_HEADS, scale=0.02)

    def forward(ids: Tensor, positions: Tensor, plan: Any) -> Tensor:
        qkv, _ = ops.add_rms_norm(ops.embed(ids, table), None, norm, 0.1)
        angles = _angles(ops, positions, frequencies)
        attended = ops.rope_attention(qkv, angles, rope, cache, plan, options)
        return ops.linear(ops.gated_silu(attended), projection)

    graphs, replay, results = ops.make_graphs(SHAPE, 1, 3), None, []
    try:
        for position in range(3):
            layout, token = _layout(position, position + 1), np.array([9 + position], np.int32)
            if graphs and (step := graphs.stage([token], layout)):
                replay = replay or graphs.capture(
                    lambda ids: forward(ids, step.positions, step.plan),
                    step.tensors[0],
                )
                out = replay(step.tensors[0])
            else:
                (ids, positions), plan = ops.upload_step([token, layout.positions], layout, SHAPE)
                out = forward(ids, positions, plan)
            results += ops.upload(ops.download([out])())
    finally:
        if graphs:
            graphs.close()
    return results


Trial = Callable[[Ops], list[Tensor]]
TRIALS: Final[Mapping[str, Trial]] = {
    "add_rms_norm": _add_rms_norm,
    "gated_silu": lambda ops: [ops.gated_silu(_rows(ops, [0, 1, 2]))],
    "rope": _rope,
    "attention": attention,
    "make_graphs": _decode_steps,
}


def objection(trial: Trial, fused: Ops, portable: Ops, limit: float) -> str | None:
    """Why `fused` cannot stand in for `portable`. `limit` is a share of the largest value."""
    expected: list[Floats] = portable.download(trial(portable))()
    try:
        actual = fused.download(trial(fused))()
    except Exception as error:  # Paddle reports a missing kernel with many exception types.
        return f"it raised {type(error).__name__}: {' '.join(str(error).split()):.200}"
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return f"it gave the shape {got.shape} in place of {wanted.shape}"
        if not (share := np.abs(got - wanted).max() / np.abs(wanted).max()) <= limit:
            return f"it is off by {share:.2g} of the largest value, and the limit is {limit:.2g}"
    return None
