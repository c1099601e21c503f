"""Attention over a cache in each narrow type, whose rounding the contract defines exactly."""

from typing import get_args

import numpy as np
import pytest

from conformance_tests.kit.cases.ops import attend
from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends.contract import AttentionOptions, CacheShape, KvCacheDtype, RopeOptions
from fd_backends.kernels import attention_cases
from fd_backends.kernels.case_inputs import CaseInputs, noise
from fd_backends.kernels.limits import nearest


@pytest.fixture(params=get_args(KvCacheDtype))
def narrow(request, shadow):
    shadow.require_options("kv_cache_dtype")
    return request.param


def uneven(heads):
    """Sizes that differ by token and head, down to float16's subnormals, and a head of zeros.

    The first row keeps its own, so that its result is not tiny.
    """
    sizes = np.resize(np.float32([1, 0.3, 2, 1e-6, 0.7, 0, 0.02]), heads.shape[:2])
    heads[1:] *= sizes[1:, :, None]


def test_narrow_cache(shadow, judge, narrow):
    """Each key and value is rounded by itself before any row reads it, in its own step too."""
    a, b = Seq("A", 303), Seq("B", 12)
    script = [[b[:9]], [b[9], a[:290]], [a[290], b[10]], [a[291:301], b[11]], [a[301]]]
    attend(shadow, judge, script, kv_heads=1, edit=uneven, kv_cache_dtype=narrow)
    for dim in (80, 128):
        attend(shadow, judge, [[b[:9], a[:20]], [b[9], a[20]]], dim=dim, kv_cache_dtype=narrow)


def test_narrow_cache_after_rope(shadow, judge, narrow):
    """A key is rounded after its rotation."""
    a, dim = Seq("A", 21), nearest(16, shadow.aim.head_dims)
    heads = 2 * nearest(2, shadow.aim.group_sizes)
    rope = RopeOptions(num_heads=heads, num_kv_heads=2, head_dim=dim, interleaved=False)
    attend(shadow, judge, [[a[:20]], [a[20]]], rotation=(rope, dim // 2), kv_cache_dtype=narrow)


def test_narrow_cache_with_options(shadow, judge, narrow):
    """A narrow cache goes with a window, a cap, sinks and latent attention."""
    shadow.require_options("latent_dim", "sinks", "soft_cap")
    a = Seq("A", 22)
    options = {"sinks": shadow.weight("parameter", noise(4)), "soft_cap": 2.0}
    for more in ({}, {"latent_dim": 40}):
        script = [[a[:19]], [a[19:21]], [a[21]]]
        attend(shadow, judge, script, 4, window=7, kv_cache_dtype=narrow, **options, **more)


def test_narrow_cache_view(shadow, narrow):
    """A narrow cache and its view each find their own keys, and their own scales."""
    [*attention_cases.view_cache(shadow, CaseInputs.within(shadow, shadow.aim), narrow, 256)]


def test_narrow_cache_size(shadow, judge, narrow):
    """A block takes the memory of its type, with at most a tenth more for scales."""
    sizes = {"block_size": max(16, shadow.block_size), "num_kv_heads": 2, "head_dim": 128}
    shape = CacheShape(**sizes, kv_cache_dtype=narrow)
    least = shape.block_size * shape.slot_values * (1 if narrow == "int8" else 2)
    found = shadow.cache_block_bytes(shape)
    judge.require(least <= found <= 1.1 * least, "a block's bytes", f"about {least:,}", found)


def test_narrow_cache_out_of_range(shadow, judge, narrow):
    """A key that the type cannot hold gives NaN. As an infinity, the softmax would just skip it."""
    too_large = 70_000 if narrow == "float16" and shadow.dtype != "float16" else np.inf
    dim, heads = nearest(16, shadow.aim.head_dims), nearest(1, shadow.aim.group_sizes)
    sizes = {"num_kv_heads": 1, "head_dim": dim, "kv_cache_dtype": narrow}
    shape = CacheShape(block_size=shadow.block_size, **sizes)
    options = AttentionOptions(num_heads=heads, scale=1.0, **sizes)
    qkv = np.ones((2, heads + 2, dim), np.float32)
    qkv[0, heads, 3] = -too_large
    judge.scenario = f"two tokens in a cache of {narrow}; the first one's key holds {-too_large}"
    ops, layout = shadow.ops, Blocks(shape.block_size, 4).layout([Seq("A", 2)[:]])
    x, plan = shadow.activations(qkv.reshape(2, -1)), ops.plan_attention(layout, shape)
    result = shadow.host(ops.attention(x, ops.allocate_cache(shape, 4), plan, options))[1]
    judge.require(np.isnan(result).all(), "the second row's result", "NaN", result[:4])
