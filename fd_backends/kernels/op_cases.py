"""Small runs of each op but attention and RoPE. The table of ops names them as its cases.

Each function calls its op on the inputs that `make` gives, and yields every result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    DrawSettings,
    LogitEdits,
    LogprobQuery,
    Ops,
    QuantizedFormat,
    RouterOptions,
    SparseRows,
    Tensor,
    TokenMasks,
)
from fd_backends.kernels.case_inputs import CaseInputs, ints, noise
from fd_backends.kernels.quantized_cases import random_quantized

_VOCABULARY: Final = 320


def scale_activations(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A factor that every type holds, and two that 16 bits do not."""
    for factor in (12.0, 0.22, 1 / 6):
        yield ops.scale_activations(make.activations(), factor)


def add_weighted(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Without weights and with them."""
    for weights in (None, make.uploaded(noise(make.rows, 1))):
        yield ops.add_weighted(make.activations(), make.activations(3), weights)


def add_rms_norm(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """With a residual and without one."""
    x, weight = make.activations(), make.weight("norm", make.width)
    yield from ops.add_rms_norm(x, make.activations(3), weight, 0.1)
    yield from ops.add_rms_norm(x, None, weight, 0.1)
    yield x  # It must be unchanged.


def linear(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Without a bias and with one."""
    for biased in (False, True):
        weight = make.weight("linear", 256, make.width, biased=biased)
        yield ops.linear(make.activations(), weight)


def logits(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A head of its own, and a tied embedding."""
    for role in ("linear", "tied_embedding"):
        yield ops.logits(make.activations(), make.weight(role, _VOCABULARY, make.width))


def select_experts(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A plain softmax router, and a grouped sigmoid one."""
    router = make.weight("router", 16, make.width, biased=True)
    x = ops.scale_activations(make.activations(), make.width**-0.5)
    yield from ops.select_experts(x, router, RouterOptions(top_k=2))
    grouped = RouterOptions(
        scoring="sigmoid", num_groups=4, top_groups=2, top_k=4, renormalize=True, scale=2.5
    )
    yield from ops.select_experts(x, router, grouped)


def _quantized_formats(width: int) -> Iterator[QuantizedFormat]:
    """Each kind of code in the group sizes that kernels mostly ask for, and with zero points."""
    for size in (32, 64, 128, width + -width % 32):
        yield QuantizedFormat(codes="int4", group_size=size)
        yield QuantizedFormat(codes="int8", group_size=size)
    yield QuantizedFormat(codes="int4", group_size=128, scale_format="float16", has_zeros=True)
    yield QuantizedFormat(codes="fp8", group_size=128, scale_format="float32")


def quantized_linear(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Kernels often have one path for up to three rows, and another for more."""
    width = make.width
    inputs = make.activations(), make.activations(rows=min(9, make.limits.max_rows or 9))
    for number, format in enumerate(_quantized_formats(width)):
        source = random_quantized("linear", (64, width), format, biased=number % 3 == 0)
        weight = ops.load_quantized(source)
        yield from (ops.quantized_linear(x, weight) for x in inputs)


def apply_quantized_experts(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Four experts in each of the usual formats."""
    width, rows = make.width, make.rows
    ids, weights = ops.upload([np.resize(ints([3, 0, 2, 3]), (rows, 2)), noise(rows, 2)])
    for format in _quantized_formats(width):
        shapes = (4, 256, width), (4, width, 128)
        gate_up, down = (ops.load_quantized(random_quantized("experts", s, format)) for s in shapes)
        yield ops.apply_quantized_experts(make.activations(), ids, weights, gate_up, down)


def apply_experts(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A decode step and a prefill. Of four experts, one gets all rows and one gets none."""
    width = make.width
    gate_up, down = make.weight("experts", 4, 128, width), make.weight("experts", 4, width, 64)
    for rows in (make.rows, min(520, make.limits.max_rows or 520)):
        ids, weights = ops.upload([np.resize(ints([3, 0, 2, 3]), (rows, 2)), noise(rows, 2)])
        x = ops.scale_activations(make.activations(rows=rows), width**-0.5)
        yield ops.apply_experts(x, ids, weights, gate_up, down)


def _given_logits(make: CaseInputs) -> tuple[Tensor, Callable[..., NDArray[Any]]]:
    """Logits, and a function that makes a column of settings for their rows."""
    rows = make.rows
    logits = make.uploaded(3 * noise(rows, _VOCABULARY))
    return logits, lambda *values, dtype=np.float32: np.resize(np.array(values, dtype), rows)


def edit_logits(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A bias, a ban and a mask."""
    logits, _ = _given_logits(make)
    bias = [(ints([3, 40]), np.array([2, -np.inf], np.float32))] * make.rows
    masks = TokenMasks(rows=ints([0]), words=np.full((1, _VOCABULARY // 32), -7777, np.int32))
    yield ops.edit_logits(logits, LogitEdits(bias=SparseRows.from_rows(bias), masks=masks))


def draw(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A filtered row, a greedy one, and one with `min_p`."""
    logits, column = _given_logits(make)
    settings = DrawSettings(
        vocab_limit=_VOCABULARY - 3,
        temperatures=column(0.8, 0, 1.5),
        min_p=column(0, 0, 0.05),
        top_k=column(9, 0, 0, dtype=np.int32),
        top_p=column(0.9, 1, 1),
        uniforms=column(0.3, 0.5, 0.8),
    )
    yield from ops.draw(logits, settings, True)


def logprobs(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Top tokens and entropy, with and without normalizing."""
    logits, column = _given_logits(make)
    query = LogprobQuery(
        temperatures=column(1, 0.5),
        normalize=column(1, 1, 0, dtype=bool),
        top_k=column(4, dtype=np.int32),
        entropy=True,
    )
    yield from ops.logprobs(logits, ops.upload([column(5, 300, dtype=np.int32)])[0], query)
