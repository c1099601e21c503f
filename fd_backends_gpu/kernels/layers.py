"""The kernels that work on one row at a time."""

import triton
import triton.language as tl

from fd_backends_gpu.kernels.cache_types import (
    code_scale,
    magnitude_bits,
    scale_at,
    store_codes,
    store_floats,
)


@triton.jit
def add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Add the residual and apply an RMS norm, with one program per row.

    Without `residual`, `total` is not written.
    """
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if residual is not None:
        rounded = (row + tl.load(residual + at, inside, 0.0).to(tl.float32)).to(x.dtype.element_ty)
        tl.store(total + at, rounded, inside)
        row = rounded.to(tl.float32)
    tl.store(out + at, row * tl.rsqrt(tl.sum(row * row) / width + eps) * gain, inside)


@triton.jit
def grouped_rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    weight_groups: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Apply an RMS norm to each `size` values, with one program for each such group.

    `weight` may be None. Otherwise it spans `weight_groups` groups, and then starts again.
    """
    group, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = columns < size
    values = tl.load(x + group * size + columns, inside, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values) / size + eps)
    if weight is not None:
        normed *= offset + tl.load(weight + group % weight_groups * size + columns, inside, 0.0)
    tl.store(out + group * size + columns, normed, inside)


@triton.jit
def gated_silu(gate_up: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Compute `silu(gate) * up`. The grid is (rows, blocks of columns)."""
    start = tl.program_id(0).to(tl.int64) * width
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    gate = tl.load(gate_up + 2 * start + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + 2 * start + width + columns, inside, 0.0).to(tl.float32)
    tl.store(out + start + columns, gate / (1 + tl.exp(-gate)) * up, inside)


@triton.jit
def _pairs(
    ANGLES: tl.constexpr, INTERLEAVED: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Where the two values of each pair stand in a head. Pairs past `ANGLES` don't turn."""
    pair = tl.arange(0, PAIRS)
    if INTERLEAVED:
        first, second = 2 * pair, 2 * pair + 1
    elif 2 * ANGLES == DIM and ANGLES == PAIRS:  # Written out, so that the loads are vectors.
        first, second = pair, pair + ANGLES
    else:
        first = tl.where(pair < ANGLES, pair, 2 * pair)
        second = tl.where(pair < ANGLES, pair + ANGLES, 2 * pair + 1)
    return first[None, :], second[None, :]


@triton.jit
def _gains(
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    is_query: tl.tensor,
    at: tl.tensor,
    DIM: tl.constexpr,
) -> tl.tensor:
    query, key = tl.load(query_norm + at, at < DIM, 0.0), tl.load(key_norm + at, at < DIM, 0.0)
    return tl.where(is_query, query.to(tl.float32), key.to(tl.float32))


@triton.jit(do_not_specialize=["heads", "kv_heads"])
def rope_and_write(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    cache: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    eps: tl.tensor,
    ANGLES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    DIM: tl.constexpr,
    LATENT: tl.constexpr,
    LATENT_WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PAGE: tl.constexpr,
    NARROW: tl.constexpr,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Norm and rotate a row's heads, and store its queries in `queries` and the rest in the cache.

    The grid is (rows, groups of `HEADS` heads). A latent value is no such head: it is stored with
    its key, from a tile that is `LATENT_WIDTH` wide.
    """
    row = tl.program_id(0).to(tl.int64)
    slot = tl.full([1, 1], tl.load(slots + row), tl.int64)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    cached_heads = kv_heads * (1 if LATENT else 2)
    all_heads = heads + cached_heads
    is_query, is_value = head < heads, head >= heads + kv_heads
    first, second = _pairs(ANGLES, INTERLEAVED, DIM, PAIRS)
    own_row = qkv + row * all_heads * (DIM + LATENT)
    source = own_row + head * DIM
    a = tl.load(source + first, (head < all_heads) & (first < DIM), 0.0).to(tl.float32)
    b = tl.load(source + second, (head < all_heads) & (second < DIM), 0.0).to(tl.float32)
    if query_norm is not None:
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + eps)[:, None]
        a = tl.where(is_value, a, a * inverse * _gains(query_norm, key_norm, is_query, first, DIM))
        b = tl.where(is_value, b, b * inverse * _gains(query_norm, key_norm, is_query, second, DIM))
    if ANGLES > 0:
        pair = tl.arange(0, PAIRS)[None, :]
        cos = tl.load(angles + row * 2 * ANGLES + pair, pair < ANGLES, 1.0)
        sin = tl.load(angles + row * 2 * ANGLES + ANGLES + pair, pair < ANGLES, 0.0)
        a, b = tl.where(is_value, a, a * cos - b * sin), tl.where(is_value, b, b * cos + a * sin)

    target = queries + (row * heads + head) * DIM
    tl.store(target + first, a, is_query & (first < DIM))
    tl.store(target + second, b, is_query & (second < DIM))
    cached = (head >= heads) & (head < all_heads) & (slot >= 0)
    page = cache + (slot // BLOCK_SIZE * cached_heads + head - heads) * PAGE
    offset = slot % BLOCK_SIZE
    target = page + offset * (DIM + LATENT)
    if cache.dtype.element_ty == tl.int8:
        scale = code_scale(tl.maximum(magnitude_bits(a), magnitude_bits(b)))
        tl.store(scale_at(page, offset, BLOCK_SIZE, DIM + LATENT), scale, cached)
        store_codes(target + first, a, scale, cached & (first < DIM))
        store_codes(target + second, b, scale, cached & (second < DIM))
    else:
        store_floats(target + first, a, cached & (first < DIM), NARROW)
        store_floats(target + second, b, cached & (second < DIM), NARROW)
    if LATENT:
        columns = tl.arange(0, LATENT_WIDTH)[None, :]
        inside = cached & (columns < LATENT)
        source = own_row + all_heads * DIM + (head - heads) * LATENT + columns
        values = tl.load(source, inside, 0.0).to(tl.float32)
        if cache.dtype.element_ty == tl.int8:
            scale = code_scale(magnitude_bits(values))
            tl.store(scale_at(page, BLOCK_SIZE + offset, BLOCK_SIZE, DIM + LATENT), scale, cached)
            store_codes(target + DIM + columns, values, scale, inside)
        else:
            store_floats(target + DIM + columns, values, inside, NARROW)
