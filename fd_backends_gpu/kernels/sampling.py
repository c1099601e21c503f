"""The draw and the scores. One program takes one row, so its bits depend on no other."""

import triton
import triton.language as tl

from fd_backends.contract import ALL_BANNED, NOT_FINITE
from fd_backends_gpu.kernels.selection import (
    LOWEST_KEY,
    append,
    best_by_lane,
    edge,
    floor_of_top,
    gather,
    id_of,
    key_of,
    read,
    value_of,
)

_ALL_BANNED = tl.constexpr(ALL_BANNED)
_NOT_FINITE = tl.constexpr(NOT_FINITE)


@triton.jit
def _surviving(
    row: tl.tensor,
    ids: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    temperature: tl.tensor,
    top: tl.tensor,
    min_p: tl.tensor,
    floor: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The processed logits, and their weights."""
    x = read(row, ids, size, limit, temperature)
    weights = tl.exp(x - top)
    kept = (weights >= min_p) & (key_of(x, ids) >= floor)
    return tl.where(kept, x, float("-inf")), tl.where(kept, weights, 0.0)


@triton.jit
def _cut(
    row: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    temperature: tl.tensor,
    best: tl.tensor,
    min_p: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The lowest key that top_k and top_p keep. It may lie under what min_p keeps."""
    top_key = tl.max(best)
    top = value_of(top_key)
    floor = tl.full([], LOWEST_KEY, tl.int64)
    if top_k > 0:
        floor = floor_of_top(best, top_k, keys)
        count = gather(row, size, limit, temperature, floor, keys, BLOCK)
        floor = edge(keys, count, floor, top_key, top_k, False, BLOCK)
        tl.debug_barrier()
    if top_p < 1:
        masses = tl.zeros([BLOCK], tl.float32)
        for start in range(0, limit, BLOCK):
            ids = start + tl.arange(0, BLOCK)
            masses += _surviving(row, ids, size, limit, temperature, top, min_p, floor)[1]
        total = tl.sum(masses)
        # Lighter tokens than this hold less than 1 - p together, so none of them is needed.
        lightest = top + tl.log(tl.minimum(0.5 * (1 - top_p) * total / limit, 1.0))
        floor = tl.maximum(floor, key_of(lightest, limit))
        count = gather(row, size, limit, temperature, floor, keys, BLOCK)
        floor = edge(keys, count, floor, top_key, top_p * total, True, BLOCK)
    return floor


@triton.jit
def _first_past(weights: tl.tensor, target: tl.tensor) -> tl.tensor:
    """The first positive weight whose running sum exceeds the target, or else the last."""
    places = tl.arange(0, weights.shape[0])
    passed = (weights > 0) & (tl.cumsum(weights, 0) > target)
    last = tl.max(tl.where(weights > 0, places, 0))
    return tl.min(tl.where(passed, places, last))


@triton.jit(do_not_specialize=["limit"])
def draw(
    logits: tl.tensor,
    settings: tl.tensor,
    top_ks: tl.tensor,
    scratch: tl.tensor,
    drawn: tl.tensor,
    floors: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    scratch_width: tl.tensor,
    BLOCK: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Filter each row of logits and draw its token, with one program per row.

    `settings` is [R, 4]: temperature, min_p, top_p and u. `floors` [R, 2] is for `processed`.
    """
    number = tl.program_id(0).to(tl.int64)
    row, setting = logits + number * size, settings + 4 * number
    greedy = tl.load(setting) == 0
    temperature = tl.where(greedy, 1.0, tl.load(setting))
    min_p, top_p, top_k = tl.load(setting + 1), tl.load(setting + 2), tl.load(top_ks + number)
    best = best_by_lane(row, size, limit, temperature, BLOCK)
    top_key = tl.max(best)
    top, token, floor = value_of(top_key), id_of(top_key), top_key
    if tl.abs(top) == float("inf"):
        token = tl.where(top < 0, _ALL_BANNED, _NOT_FINITE)
    elif not greedy:
        keys = scratch + number * scratch_width
        floor = _cut(row, size, limit, temperature, best, min_p, top_k, top_p, keys, BLOCK)
        lanes, chunks = tl.arange(0, BLOCK), tl.arange(0, CHUNKS)
        masses = tl.zeros([CHUNKS], tl.float32)
        for chunk in range(tl.cdiv(limit, BLOCK)):
            ids = chunk * BLOCK + lanes
            mass = tl.sum(_surviving(row, ids, size, limit, temperature, top, min_p, floor)[1])
            masses = tl.where(chunks == chunk, mass, masses)
        target = tl.load(setting + 3) * tl.sum(masses)
        found = _first_past(masses, target)
        target -= tl.sum(tl.where(chunks < found, masses, 0.0))
        weights = _surviving(
            row, found * BLOCK + lanes, size, limit, temperature, top, min_p, floor
        )[1]
        token = found * BLOCK + _first_past(weights, target)
    tl.store(drawn + number, token)
    tl.store(floors + 2 * number, top_key)
    tl.store(floors + 2 * number + 1, floor)


@triton.jit(do_not_specialize=["limit"])
def processed(
    logits: tl.tensor,
    settings: tl.tensor,
    floors: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Write out the logits that `draw` saw, after its filters. The grid is (rows, blocks)."""
    number = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    temperature, min_p = tl.load(settings + 4 * number), tl.load(settings + 4 * number + 1)
    top, floor = value_of(tl.load(floors + 2 * number)), tl.load(floors + 2 * number + 1)
    temperature = tl.where(temperature == 0, 1.0, temperature)
    x = _surviving(logits + number * size, ids, size, limit, temperature, top, min_p, floor)[0]
    tl.store(out + number * size + ids, x, ids < size)


@triton.jit(do_not_specialize=["width"])
def score(
    logits: tl.tensor,
    tokens: tl.tensor,
    temperatures: tl.tensor,
    normalize: tl.tensor,
    top_ks: tl.tensor,
    scratch: tl.tensor,
    logprobs: tl.tensor,
    ranks: tl.tensor,
    entropies: tl.tensor,
    shifts: tl.tensor,
    top_keys: tl.tensor,
    size: tl.tensor,
    scratch_width: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Score each row's given token, and collect the keys of its top tokens in id order.

    `shifts` [N, 2] is for `split_keys`.
    """
    number = tl.program_id(0).to(tl.int64)
    top_k, token = tl.load(top_ks + number), tl.load(tokens + number)
    if (top_k < 0) | (token < 0):
        return
    row, temperature = logits + number * size, tl.load(temperatures + number)
    best = best_by_lane(row, size, size, temperature, BLOCK)
    top_key = tl.max(best)
    top, own = value_of(top_key), read(row, token, size, size, temperature)
    masses, moments = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    ahead = tl.zeros([BLOCK], tl.int32)
    for start in range(0, size, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = read(row, ids, size, size, temperature)
        weights = tl.exp(x - top)
        masses += weights
        moments += weights * tl.where(weights == 0, 0.0, x - top)
        ahead += tl.where(ids < token, x >= own, x > own).to(tl.int32)
    total = tl.sum(masses)  # NaN if the top is not finite, and so then is every value.
    normalized = tl.load(normalize + number) != 0
    first, second = tl.where(normalized, top, 0.0), tl.where(normalized, 1.0, 0.0) * tl.log(total)
    tl.store(logprobs + number, own - first - second)
    tl.store(ranks + number, 1 + tl.sum(ahead))
    tl.store(entropies + number, tl.log(total) - tl.sum(moments) / total)
    tl.store(shifts + 2 * number, first)
    tl.store(shifts + 2 * number + 1, second)
    if top_k > 0:
        keys = scratch + number * scratch_width
        floor = floor_of_top(best, top_k, keys)
        count = gather(row, size, size, temperature, floor, keys, BLOCK)
        floor = edge(keys, count, floor, top_key, top_k, False, BLOCK)
        written = 0
        for start in range(0, count, BLOCK):
            at = start + tl.arange(0, BLOCK)
            key = tl.load(keys + at, at < count, LOWEST_KEY)
            wanted = (key >= floor) & (at < count)
            written += append(top_keys + number * width + written, key, wanted)


@triton.jit(do_not_specialize=["width"])
def split_keys(
    top_keys: tl.tensor,
    shifts: tl.tensor,
    top_ids: tl.tensor,
    top_logprobs: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Split sorted keys into token ids and logprobs. The grid is (rows, blocks)."""
    number = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = number * width + columns, columns < width
    key = tl.load(top_keys + at, inside, LOWEST_KEY)
    first, second = tl.load(shifts + 2 * number), tl.load(shifts + 2 * number + 1)
    filled = key != LOWEST_KEY
    tl.store(top_ids + at, tl.where(filled, id_of(key), 0), inside)
    tl.store(top_logprobs + at, tl.where(filled, value_of(key) - first - second, 0.0), inside)
