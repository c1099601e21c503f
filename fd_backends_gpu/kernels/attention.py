"""Paged attention. `attention_plan.py` describes the jobs, and the parts that they leave.

A layer's cache is [blocks, 2 * kv_heads, block_size, dim], with the key heads first. A latent one
is [blocks, kv_heads, block_size, dim + latent], with each value behind its key. `PAGE` counts
the items in the last two dimensions, which in int8 hold scales too: see `cache_types.py`.

A softmax in progress is (top, mass, weighted): the highest score, in base 2, and the sums of
2^(score - top) and of that times the values.
"""

import triton
import triton.language as tl

from fd_backends_gpu.kernels.cache_types import scale_at

_NO_SCORE = tl.constexpr(-1e30)  # Finite, so that a row which has seen no key makes no NaN.
_PARTS_AT_ONCE = tl.constexpr(8)
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _empty(ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    top = tl.full([ROWS], _NO_SCORE, tl.float32)
    return top, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, WIDTH], tl.float32)


@triton.jit
def _merged(
    top: tl.tensor,
    mass: tl.tensor,
    weighted: tl.tensor,
    next_top: tl.tensor,
    next_mass: tl.tensor,
    next_weighted: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The fused multiply-adds are written out, so that both callers round alike."""
    both = tl.maximum(top, next_top)
    old, new = tl.exp2(top - both), tl.exp2(next_top - both)
    old_wide = tl.broadcast_to(old[:, None], weighted.shape)
    return (
        both,
        tl.fma(mass, old, next_mass * new),
        tl.fma(weighted, old_wide, next_weighted * new[:, None]),
    )


@triton.jit
def _normalised(
    top: tl.tensor, mass: tl.tensor, weighted: tl.tensor, sinks: tl.tensor, head: tl.tensor
) -> tl.tensor:
    """The sink joins here, once. Its exponent is bounded so that the mass stays finite."""
    if sinks is not None:
        above = tl.fma(tl.load(sinks + head), tl.full(top.shape, _LOG2_E, tl.float32), -top)
        mass += tl.exp2(tl.minimum(above, 126.0))
    return weighted * tl.div_rn(tl.full(mass.shape, 1, tl.float32), mass)[:, None]


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The hardware's own is good to only 11 bits, which a cap of 50 would magnify."""
    small = tl.exp2(tl.abs(x) * (-2 * _LOG2_E))
    far = (1 - small) / (1 + small)
    square = x * x  # Near 0 that difference cancels, so the series takes over.
    near = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * 62 / 2835)))
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@triton.jit
def _cached(
    page: tl.tensor,
    place: tl.tensor,
    inside: tl.tensor,
    scale_index: tl.tensor,
    written: tl.tensor,
    like: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Read keys or values, in the type of the queries. Every read of the cache goes through it."""
    if page.dtype.element_ty == tl.int8:
        scale = tl.load(scale_at(page, scale_index, BLOCK_SIZE, WIDTH), written, 0.0)
        numbers = tl.load(page + place, inside, 0).to(tl.float32) * scale
    else:
        numbers = tl.load(page + place, inside, 0.0)
        if numbers.dtype != like.dtype:
            numbers = numbers.to(tl.float32)
    return numbers.to(like.dtype)


@triton.jit
def _take_in(
    top: tl.tensor,
    mass: tl.tensor,
    weighted: tl.tensor,
    queries: tl.tensor,
    latent_queries: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    kv_heads: tl.tensor,
    scale: tl.tensor,
    cap_scale: tl.tensor,
    window: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    MASKED: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Add the keys from `start` to `end`. Unless `MASKED`, every row sees all of them."""
    columns = tl.arange(0, queries.shape[1])[None, :]
    value_columns = tl.arange(0, weighted.shape[1])[None, :]
    all_keys = kv_heads * PAGE
    width: tl.constexpr = DIM + LATENT
    for first in range(start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        inside, inside_value = columns < DIM, value_columns < LATENT
        if MASKED:  # Later slots may hold NaN, which a weight of 0 would not remove.
            block = tl.load(table + key // BLOCK_SIZE, key < end, 0)
            inside, inside_value = (
                (key < end)[:, None] & inside,
                (key < end)[:, None] & inside_value,
            )
        else:
            block = tl.load(table + key // BLOCK_SIZE)
        page = pages + (block.to(tl.int64) * (all_keys * (1 if LATENT else 2)))[:, None]
        offset, written = (key % BLOCK_SIZE)[:, None], (key < end)[:, None]
        place = offset * width + columns
        keys = _cached(page, place, inside, offset, written, queries, BLOCK_SIZE, width)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        if LATENT:  # One read of the latents serves both products, for all the tile's heads.
            values = _cached(
                page, offset * width + DIM + value_columns, inside_value, BLOCK_SIZE + offset,
                written, queries, BLOCK_SIZE, width,
            )  # fmt: skip
            scores = tl.dot(latent_queries, tl.trans(values), scores, input_precision="ieee")
        if cap_scale is not None:
            scores = _tanh(scores * cap_scale)
        if MASKED:
            distance = positions[:, None] - key[None, :]
            scores = tl.where((distance >= 0) & (distance < window), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_top[:, None])
        fade = tl.exp2(top - new_top)
        if not LATENT:
            values = _cached(
                page + all_keys, place, inside, offset, written, queries, BLOCK_SIZE, width
            )
        weighted = tl.dot(
            weights.to(values.dtype), values, weighted * fade[:, None], input_precision="ieee"
        )
        top, mass = new_top, mass * fade + tl.sum(weights, 1)
    return top, mass, weighted


@triton.jit
def _leave_part(
    parts: tl.tensor,
    index: tl.tensor,
    wanted: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    weighted: tl.tensor,
) -> None:
    """`parts` is [parts x heads, width + 16]: `weighted`, then `top` and `mass`, then padding."""
    at = parts + index.to(tl.int64) * (weighted.shape[1] + 16)
    tl.store(at[:, None] + tl.arange(0, weighted.shape[1])[None, :], weighted, wanted[:, None])
    tl.store(at + weighted.shape[1], top, wanted)
    tl.store(at + weighted.shape[1] + 1, mass, wanted)


@triton.jit(do_not_specialize=["heads", "kv_heads", "packed", "window"])
def attend(
    queries: tl.tensor,
    qkv: tl.tensor,
    sinks: tl.tensor,
    cache: tl.tensor,
    tables: tl.tensor,
    jobs: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    packed: tl.tensor,
    scale: tl.tensor,
    cap_scale: tl.tensor,
    window: tl.tensor,
    SPLIT: tl.constexpr,
    PREFILL: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Compute paged attention for a table of jobs.

    There is one program for each job and group of `packed` query heads, which share a key head.

    With `SPLIT`, each run of that many positions gets a softmax of its own, and these are merged
    in order: here, or by `merge_parts`. A row then has the same bits in every kind of job.

    With a soft cap, `cap_scale` multiplies a score before its tanh, and `scale` after it. With
    `LATENT`, the latent queries are read from `qkv`. `WIDTH` holds a value, and `KEY_WIDTH` a key.
    """
    groups = heads // packed
    job = jobs + tl.program_id(0) // groups * 8
    first_row, count, position = tl.load(job), tl.load(job + 1), tl.load(job + 2)
    table = tables + tl.load(job + 3)
    start, end, part = tl.load(job + 4), tl.load(job + 5), tl.load(job + 6)
    if count == 0:
        return
    first_head = tl.program_id(0) % groups * packed
    token, head = tl.arange(0, ROWS) // packed, first_head + tl.arange(0, ROWS) % packed
    row, used = (first_row + token).to(tl.int64), (token < count)[:, None]
    columns, key_columns = tl.arange(0, WIDTH)[None, :], tl.arange(0, KEY_WIDTH)[None, :]
    place = (row * heads + head)[:, None]
    tile = tl.load(queries + place * DIM + key_columns, used & (key_columns < DIM), 0.0)
    latents = tile
    if LATENT:
        first_latent = row * (heads + kv_heads) * (DIM + LATENT) + heads * DIM
        at = qkv + (first_latent + kv_heads * (DIM + LATENT) + head * LATENT)[:, None] + columns
        latents = tl.load(at, used & (columns < LATENT), 0.0)
    pages = cache + first_head // (heads // kv_heads) * PAGE
    positions = position + tl.minimum(token, count - 1)
    seen = tl.maximum(position + 1 - window, 0) // KEYS * KEYS

    top, mass, weighted = _empty(ROWS, WIDTH)
    if SPLIT:
        for first in range(start, end, SPLIT):
            run_top, run_mass, run_weighted = _empty(ROWS, WIDTH)
            run_top, run_mass, run_weighted = _take_in(
                run_top, run_mass, run_weighted, tile, latents, positions, pages, table, kv_heads,
                scale, cap_scale, window, tl.maximum(first, seen), tl.minimum(first + SPLIT, end),
                True, DIM, LATENT, BLOCK_SIZE, PAGE, KEYS,
            )  # fmt: skip
            if part >= 0:
                index = (part + (first - start) // SPLIT) * heads + head
                _leave_part(parts, index, token < count, run_top, run_mass, run_weighted)
            top, mass, weighted = _merged(top, mass, weighted, run_top, run_mass, run_weighted)
    else:
        start = tl.maximum(start, seen)
        if PREFILL:
            plain = tl.where(end <= window, position // KEYS * KEYS, start)
            top, mass, weighted = _take_in(
                top, mass, weighted, tile, latents, positions, pages, table, kv_heads, scale,
                cap_scale, window, start, plain, False, DIM, LATENT, BLOCK_SIZE, PAGE, KEYS,
            )  # fmt: skip
            start = plain
        top, mass, weighted = _take_in(
            top, mass, weighted, tile, latents, positions, pages, table, kv_heads, scale, cap_scale,
            window, start, end, True, DIM, LATENT, BLOCK_SIZE, PAGE, KEYS,
        )  # fmt: skip
        if not PREFILL:  # noqa: SIM102  The outer condition is settled by the compiler.
            if part >= 0:
                _leave_part(parts, part * heads + head, token < count, top, mass, weighted)
    if part < 0:
        size: tl.constexpr = LATENT if LATENT else DIM
        result = _normalised(top, mass, weighted, sinks, head)
        tl.store(out + place * size + columns, result, used & (columns < size))


@triton.jit(do_not_specialize=["heads"])
def merge_parts(
    parts: tl.tensor,
    merges: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Finish the softmax of each row that was cut into parts. The grid is (merges, heads)."""
    merge = merges + tl.program_id(0) * 3
    row, first, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
    if count == 0:
        return
    head, columns = tl.program_id(1) + tl.arange(0, 1), tl.arange(0, WIDTH)[None, :]
    top, mass, weighted = _empty(1, WIDTH)
    for done in range(0, count, _PARTS_AT_ONCE):
        for more in tl.static_range(_PARTS_AT_ONCE):  # Unrolled, so that the loads overlap.
            at = parts + ((first + done + more) * heads + head).to(tl.int64) * (WIDTH + 16)
            there = tl.full([1], done + more, tl.int32) < count
            top, mass, weighted = _merged(
                top,
                mass,
                weighted,
                tl.load(at + WIDTH, there, _NO_SCORE),
                tl.load(at + WIDTH + 1, there, 0.0),
                tl.load(at[:, None] + columns, there[:, None], 0.0),
            )
    at_out = (row.to(tl.int64) * heads + head)[:, None] * DIM + columns
    tl.store(out + at_out, _normalised(top, mass, weighted, sinks, head), columns < DIM)
