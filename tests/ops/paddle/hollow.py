"""Running a layer of a real size on Paddle without its arithmetic, to count what it would move."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import paddle

from fd_backends.contract import FreeMemory, QuantizedRows, QuantizedSource
from fd_backends.ops.paddle.emulation import attention
from tests.ops.paddle.recorded_graph import VIEWS, tensors_in
from tests.ops.paddle.stand_ins import Chip

LARGE = 1 << 17
PRODUCTS = ("matmul", "weight_only_linear", "batched_gemm")
SELECTING = ("gather", "index_select", "__getitem__")


def size(value):
    return sum(x.size * x.element_size() for x in tensors_in(value) if x._is_initialized())


def _product_shape(x, y, transpose_y=False):
    batch = np.broadcast_shapes(tuple(x.shape[:-2]), tuple(y.shape[:-2]))
    assert x.shape[-1] == y.shape[-1 if transpose_y else -2]
    return [*batch, x.shape[-2], y.shape[-2 if transpose_y else -1]]


def _gathered_shape(x, index, axis=0):
    return [*x.shape[:axis], index.shape[0], *x.shape[axis + 1 :]]


def _broadcast_shape(x, y):
    return np.broadcast_shapes(tuple(x.shape), tuple(getattr(y, "shape", ())))


def skip_arithmetic(monkeypatch):
    """Operators on large tensors give untouched memory of the right shape and type."""

    def hollow(owner, name, shape_of, type_of=lambda x, *_, **__: x.dtype):
        real = getattr(owner, name)

        def call(*args, **options):
            if max(math.prod(x.shape) for x in tensors_in(args)) < LARGE:
                return real(*args, **options)
            return paddle.empty([*shape_of(*args, **options)], type_of(*args, **options))

        monkeypatch.setattr(owner, name, call)

    hollow(paddle, "matmul", _product_shape)
    hollow(paddle.Tensor, "astype", lambda x, _: x.shape, lambda _, dtype: dtype)
    hollow(paddle.Tensor, "transpose", lambda x, order: [x.shape[axis] for axis in order])
    hollow(paddle.Tensor, "sum", lambda x, axis: np.delete(x.shape, axis).tolist())
    hollow(paddle, "stack", lambda xs: [len(xs), *xs[0].shape], lambda xs: xs[0].dtype)
    for name in ("gather", "index_select"):
        hollow(paddle, name, _gathered_shape)
    for name in ("__mul__", "__sub__", "__rsub__", "__add__"):
        hollow(paddle.Tensor, name, _broadcast_shape)
    for name, outputs in (
        ("swiglu", lambda a: a.x.shape[1] // 2),
        ("weight_only_linear", lambda a: a.weight_scale.shape[-1]),
    ):
        monkeypatch.setattr(
            Chip, name, lambda _, a, n=outputs: paddle.empty([a.x.shape[0], n(a)], a.x.dtype)
        )
    monkeypatch.setattr(
        Chip,
        "batched_gemm",
        lambda _, a: paddle.empty([a.lhs.shape[0], a.rhs.shape[1]], a.lhs.dtype),
    )
    monkeypatch.setattr(Chip, "fused_rms_norm", lambda _, a: (a.x.clone(), a.x.clone()))
    for name in ("as_flash", "as_block_attention"):
        monkeypatch.setattr(attention, name, lambda queries, *_: queries)


def _cut(source, leading):
    """The first rows or experts of a weight, with zeros for values."""
    shape = leading, *source.shape[1:]
    rows = math.prod(shape[:-1])
    if not isinstance(source, QuantizedSource):
        chunk = np.zeros((rows, shape[-1]), source.format)
    else:
        groups = rows, source.num_groups
        zeros = np.zeros(groups, np.uint8) if source.format.has_zeros else None
        scales = np.full(groups, -1, source.format.scale_format)
        chunk = QuantizedRows(np.zeros((rows, source.width), np.uint8), scales, zeros)
    return dataclasses.replace(source, shape=shape, chunks=[chunk].__iter__)


def load_hollow(load, source):
    """Load one and two experts, or tiles of rows. A handle's sizes are linear in their number."""
    unit = 1 if len(source.shape) == 3 else 64

    def whole(one, two):
        if paddle.is_tensor(one):
            return (
                one
                if one.shape == two.shape
                else paddle.empty(whole(one.shape, two.shape), one.dtype)
            )
        if isinstance(one, list | tuple):
            parts = map(whole, one, two)
            return type(one)(*parts) if hasattr(one, "_fields") else type(one)(parts)
        return one + (two - one) * (source.shape[0] // unit - 1) if type(one) is int else one

    return whole(*(load(_cut(source, count * unit)) for count in (1, 2)))


def with_hollow_weights(ops, restate):
    """Have the ops load every matrix hollow, in the format that `restate` gives it.

    Returns a dict that then fills with each weight's source and handle, by name.
    """
    loaded = {}

    def wrap(load):
        def call(source):
            if not source.name.startswith("layers.") or len(source.shape) == 1:
                return load(source)
            source = restate(source) if isinstance(source, QuantizedSource) else source
            loaded[source.name] = source, load_hollow(load, source)
            return loaded[source.name][1]

        return call

    for name in ("load_weight", "load_experts", "load_quantized"):
        setattr(ops, name, wrap(getattr(ops, name)))
    ops.free_memory = lambda: FreeMemory(num_bytes=1 << 40, shared_with_host=True)
    return loaded


def weight_bytes_moved(calls, handles):
    """The bytes read and written of these weights, and of every copy or widening made of them.

    A gather reads only the rows that it takes. A table of codes' values stays in the cache.
    """
    derived, total = {id(x) for x in tensors_in(handles)}, 0
    for call in calls:
        given = tensors_in([*call.args, *call.options.values()])
        if not (own := [x for x in given if id(x) in derived]):
            continue
        # Scales that multiply a product's results leave results, and not weights.
        is_weight = call.name not in PRODUCTS and (
            call.name in ("gather", "index_select") or id(max(given, key=size)) in derived
        )
        if call.name == "batched_gemm":
            total += size(own) * np.mean(np.array(call.args[2]) > 0)
        elif call.name in SELECTING and id(given[0]) in derived:
            total += 2 * size(call.result)
        elif call.name in ("gather", "index_select") and call.args[2:] == (1,):
            total, is_weight = total + size(own), False  # It puts the inputs in their columns.
        elif call.name not in VIEWS:
            total += size(own) + size(call.result) * is_weight
        if is_weight:
            derived |= {id(x) for x in tensors_in(call.result)}
    return total


class Product(NamedTuple):
    """One call of an op that multiplies by weights, with the operators that it launched."""

    args: tuple
    result: object
    calls: list


def all_bytes_moved(product):
    """All that a product's operators read and write, less one pass over its input and its result.

    So partial results and corrections count too. Only a table of codes' values, which stays in the
    cache, is left out.
    """
    known, total = {id(x) for x in tensors_in(product.args)}, 0
    for call in product.calls:
        given = tensors_in([*call.args, *call.options.values()])
        if call.name in SELECTING:
            is_table = id(given[0]) not in known
            total += size(given[1:]) + size(call.result) * (1 if is_table else 2)
            assert not is_table or given[0].shape[0] <= 1 << 16
        elif call.name not in VIEWS:
            total += size(given) + size(call.result)
        for x in given[call.name in SELECTING :]:  # Small ones may be constants or uploads.
            assert id(x) in known or size(x) < LARGE, f"{call.name} reads an uncounted result"
        known |= {id(x) for x in tensors_in(call.result)}
    assert id(product.result) in known, "an uncounted operator gave the result"
    return total - size([product.args[0], product.result])
