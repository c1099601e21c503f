"""Paddle's fused calls, as its sources describe them on each chip.

Each binds the installed function's signature, asserts what the kernel requires or silently
assumes, and computes the documented result in NumPy.
"""

import inspect
import sys
from types import SimpleNamespace

import numpy as np
import paddle
from paddle.device.cuda import graphs

from fd_backends.ops.paddle import fused

# Paddle has no 16-bit product on the CPU, so float64 marks the tensors that would be 16-bit.
HALF = "float64"


def host(tensor):
    array = tensor.numpy()
    return (array.view("bfloat16") if array.dtype == np.uint16 else array).astype(np.float64)


def like(tensor, array):
    if tensor.dtype == paddle.bfloat16:
        return paddle.to_tensor(array.astype("bfloat16").view(np.uint16))
    return paddle.to_tensor(array.astype(tensor.numpy().dtype))


def widen_missing_kernels(monkeypatch):
    """Gives Paddle's CPU the 16-bit kernels that it lacks: float32 ones, rounded at the end."""

    def widened(real):
        def call(*args, **options):
            floats = [x for x in args if paddle.is_tensor(x) and x.is_floating_point()]
            [dtype] = {x.dtype for x in floats}  # No kernel takes mixed types.
            wide = [x.astype("float32") if any(x is f for f in floats) else x for x in args]
            return real(*wide, **options).astype(dtype)

        return lambda x, *args, **k: (call if x.is_floating_point() else real)(x, *args, **k)

    for owner, names in (
        (paddle, ("matmul", "index_select")),
        (paddle.Tensor, ("__add__", "__mul__")),
        (paddle.nn.functional, ("silu",)),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, widened(getattr(owner, name)))


class Chip:
    """`launched` lists each call's kernel and dtype."""

    def __init__(self, monkeypatch, *, ignores_scale=False, aligns_at_end=False):
        self.launched, self.graphs = [], []
        self.ignores_scale, self.aligns_at_end = ignores_scale, aligns_at_end
        for owner, name, kernel in (
            (fused.incubating, "fused_rms_norm", "rms_norm"),  # The kernel's name before 3.3.
            (fused.functional, "swiglu", "swiglu"),
            (fused.incubating, *["fused_rotary_position_embedding"] * 2),
            (fused, *["flash_attn_unpadded"] * 2),
        ):
            monkeypatch.setattr(owner, name, self._bound(getattr(owner, name), name, kernel))
        monkeypatch.setattr(paddle.base.core, "supports_avx512f", lambda: True)
        signature = inspect.signature(graphs.CUDAGraph)
        monkeypatch.setattr(graphs, "is_cuda_graph_supported", lambda: True)
        monkeypatch.setattr(graphs, "CoreCUDAGraph", SimpleNamespace(gen_new_memory_pool_id=object))
        monkeypatch.setattr(
            graphs, "CUDAGraph", lambda *a, **k: Graph(self, **signature.bind(*a, **k).arguments)
        )
        monkeypatch.setattr(paddle.device, "synchronize", lambda place: None)

    def _bound(self, real, name, kernel):
        def call(*args, **options):
            bound = inspect.signature(real).bind(*args, **options)
            bound.apply_defaults()
            self.launched.append((kernel, str(args[0].dtype).removeprefix("paddle.")))
            return getattr(self, name)(SimpleNamespace(**bound.arguments))

        return call

    def fused_rms_norm(self, a):
        assert a.begin_norm_axis >= 1 and a.quant_scale < 0
        assert a.bias is None and a.norm_bias is None
        assert a.norm_weight.shape == [np.prod(a.x.shape[a.begin_norm_axis :])]
        assert a.norm_weight.dtype == a.x.dtype and isinstance(a.epsilon, float)
        total = host(a.x)
        if a.residual is not None:
            assert (a.residual.shape, a.residual.dtype) == (a.x.shape, a.x.dtype)
            total = total + host(a.residual)
        root = np.sqrt(np.mean(total**2, -1, keepdims=True) + a.epsilon)
        out = like(a.x, total / root * host(a.norm_weight))
        return out, paddle.Tensor() if a.residual is None else like(a.x, total)

    def swiglu(self, a):
        assert a.y is None and a.x.shape[-1] % 2 == 0 and a.x.size
        gate, up = np.split(host(a.x), 2, -1)
        return like(a.x, gate / (1 + np.exp(-gate)) * up)

    def fused_rotary_position_embedding(self, a):
        assert a.v is None and a.position_ids is None and not a.time_major
        batch, rows, _, dim = a.q.shape
        assert dim % 2 == 0 and (a.k.shape[:2], a.k.shape[3]) == ([batch, rows], dim)
        assert a.sin.shape == a.cos.shape == [1, rows, 1, dim]
        assert a.sin.dtype == a.cos.dtype == a.k.dtype == a.q.dtype
        at = np.arange(dim)
        partners = at ^ 1 if a.use_neox_rotary_style else (at + dim // 2) % dim
        cos, sin = host(a.cos), host(a.sin) * np.where(partners > at, -1, 1)
        return *(like(x, host(x) * cos + host(x)[..., partners] * sin) for x in (a.q, a.k)), None

    def flash_attn_unpadded(self, a):
        (count, heads, dim), (length, kv_heads, _) = a.query.shape, a.key.shape
        assert a.query.dtype == a.key.dtype == a.value.dtype != paddle.float32
        assert a.key.shape == a.value.shape == [length, kv_heads, dim]
        assert dim % 8 == 0 and dim <= 256 and heads % kv_heads == 0
        assert a.cu_seqlens_q.dtype == a.cu_seqlens_k.dtype == paddle.int32
        assert (a.cu_seqlens_q.tolist(), a.cu_seqlens_k.tolist()) == ([0, count], [0, length])
        assert type(a.max_seqlen_q) is type(a.max_seqlen_k) is int
        assert a.max_seqlen_q >= count and a.max_seqlen_k >= length
        assert a.causal and a.dropout == 0 and not a.return_softmax
        keys, values = (np.repeat(host(x), heads // kv_heads, 1) for x in (a.key, a.value))
        scores = np.einsum("qhd,khd->hqk", host(a.query), keys)
        scores *= dim**-0.5 if self.ignores_scale else a.scale
        seen = np.tri(count, length, (length - count) * self.aligns_at_end, bool)
        scores = np.where(seen, scores, -np.inf)
        weights = np.exp(scores - scores.max(2, keepdims=True))
        weights /= weights.sum(2, keepdims=True)
        return like(a.query, np.einsum("hqk,khd->qhd", weights, values)), None


class Graph:
    """A replay calls the captured function again, on the very tensors that it was captured with."""

    def __init__(self, chip, place, pool_id):
        assert isinstance(place, paddle.base.core.Place)  # The default is not the current device.
        self.replays, self.is_reset = 0, False
        chip.graphs.append(self)

    def capture_begin(self):
        self._scope = None

    def capture_end(self):
        self._scope = dict(sys._getframe(1).f_locals)
        result = self._scope["result"]
        result.copy_(like(result, np.full(result.shape, np.nan)), True)  # Capturing runs nothing.

    def rerun(self):
        return self._scope["forward"](self._scope["static"])

    def replay(self):
        assert not self.is_reset
        self.replays += 1
        self._scope["result"].copy_(self.rerun(), True)

    def reset(self):
        self.is_reset = True
