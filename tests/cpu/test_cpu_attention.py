"""The ways in which `cpu` cuts attention into tasks and tiles all give one result."""

import itertools

import _fd_backends_cpu as native
import numpy as np
import pytest

from fd_backends.contract import AttentionOptions, BatchLayout, CacheShape
from fd_backends_cpu.ops import CpuOps

LENGTH = 600  # Two spans and a part.
# Whole; every size of tile, on both sides of a span's edge; and single tokens in each span.
SCHEDULES = (
    (0, LENGTH),
    (0, *itertools.accumulate(range(1, 15), initial=200), LENGTH),
    (0, 1, 99, 100, 255, 256, 257, 511, 512, 513, LENGTH - 1, LENGTH),
)


def exact_in_every_type(random, heads, dim):
    """Return keys or values that no type of cache rounds, with several int8 scales."""
    codes = random.integers(-127, 128, (LENGTH, heads, dim))
    codes[..., 0] = 127
    return codes * 2.0 ** random.integers(-8, -5, (LENGTH, heads, 1))


def reference(queries, keys, values, options):
    group = options.num_heads // options.num_kv_heads
    keys, values = (np.repeat(x, group, 1).swapaxes(0, 1) for x in (keys, values))
    scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * options.scale
    age = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
    weights = np.exp(scores) * ((age >= 0) & (age < (options.sliding_window or LENGTH)))
    return (weights @ values / weights.sum(-1, keepdims=True)).swapaxes(0, 1).reshape(LENGTH, -1)


def attend_in_steps(ops, qkv, shape, options, edges, random):
    size = shape.block_size
    table = random.permutation(LENGTH // size + 1).astype(np.int32)
    cache = ops.allocate_cache(shape, len(table))

    def step(rows, first):
        positions = np.arange(first, first + len(rows), dtype=np.int32)
        layout = BatchLayout(
            positions=positions,
            slot_mapping=table[positions // size] * size + positions % size,
            query_starts=np.array([0, len(rows)], np.int32),
            seq_lens=positions[-1:] + 1,
            block_tables=table[None],
        )
        return ops.attention(*ops.upload([rows]), cache, ops.plan_attention(layout, shape), options)

    step(np.full_like(qkv, np.nan), 0)  # What an earlier sequence may have left in the blocks.
    steps = [step(qkv[first:end], first) for first, end in itertools.pairwise(edges)]
    return np.concatenate(ops.download(steps)())


@pytest.mark.parametrize("variant", native.variants())
@pytest.mark.parametrize(
    ("dtype", "heads", "kv_heads", "dim", "block_size", "window"),
    [
        ("int8", 17, 17, 8, 16, None),  # So many heads that a task decodes several.
        ("int8", 3, 1, 70, 7, 290),
        ("float16", 14, 1, 20, 40, None),  # One token's queries fill more than a tile.
        ("bfloat16", 2, 2, 64, 300, 5),
        (None, 4, 2, 33, 1, 100),
    ],
)
def test_attention_has_the_same_bits_however_it_is_cut(
    variant, dtype, heads, kv_heads, dim, block_size, window
):
    random = np.random.default_rng(0)
    sizes = {"num_kv_heads": kv_heads, "head_dim": dim, "kv_cache_dtype": dtype}
    shape = CacheShape(block_size=block_size, **sizes)
    options = AttentionOptions(num_heads=heads, scale=0.125, sliding_window=window, **sizes)
    queries = random.standard_normal((LENGTH, heads, dim), np.float32)
    keys, values = (exact_in_every_type(random, kv_heads, dim) for _ in range(2))
    qkv = np.concatenate([queries, keys, values], 1).reshape(LENGTH, -1).astype(np.float32)

    whole, *others = (
        attend_in_steps(CpuOps(variant, threads), qkv, shape, options, edges, random)
        for threads, edges in zip((1, 2, 1, 3), (*SCHEDULES, SCHEDULES[-1]), strict=True)
    )
    np.testing.assert_allclose(whole, reference(queries, keys, values, options), 0, 3e-6)
    for other in others:
        np.testing.assert_array_equal(other.view(np.int32), whole.view(np.int32))
