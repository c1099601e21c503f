"""Recording the operators that Paddle is asked for, and a stand-in for a graph built on that."""

import contextlib
from typing import NamedTuple

import numpy as np
import paddle
import pytest

from fd_backends.ops.paddle.emulation.tensors import to_host
from fd_backends.ops.paddle.fused import calls, layers

VIEWS = ("reshape", "flatten", "unsqueeze", "squeeze", "view", "_slice")
"""They give another shape to the same memory, and launch nothing."""
OPERATORS = (
    (paddle, ("concat", "split", "stack", "unstack", "matmul", "index_select")),
    (paddle, ("scatter_", "index_put_", "rsqrt", "minimum")),
    (paddle.Tensor, (*VIEWS, "astype", "transpose", "cos", "sin", "mean", "logical_or")),
    (paddle.Tensor, ("__add__", "__sub__", "__mul__", "__lt__", "__ge__")),
    (paddle.Tensor, ("__getitem__", "__setitem__")),
    (paddle, ("argsort", "topk", "cumsum", "index_sample", "where", "full_like", "ones")),
    (paddle.Tensor, ("expand", "sum", "clip", "max", "__neg__", "__eq__")),
    (paddle.Tensor, ("__rsub__", "__truediv__", "__floordiv__", "__mod__")),
    (paddle, ("zeros", "gather", "unbind", "tanh")),
    (calls.incubating, ("batched_gemm", "fused_rms_norm_ext")),
    (paddle.nn.functional, ("rms_norm", "embedding")),
    (paddle.Tensor, ("abs", "exp", "log", "rsqrt", "sigmoid", "cumsum")),
    (calls, ("weight_only_linear",)),
    (paddle.nn.functional, ("silu", "sigmoid", "softmax", "swiglu", "gelu", "relu", "tanh")),
    (paddle.distributed.stream, ("all_reduce",)),
    (paddle._C_ops, ("_run_custom_op",)),
    (layers.incubating, ("fused_rms_norm", "fused_rotary_position_embedding")),
    (calls.incubating, ("block_multihead_attention",)),
    (calls, ("flash_attn_unpadded",)),
)  # fmt: skip
# A capture cannot wait for the device, and a replay would copy from host memory that is long gone.
FORBIDDEN = (
    (paddle, ("to_tensor",)),
    (paddle.Tensor, ("numpy", "item", "tolist", "copy_", "get_tensor")),
)
# `block_multi_head_attention_kernel.cu` reads these on the host, so a replay keeps the old values.
READ_AT_LAUNCH = ("max_enc_len_this_time", "max_dec_len_this_time")


class Call(NamedTuple):
    name: str
    function: object
    args: tuple
    options: dict
    result: object


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if paddle.is_tensor(value) else []


@contextlib.contextmanager
def recording(forbidden=()):
    """Yields the list of the outermost operator calls that are made meanwhile."""
    recorded, depth = [], 0

    def wrapped(name, function, allowed):
        def call(*args, **options):
            nonlocal depth
            assert allowed or depth, f"{name} cannot be captured"
            if forbidden and name in ("argsort", "cumsum"):
                assert args[0].size > args[0].shape[-1], f"{name} of one row waits for the device"
            depth += 1
            try:
                result = function(*args, **options)
            finally:
                depth -= 1
            if not depth:
                recorded.append(Call(name, function, args, options, result))
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for group, allowed in ((OPERATORS, True), (forbidden, False)):
            for owner, names in group:
                for name in names:
                    patch.setattr(owner, name, wrapped(name, getattr(owner, name), allowed))
        yield recorded


class RecordedGraph:
    """Like a CUDA graph, it repeats each operator on the same memory and with the same numbers.

    No Python of the model runs again, so whatever that decided at capture stays decided. The result
    of an operator that `OPERATORS` lacks is frozen too, and shows as a wrong value.
    """

    def __init__(self, escapes=lambda call: False):
        """`escapes` tells which calls run at once on another stream, and are not recorded."""
        self._escapes = escapes
        self.replays, self.is_reset, self.calls = 0, False, []
        self._capture, self.is_capturing = contextlib.ExitStack(), False

    def capture_begin(self):
        self.calls = self._capture.enter_context(recording(FORBIDDEN))
        self.is_capturing = True

    def capture_end(self):
        self._capture.close()
        self.is_capturing = False
        self.calls = [call for call in self.calls if not self._escapes(call)]
        for call in self.calls:
            for name in call.options.keys() & READ_AT_LAUNCH:
                call.options[name] = call.options[name].clone()
        for call in self.calls:  # Capturing runs nothing, so its results hold no values yet.
            for tensor in self._new_tensors(call, call.result):
                if tensor.is_floating_point() and tensor.is_contiguous():
                    to_host(tensor).fill(np.nan)

    def _new_tensors(self, call, result):
        """The results that have memory of their own."""
        given = tensors_in([*call.args, *call.options.values()])
        return [
            tensor
            for tensor in tensors_in(result)
            if tensor._is_initialized() and not any(tensor._is_shared_buffer_with(x) for x in given)
        ]

    def replay(self):
        assert not self.is_reset
        self.replays += 1
        for call in self.calls:
            if kept := self._new_tensors(call, call.result):
                made = self._new_tensors(call, call.function(*call.args, **call.options))
                for old, new in zip(kept, made, strict=True):
                    to_host(old)[...] = to_host(new)
            elif call.name not in VIEWS:
                call.function(*call.args, **call.options)

    def reset(self):
        self.is_reset, self.calls = True, []
