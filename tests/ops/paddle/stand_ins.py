"""Paddle's fused calls and graphs, as its sources describe them on each chip.

Each call binds the installed function's signature, asserts what the kernel requires or silently
assumes, and computes the documented result in NumPy. The attention kernels' rules are those of the
backends' own emulation.
"""

import inspect
from types import SimpleNamespace

import numpy as np
import paddle
from paddle.device.cuda import graphs

from fd_backends.kernels import self_tests
from fd_backends.ops.paddle.emulation.calls import EmulatedCalls
from fd_backends.ops.paddle.emulation.tensors import like, to_host
from fd_backends.ops.paddle.fused import calls, layers
from fd_backends.ops.paddle.fused.weight_only import layout
from fd_backends.ops.paddle.host_tensors import paddle_host_tensor
from tests.ops.paddle.recorded_graph import RecordedGraph

# Paddle has no 16-bit product on the CPU, so float64 marks the tensors that would be 16-bit.
HALF = "float64"
UNSET = paddle.Tensor()  # Made once, since each new one leaks a few bytes.


def host(tensor):
    return to_host(tensor).astype(np.float64)


def widen_missing_kernels(monkeypatch):
    """Gives Paddle's CPU the 16-bit kernels that it lacks: float32 ones, rounded at the end."""

    def widened(real):
        def call(*args, **options):
            floats = [x for x in args if paddle.is_tensor(x) and x.is_floating_point()]
            [dtype] = {x.dtype for x in floats}  # No kernel takes mixed types.
            wide = [x.astype("float32") if any(x is f for f in floats) else x for x in args]
            return real(*wide, **options).astype(dtype)

        return lambda x, *args, **k: (call if is_narrow(x) else real)(x, *args, **k)

    def is_narrow(x):
        return x.dtype in (paddle.float16, paddle.bfloat16)

    def astype(x, dtype, cast=paddle.Tensor.astype):
        """Paddle 3.3's CPU turns values from 1e-27 to 1e-23 into float16s of up to 1e-4."""
        if dtype in ("float16", paddle.float16) and x.dtype == paddle.float32:
            return paddle_host_tensor(to_host(x).astype(np.float16))
        return cast(x, dtype)

    def selecting(real):
        def select(x, index, axis=0):
            if not is_narrow(x):
                return real(x, index, axis)
            return like(x, np.take(to_host(x), to_host(index), axis))

        return select

    def scatter_(x, index, rows, scatter=paddle.scatter_):
        if not is_narrow(x):
            return scatter(x, index, rows)
        assert rows.dtype == x.dtype and rows.shape == [*index.shape, *x.shape[1:]]
        to_host(x)[to_host(index)] = to_host(rows)
        return x

    monkeypatch.setattr(paddle.Tensor, "astype", astype)
    for name in ("index_select", "gather"):
        monkeypatch.setattr(paddle, name, selecting(getattr(paddle, name)))
    monkeypatch.setattr(paddle, "scatter_", scatter_)
    for owner, names in (
        (paddle, ("matmul", "index_sample")),
        (paddle.Tensor, ("__add__", "__sub__", "__mul__", "sum")),
        (paddle.nn.functional, ("silu",)),
    ):
        for name in names:
            monkeypatch.setattr(owner, name, widened(getattr(owner, name)))


class Chip:
    """Pretends that Paddle's CPU is a chip. `launched` lists each call's kernel and dtype."""

    def __init__(self, monkeypatch, **quirks):
        self.launched, self.graphs, self.emulated = [], [], EmulatedCalls(**quirks)
        self._tuned_products = set()
        self.int4_misses_the_stream = False
        """True follows MetaX's source, whose int4 product a capture does not record."""
        for owner, name, kernel in (
            (layers.incubating, "fused_rms_norm", "fused_rms_norm_quant"),
            (layers.incubating, *["fused_rms_norm_ext"] * 2),
            (layers.functional, *["rms_norm"] * 2),
            (layers.functional, "swiglu", "swiglu"),
            (layers.incubating, *["fused_rotary_position_embedding"] * 2),
            (calls, *["flash_attn_unpadded"] * 2),
            (calls.incubating, *["block_multihead_attention"] * 2),
            (calls.incubating, *["batched_gemm"] * 2),
            (calls, *["weight_only_linear"] * 2),
        ):
            monkeypatch.setattr(owner, name, self._bound(getattr(owner, name), name, kernel))
        load = layout.load

        def note_chip(source, chip, *args):  # Each chip's kernel has a stand-in of its own.
            self.emulated.weight_only = chip
            return load(source, chip, *args)

        monkeypatch.setattr(layout, "load", note_chip)
        monkeypatch.setattr(paddle._C_ops, "_run_custom_op", self.run_custom_op)
        monkeypatch.setattr("fd_backends_metax.ops._register_custom_ops", lambda: None)
        core, dtype_of = paddle.base.core, self_tests.dtype_of
        monkeypatch.setattr(core, "supports_avx512f", lambda: True)
        monkeypatch.setattr(core, "XPUVersion", SimpleNamespace(XPU3=3), raising=False)
        monkeypatch.setattr(core, "get_xpu_device_op_support_types", self.xpu_types, raising=False)
        monkeypatch.setattr("fd_backends_xpu.cache_writes._SLOTS", 256)
        monkeypatch.setattr(
            self_tests, "dtype_of", lambda ops: dtype_of(ops).replace(HALF, "float16")
        )
        monkeypatch.setenv("XPU_PADDLE_FC_FLOAT", "1")
        signature = inspect.signature(graphs.CUDAGraph)
        monkeypatch.setattr(graphs, "is_cuda_graph_supported", lambda: True)
        monkeypatch.setattr(graphs, "CoreCUDAGraph", SimpleNamespace(gen_new_memory_pool_id=object))
        monkeypatch.setattr(
            graphs, "CUDAGraph", lambda *a, **k: self._graph(**signature.bind(*a, **k).arguments)
        )
        monkeypatch.setattr(paddle.device, "synchronize", lambda place: None)

    def _graph(self, place, pool_id):
        assert isinstance(place, paddle.base.core.Place)  # The default is not the current device.
        self.graphs.append(RecordedGraph(self._escapes_capture))
        return self.graphs[-1]

    def _escapes_capture(self, call):
        return self.int4_misses_the_stream and call.options.get("weight_dtype") == "int4"

    def xpu_types(self, name, version):
        return {"every type"}

    def _bound(self, real, name, kernel):
        signature = inspect.signature(real)

        def call(*args, **options):
            bound = signature.bind(*args, **options)
            bound.apply_defaults()
            self.launched.append((kernel, str(args[0].dtype).removeprefix("paddle.")))
            return getattr(self, name)(SimpleNamespace(**bound.arguments))

        return call

    def fused_rms_norm(self, a):
        """As Paddle's `phi/kernels/gpu/rms_norm_kernel.cu`, which first rounds the sum."""
        assert a.x.ndim > 1 and a.begin_norm_axis in (-1, a.x.ndim - 1) and a.quant_scale < 0
        assert a.bias is None and a.norm_bias is None
        assert a.norm_weight.shape == [np.prod(a.x.shape[a.begin_norm_axis :])]
        assert a.norm_weight.dtype == a.x.dtype and isinstance(a.epsilon, float)
        total = host(a.x)
        if a.residual is not None:
            assert (a.residual.shape, a.residual.dtype) == (a.x.shape, a.x.dtype)
            total = host(like(a.x, total + host(a.residual)))
        root = np.sqrt(np.mean(total**2, -1, keepdims=True) + a.epsilon)
        out = like(a.x, total / root * host(a.norm_weight))
        return out, UNSET if a.residual is None else like(a.x, total)

    def fused_rms_norm_ext(self, a):
        """As `phi/kernels/xpu/fused_rms_norm_ext_kernel.cc`, which norms the last axis alone."""
        assert a.scale.shape == a.x.shape[-1:] and a.scale.dtype == a.x.dtype
        root = np.sqrt(np.mean(host(a.x) ** 2, -1, keepdims=True) + a.epsilon)
        return like(a.x, host(a.x) / root * host(a.scale)), UNSET

    def rms_norm(self, a):
        """As `phi/kernels/gpu/rms_norm_cuda_kernel.h`. XPU's calls a closed library."""
        assert list(a.normalized_shape) == a.input.shape[-1:]
        return self.fused_rms_norm_ext(SimpleNamespace(x=a.input, scale=a.weight, epsilon=a.eps))

    def swiglu(self, a):
        """As `SwiGLUFunctor` in `phi/kernels/funcs/activation_functor.h`, which rounds once."""
        assert a.y is None and a.x.shape[-1] % 2 == 0 and a.x.size
        gate, up = np.split(host(a.x), 2, -1)
        return like(a.x, gate / (1 + np.exp(-gate)) * up)

    def fused_rotary_position_embedding(self, a):
        """As `phi/kernels/fusion/gpu/fused_rope_utils.h`, which rounds once."""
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
        assert a.query.dtype != paddle.float32 and a.dropout == 0 and not a.return_softmax
        first = [*vars(a).values()][:8]
        return self.emulated.flash_attn_unpadded(*first, causal=a.causal, training=a.training)

    def block_multihead_attention(self, a):
        """Masks, rotation, biases and quantization change the result, and are not emulated."""
        assert a.qkv.dtype != paddle.float32 and a.out_scale <= 0 and a.compute_dtype == "default"
        named = ("max_enc_len_this_time", "max_dec_len_this_time", "max_seq_len", "block_size")
        first = [*vars(a).values()][:11]
        assert {n for n, x in [*vars(a).items()][11:] if paddle.is_tensor(x)} <= set(named)
        return self.emulated.block_multihead_attention(*first, **{n: vars(a)[n] for n in named})

    def batched_gemm(self, a):
        assert a.lhs.dtype == a.rhs.dtype != paddle.float16 and not a.trans_lhs
        return self.emulated.batched_gemm(a.lhs, a.rhs, a.batch_sizes, a.trans_rhs)

    def weight_only_linear(self, a):
        assert a.x.dtype != paddle.float32 and a.bias is None
        if self.emulated.weight_only.layout == "cutlass":
            self._tune_product(a)
        named = ("weight_scale", "weight_dtype", "arch", "group_size")
        return self.emulated.weight_only_linear(a.x, a.weight, **{n: vars(a)[n] for n in named})

    def _tune_product(self, a):
        """As `run_gemm` in Paddle's `fpA_intB_gemm_template.cu`, and `gemm_config_manager.h`.

        A weight's shape is timed once for each power of two of rows, which waits for the stream.
        """
        rows = min(1 << (a.x.shape[0] - 1).bit_length(), 8192)
        product = (rows, *a.weight.shape, a.x.dtype, a.weight_dtype)
        if product not in self._tuned_products:
            assert not any(x.is_capturing for x in self.graphs), "tuning cannot be captured"
            self._tuned_products.add(product)

    def run_custom_op(self, name, query, *args):
        assert name == "flash_attn_kvcache" and query.dtype != paddle.float32
        self.launched.append((name, str(query.dtype).removeprefix("paddle.")))
        return self.emulated.flash_attn_kvcache(query, *args)
