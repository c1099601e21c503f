"""Finding a row's top tokens without sorting it.

A token's key is an int64 that orders as tokens do: by value, and among equal values by lower id.
One pass finds each lane's best token. The k-th best of those is a floor under the top k, so a
second pass keeps only a few candidates, and bisection over them finds the exact edge.
"""

import triton
import triton.language as tl

LOWEST_KEY = tl.constexpr(-(2**63) + 1)
_HIGHEST_KEY = tl.constexpr(2**63 - 1)


@triton.jit
def _flipped(bits: tl.tensor) -> tl.tensor:
    """Turns a float's bits into an int32 of the same order, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def key_of(x: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """Pack each logit and its token id into an int64 key that sorts as tokens rank."""
    bits = tl.where(x == 0, 0, x.to(tl.int32, bitcast=True))  # -0 equals 0.
    return (_flipped(bits).to(tl.int64) << 32) | (0x7FFFFFFF - ids).to(tl.int64)


@triton.jit
def value_of(key: tl.tensor) -> tl.tensor:
    """Return the logit that a key holds."""
    return _flipped((key >> 32).to(tl.int32)).to(tl.float32, bitcast=True)


@triton.jit
def id_of(key: tl.tensor) -> tl.tensor:
    """Return the token id that a key holds."""
    return 0x7FFFFFFF - key.to(tl.int32)


@triton.jit
def read(
    row: tl.tensor, ids: tl.tensor, size: tl.tensor, limit: tl.tensor, temperature: tl.tensor
) -> tl.tensor:
    """Load logits divided by the temperature, with -inf for the ids from `limit` on.

    NaN becomes +inf, which fails the row as well.
    """
    x = tl.load(row + ids, ids < size, 0.0)  # Masked by the round size, the loads are vectors.
    x = tl.where(ids < limit, x, float("-inf"))
    if temperature != 1:
        x = tl.div_rn(x, temperature)
    return tl.where(x != x, float("inf"), x)


@triton.jit
def best_by_lane(
    row: tl.tensor, size: tl.tensor, limit: tl.tensor, temperature: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return each lane's highest key, among the ids that equal the lane modulo `BLOCK`."""
    lanes = tl.arange(0, BLOCK)
    best, found = tl.full([BLOCK], float("-inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(0, limit, BLOCK):
        x = read(row, start + lanes, size, limit, temperature)
        found = tl.where(x > best, start, found)
        best = tl.maximum(best, x)
    return key_of(best, found + lanes)


@triton.jit
def gather(
    row: tl.tensor,
    size: tl.tensor,
    limit: tl.tensor,
    temperature: tl.tensor,
    floor: tl.tensor,
    keys: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Write the keys from `floor` up to `keys`, in id order, and return their number."""
    count = 0
    for start in range(0, limit, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        key = key_of(read(row, ids, size, limit, temperature), ids)
        count += append(keys + count, key, (key >= floor) & (ids < limit))
    tl.debug_barrier()  # Other threads of this program read them next.
    return count


@triton.jit
def append(keys: tl.tensor, key: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store the wanted keys side by side at `keys`, and return their number."""
    count = tl.sum(wanted.to(tl.int32))
    if count > 0:
        tl.store(keys + tl.cumsum(wanted.to(tl.int32), 0) - 1, key, wanted)
    return count


@triton.jit
def _weigh(
    keys: tl.tensor,
    count: tl.tensor,
    pivot: tl.tensor,
    top: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The number or mass of the keys from `pivot` up, the least of them, and the next below."""
    weight = tl.zeros([BLOCK], tl.float32)
    above, below = tl.full([BLOCK], _HIGHEST_KEY, tl.int64), tl.full([BLOCK], LOWEST_KEY, tl.int64)
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        key = tl.load(keys + at, at < count, LOWEST_KEY)
        reached = (key >= pivot) & (at < count)
        if BY_MASS:
            weight += tl.where(reached, tl.exp(value_of(key) - top), 0.0)
        else:
            weight += reached.to(tl.float32)
        above = tl.where(reached, tl.minimum(above, key), above)
        below = tl.where(reached, below, tl.maximum(below, key))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def edge(
    keys: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    target: tl.tensor,
    BY_MASS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Find the key at which the top tokens reach a target count or mass, by bisection.

    It is the highest such key from `low` to `high`, which is the row's top key.
    """
    top = value_of(high)
    while low < high:
        pivot = tl.maximum((low >> 1) + (high >> 1), low + 1)
        weight, above, below = _weigh(keys, count, pivot, top, BY_MASS, BLOCK)
        low = tl.where(weight >= target, above, low)
        high = tl.where(weight >= target, high, tl.maximum(below, low))
    return low


@triton.jit
def floor_of_top(best: tl.tensor, k: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """Return a key that at least k tokens reach, from `best_by_lane`. `keys` is scratch space."""
    floor = tl.full([], LOWEST_KEY, tl.int64)
    if k <= best.shape[0] // 2:
        tl.store(keys + tl.arange(0, best.shape[0]), best)
        tl.debug_barrier()
        floor = edge(keys, best.shape[0], tl.min(best), tl.max(best), k, False, best.shape[0])
        tl.debug_barrier()
    return floor
