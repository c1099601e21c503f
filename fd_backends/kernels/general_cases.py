"""Small runs of the general ops. The table of ops names them as their cases."""

from __future__ import annotations

from collections.abc import Iterator

from fd_backends.contract import Activation, NormOptions, Ops, Tensor
from fd_backends.kernels.case_inputs import CaseInputs, noise


def split_columns(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Unequal parts, and one part. Another op must be able to read a part."""
    width = make.width
    yield from ops.split_columns(make.activations(), [width])
    parts = ops.split_columns(make.activations(width=4 * width), [width, 2 * width, width])
    yield from parts
    yield ops.gated_silu(parts[1])


def concat_columns(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Unequal parts, and one part."""
    wide = make.activations(5, width=2 * make.width)
    yield ops.concat_columns([make.activations(), wide, make.activations(3)])
    yield ops.concat_columns([wide])


def activate(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Each function: plain, near 0, and where an exponential overflows. Then capped logits."""
    # Most large values are positive, or a row's usual result would be 0 and measure no error.
    x, large = make.activations(), make.uploaded(70 * (1 + noise(make.rows, make.width)))
    for function in ("silu", "gelu_tanh", "relu", "sigmoid", "tanh"):
        plain = Activation(function=function)
        yield ops.activate(x, plain)
        yield ops.activate(x, Activation(function=function, input_scale=0.001, output_scale=900.0))
        yield ops.activate(large, plain)
    logits = make.uploaded(20 * noise(make.rows, make.width))
    yield ops.activate(logits, Activation(function="tanh", input_scale=1 / 30, output_scale=30.0))


def multiply(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Two tensors, and a square."""
    x = make.activations()
    yield ops.multiply(x, make.activations(3))
    yield ops.multiply(x, x)


def grouped_rms_norm(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A whole row; and three groups with a shared weight, with their own, and with none."""
    size = make.width
    shared, own = make.weight("parameter", size), make.weight("parameter", 3 * size)
    yield ops.grouped_rms_norm(make.activations(), shared, NormOptions(group_size=size, eps=0.1))
    x = make.activations(width=3 * size)
    for weight, offset in ((shared, 1.0), (own, 0.0), (None, 1.0)):
        yield ops.grouped_rms_norm(x, weight, NormOptions(group_size=size, eps=0.1, offset=offset))


def linear_per_head(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Three heads, and one."""
    for heads, outputs in ((3, 40), (1, 64)):
        weight = make.weight("parameter", heads, outputs, make.width)
        yield ops.linear_per_head(make.activations(width=heads * make.width), weight)
