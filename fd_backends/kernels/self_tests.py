"""Small runs of each op, aimed inside a kernel's limits, for comparing it with its fallback."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Final

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    AttentionOptions,
    BatchLayout,
    CacheShape,
    DrawSettings,
    LogitEdits,
    LogprobQuery,
    Ops,
    QuantizedFormat,
    RopeOptions,
    RouterOptions,
    SparseRows,
    Tensor,
    TokenMasks,
    WeightSource,
)
from fd_backends.kernels.limits import Limits, nearest
from fd_backends.kernels.quantized_cases import random_quantized

_FLOAT32_OPS: Final = ("rope_angles", "select_experts", "edit_logits", "draw", "logprobs")
_KV_HEADS: Final = 2
_VOCABULARY: Final = 320


def dtype_of(ops: Ops) -> str:
    """Return the name of the type that the ops compute in.

    Without a `dtype` attribute, it is float32.
    """
    return str(getattr(ops, "dtype", "float32")).rpartition(".")[2]


def tolerance(ops: Ops, op: str) -> float:
    """Return how far a kernel may lie from its fallback, as a share of the largest value."""
    dtype = "float32" if op in _FLOAT32_OPS else dtype_of(ops)
    return max(2e-5, 4 * float(ml_dtypes.finfo(dtype).eps))  # type: ignore[no-untyped-call]


def difference(
    actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], limit: float
) -> str:
    """Return why a kernel's results cannot stand in for its fallback's, or "" if they can."""
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return f"it gave the shape {got.shape} in place of {wanted.shape}"
        exact = ~np.isfinite(wanted) | (wanted.dtype.kind == "i")
        if (got != wanted)[exact].any():
            return "it gave other ids, or banned other tokens"
        sizes = np.abs(wanted[~exact], dtype=np.float64)
        errors = np.abs(got[~exact] - wanted[~exact], dtype=np.float64)
        if not (share := errors.max(initial=0) / sizes.max(initial=1e-30)) <= limit:
            return f"it is off by {share:.2g} of the largest value, and the limit is {limit:.2g}"
    return ""


def run(
    ops: Ops, op: str, limits: Limits, attention_limits: Sequence[Limits], ranks: int
) -> list[NDArray[Any]]:
    """Run an op on its self-test cases, and return the results on the host.

    A graph is tried with each attention kernel inside it.
    """
    if op == "make_graphs":
        shapes = dict.fromkeys(next(_heads(one)) for one in attention_limits or [Limits()])
        return [array for shape in shapes for array in _decode_steps(ops, *shape, ranks)]
    return ops.download([*_CASES[op](ops, limits)])()


@functools.cache
def _noise_pool() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(10_007, np.float32)  # A prime: no rows repeat.


def _noise(*shape: int) -> NDArray[np.float32]:
    return np.resize(_noise_pool(), shape)


def _ints(values: Any) -> NDArray[np.int32]:
    return np.array(values, np.int32)


def _weight(ops: Ops, role: Any, *shape: int, biased: bool = False) -> Any:
    source = WeightSource(
        name="",
        role=role,
        shape=shape,
        format="float32",
        chunks=lambda: iter(_noise(*shape) if role == "experts" else [_noise(*shape)]),
        bias=_noise(shape[0]) if biased else None,
    )
    return getattr(ops, source.loader)(source)


def _rows(ops: Ops, ids: Sequence[int], width: int) -> Tensor:
    """Activations, which only `embed` can make."""
    return ops.embed(ops.upload([_ints(ids) % 47])[0], _weight(ops, "embedding", 47, width))


def _count(limits: Limits) -> int:
    return min(3, limits.max_rows or 3)


def _width(limits: Limits) -> int:
    multiple = limits.width_multiple or 256
    return int(np.lcm(multiple, 2)) * -(-256 // multiple)


def _matrix(ops: Ops, limits: Limits, first: int = 0) -> Tensor:
    return _rows(ops, range(first, first + _count(limits)), _width(limits))


def _angles(ops: Ops, positions: Sequence[int] | NDArray[Any], head_dim: int) -> Tensor:
    frequencies = np.geomspace(1, 1e-3, head_dim // 2, dtype=np.float32)
    uploaded = ops.upload([_ints(positions), frequencies])
    return ops.rope_angles(uploaded[0], uploaded[1], 1.0)


def _sampled(usual: Sequence[int], allowed: Collection[int] | None) -> list[int]:
    """Each allowed value if they are few, and otherwise those nearest to the usual ones."""
    if allowed is not None and len(allowed) <= 3:
        return [*allowed]
    return [*dict.fromkeys(nearest(value, allowed) for value in usual)]


def _heads(limits: Limits) -> Iterator[tuple[CacheShape, int]]:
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
    positions, counts = _ints([*itertools.chain(*parts)]), [len(part) for part in parts]
    blocks = tables[np.repeat(np.arange(len(parts)), counts), positions // block_size]
    return BatchLayout(
        positions=positions,
        slot_mapping=blocks * block_size + positions % block_size,
        query_starts=_ints([0, *itertools.accumulate(counts)]),
        seq_lens=_ints([part.stop for part in parts]),
        block_tables=np.ascontiguousarray(tables),
    )


def _attention(ops: Ops, limits: Limits, *, rotated: bool = False) -> Iterator[Tensor]:
    """Two prompts, a chunk behind a prefix beside a decoding row, and decoding past a block."""
    for number, (shape, heads) in enumerate(_heads(limits)):
        end = max(8, min(shape.block_size + 5, limits.max_context or 1 << 30))
        steps = [
            (range(end - 5), range(3)),
            (range(end - 5, end - 2), range(3, 4)),
            (range(end - 2, end - 1), range(4, 5)),
            (range(end - 1, end),),
        ]
        sizes, width = _sizes(shape, heads)
        blocks_each, table = -(-end // shape.block_size), _weight(ops, "embedding", 47, width)
        for window in (None, 4) if limits.sliding_window and number == 0 else (None,):
            options = AttentionOptions(
                **sizes, scale=1.4 * shape.head_dim**-0.5, sliding_window=window
            )
            cache = ops.allocate_cache(shape, 2 * blocks_each)
            for parts in steps:
                layout = _layout(parts, shape.block_size, blocks_each)
                qkv = ops.embed(ops.upload([layout.slot_mapping * 5 % 47])[0], table)
                plan = ops.plan_attention(layout, shape)
                if rotated:
                    angles = _angles(ops, layout.positions, shape.head_dim)
                    rope = RopeOptions(**sizes, interleaved=bool(window))
                    yield ops.rope_attention(qkv, angles, rope, cache, plan, options)
                else:
                    yield ops.attention(qkv, cache, plan, options)


def _rope(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    for (shape, heads), interleaved in itertools.product(_heads(limits), (False, True)):
        positions, (sizes, width) = [7, 0, 900][: _count(limits)], _sizes(shape, heads)
        qkv, angles = _rows(ops, positions, width), _angles(ops, positions, shape.head_dim)
        yield ops.rope(qkv, angles, RopeOptions(**sizes, interleaved=interleaved))


def _add_rms_norm(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    x, weight = _matrix(ops, limits), _weight(ops, "norm", _width(limits))
    yield from ops.add_rms_norm(x, _matrix(ops, limits, 3), weight, 0.1)
    yield from ops.add_rms_norm(x, None, weight, 0.1)
    yield x  # It must be unchanged.


def _linear(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    for biased in (False, True):
        weight = _weight(ops, "linear", 256, _width(limits), biased=biased)
        yield ops.linear(_matrix(ops, limits), weight)


def _logits(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    for role in ("linear", "tied_embedding"):
        yield ops.logits(_matrix(ops, limits), _weight(ops, role, _VOCABULARY, _width(limits)))


def _select_experts(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    router = _weight(ops, "router", 16, _width(limits), biased=True)
    x = ops.scale_activations(_matrix(ops, limits), _width(limits) ** -0.5)
    yield from ops.select_experts(x, router, RouterOptions(top_k=2))
    grouped = RouterOptions(
        scoring="sigmoid", num_groups=4, top_groups=2, top_k=4, renormalize=True, scale=2.5
    )
    yield from ops.select_experts(x, router, grouped)


def _quantized_formats(width: int) -> Iterator[QuantizedFormat]:
    """Each kind of code in the group sizes that kernels mostly ask for, and with zero points."""
    for size in (32, 64, 128, width + -width % 32):
        yield QuantizedFormat(codes="int4", group_size=size)
        yield QuantizedFormat(codes="int8", group_size=size)
    yield QuantizedFormat(codes="int4", group_size=128, scale_format="float16", has_zeros=True)
    yield QuantizedFormat(codes="fp8", group_size=128, scale_format="float32")


def _quantized_linear(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    """Kernels often have one path for up to three rows, and another for more."""
    width = _width(limits)
    inputs = _matrix(ops, limits), _rows(ops, range(min(9, limits.max_rows or 9)), width)
    for number, format in enumerate(_quantized_formats(width)):
        source = random_quantized("linear", (64, width), format, biased=number % 3 == 0)
        weight = ops.load_quantized(source)
        yield from (ops.quantized_linear(x, weight) for x in inputs)


def _apply_quantized_experts(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    width, rows = _width(limits), _count(limits)
    ids, weights = ops.upload([np.resize(_ints([3, 0, 2, 3]), (rows, 2)), _noise(rows, 2)])
    for format in _quantized_formats(width):
        shapes = (4, 256, width), (4, width, 128)
        gate_up, down = (ops.load_quantized(random_quantized("experts", s, format)) for s in shapes)
        yield ops.apply_quantized_experts(_matrix(ops, limits), ids, weights, gate_up, down)


def _apply_experts(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    """A decode step and a prefill. Of four experts, one gets all rows and one gets none."""
    width = _width(limits)
    gate_up, down = _weight(ops, "experts", 4, 128, width), _weight(ops, "experts", 4, width, 64)
    for rows in (_count(limits), min(520, limits.max_rows or 520)):
        ids, weights = ops.upload([np.resize(_ints([3, 0, 2, 3]), (rows, 2)), _noise(rows, 2)])
        x = ops.scale_activations(_rows(ops, range(rows), width), width**-0.5)
        yield ops.apply_experts(x, ids, weights, gate_up, down)


def _given_logits(ops: Ops, limits: Limits) -> tuple[Tensor, Callable[..., NDArray[Any]]]:
    """Logits, and a function that makes a column of settings for their rows."""
    rows = _count(limits)
    [logits] = ops.upload([3 * _noise(rows, _VOCABULARY)])
    return logits, lambda *values, dtype=np.float32: np.resize(np.array(values, dtype), rows)


def _edit_logits(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    logits, _ = _given_logits(ops, limits)
    bias = [(_ints([3, 40]), np.array([2, -np.inf], np.float32))] * _count(limits)
    masks = TokenMasks(rows=_ints([0]), words=np.full((1, _VOCABULARY // 32), -7777, np.int32))
    yield ops.edit_logits(logits, LogitEdits(bias=SparseRows.from_rows(bias), masks=masks))


def _draw(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    logits, column = _given_logits(ops, limits)
    settings = DrawSettings(
        vocab_limit=_VOCABULARY - 3,
        temperatures=column(0.8, 0, 1.5),
        min_p=column(0, 0, 0.05),
        top_k=column(9, 0, 0, dtype=np.int32),
        top_p=column(0.9, 1, 1),
        uniforms=column(0.3, 0.5, 0.8),
    )
    yield from ops.draw(logits, settings, True)


def _logprobs(ops: Ops, limits: Limits) -> Iterator[Tensor]:
    logits, column = _given_logits(ops, limits)
    query = LogprobQuery(
        temperatures=column(1, 0.5),
        normalize=column(1, 1, 0, dtype=bool),
        top_k=column(4, dtype=np.int32),
        entropy=True,
    )
    yield from ops.logprobs(logits, ops.upload([column(5, 300, dtype=np.int32)])[0], query)


def _decode_steps(ops: Ops, shape: CacheShape, heads: int, ranks: int) -> list[NDArray[Any]]:
    """Steps through every kind of op, from one graph if the ops make one."""
    sizes, width = _sizes(shape, heads)
    table, norm = _weight(ops, "embedding", 48, width), _weight(ops, "norm", width)
    projection = _weight(ops, "linear", 16, heads * shape.head_dim // 2)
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
            token = _ints([9 + position])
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


_CASES: Final[dict[str, Callable[[Ops, Limits], Iterator[Tensor]]]] = {
    "embed": lambda ops, limits: iter([_matrix(ops, limits)]),
    "linear": _linear,
    "logits": _logits,
    "add_rms_norm": _add_rms_norm,
    "gated_silu": lambda ops, limits: iter([ops.gated_silu(_matrix(ops, limits))]),
    "rope_angles": lambda ops, limits: iter([_angles(ops, [70_000, 0, 9][: _count(limits)], 64)]),
    "rope": _rope,
    "select_experts": _select_experts,
    "apply_experts": _apply_experts,
    "quantized_linear": _quantized_linear,
    "apply_quantized_experts": _apply_quantized_experts,
    "attention": _attention,
    "rope_attention": lambda ops, limits: _attention(ops, limits, rotated=True),
    "edit_logits": _edit_logits,
    "draw": _draw,
    "logprobs": _logprobs,
}
