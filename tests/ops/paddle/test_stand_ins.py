"""The stand-ins keep those rules of their kernels' sources that a caller could overlook."""

from types import SimpleNamespace

import numpy as np
import paddle
import pytest

from fd_backends.ops.paddle.emulation import weight_only
from fd_backends.ops.paddle.emulation.calls import EmulatedCalls
from fd_backends.ops.paddle.fused import calls
from tests.ops.paddle.stand_ins import HALF, Chip


def integers(values):
    return paddle.to_tensor(values, "int32")


def capture(run):
    graph = paddle.device.cuda.graphs.CUDAGraph(place=paddle.ones([1]).place, pool_id=0)
    graph.capture_begin()
    try:
        run()
    finally:
        graph.capture_end()
    return graph


def test_a_short_last_group_has_the_last_scale():
    ones = paddle.full([64, 192], 129 - 256, "int8")  # Each code is stored with 128 added.
    scales = paddle.to_tensor([[2.0] * 64, [5.0] * 64])
    out = weight_only.on_nvidia(weight_only.Call(paddle.eye(192), ones, scales, "int8", 70, 128))
    np.testing.assert_array_equal(out.numpy()[:, 0], [2] * 128 + [5] * 64)


def test_nvidias_product_is_captured_only_at_a_size_that_it_has_run(monkeypatch):
    Chip(monkeypatch, weight_only=SimpleNamespace(layout="cutlass"))
    codes, scales = paddle.ones([64, 64], "int8"), paddle.ones([64], HALF)
    x = {rows: paddle.ones([rows, 64], HALF) for rows in (5, 8, 9)}

    def product(rows):
        return calls.weight_only_linear(x[rows], codes, weight_scale=scales, arch=70)

    product(5)
    assert len(capture(lambda: product(8)).calls) == 1
    with pytest.raises(AssertionError, match="tuning cannot be captured"):
        capture(lambda: product(9))


def test_a_replay_keeps_the_longest_context_of_its_capture(monkeypatch):
    Chip(monkeypatch)
    qkv, caches = paddle.ones([1, 96], HALF), [paddle.ones([1, 1, 32, 32], HALF) for _ in "kv"]
    zero, one, position, longest = (integers([n]) for n in (0, 1, 3, 3))
    starts, table = integers([0, 1]), integers([[0]])
    graph = capture(
        lambda: calls.incubating.block_multihead_attention(
            *(qkv, *caches, zero, position, one, zero, zero, starts, starts, table),
            max_enc_len_this_time=zero,
            max_dec_len_this_time=longest,
            max_seq_len=1,
            block_size=32,
        )
    )
    graph.replay()
    position[0] = longest[0] = 4
    with pytest.raises(ValueError, match="max_dec_len_this_time is a bound"):
        graph.replay()


@pytest.mark.parametrize(
    ("dim", "causal", "rule"),
    [(512, True, "up to 256"), (12, True, "multiple of 8"), (64, 1, "declared types")],
)
def test_metaxs_paged_attention_refuses(dim, causal, rule):
    query, cache = paddle.ones([1, 1, 1, dim]), paddle.ones([1, 64, 1, dim])
    tensors = query, cache, cache, None, None, integers([1]), None, None, None, integers([[0]])
    with pytest.raises(ValueError, match=rule):
        EmulatedCalls().flash_attn_kvcache(*tensors, causal, False, 1, 0.0, False)
