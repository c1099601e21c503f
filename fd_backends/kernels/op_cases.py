"""Small runs of each op but attention and RoPE. The table of ops names them as its cases.

Each function calls its op on the inputs that `make` gives, and yields every result.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    GGUF_TYPES,
    MXFP4,
    ClampedSwiglu,
    DrawSettings,
    ExpertOptions,
    LogitEdits,
    LogprobQuery,
    Ops,
    QuantizedFormat,
    QuantizedSource,
    RouterOptions,
    SparseRows,
    Tensor,
    TokenMasks,
)
from fd_backends.kernels.case_inputs import CaseInputs, ints, noise
from fd_backends.kernels.limits import Limits, WeightFacts, rounded_up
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
    for biased in (False, True) if make.limits.bias else (False,):
        weight = make.weight("linear", make.outputs(256), make.width, biased=biased)
        yield ops.linear(make.activations(), weight)


def logits(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A head of its own, and a tied embedding."""
    for role in ("linear", "tied_embedding"):
        yield ops.logits(
            make.activations(), make.weight(role, make.outputs(_VOCABULARY), make.width)
        )


def select_experts(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A plain softmax router, and a grouped sigmoid one."""
    experts = min(16, make.limits.max_experts or 16)
    top_k = min(4, experts, make.limits.max_top_k or 4)
    router = make.weight("router", experts, make.width, biased=True)
    x = ops.scale_activations(make.activations(), make.width**-0.5)
    yield from ops.select_experts(x, router, RouterOptions(top_k=min(2, top_k)))
    if experts % 4 or experts < 8:  # A group is ranked by two experts.
        return
    grouped = RouterOptions(
        scoring="sigmoid", num_groups=4, top_groups=2, top_k=top_k, renormalize=True, scale=2.5
    )
    yield from ops.select_experts(x, router, grouped)
    for name in make.options:
        value = make.weight("parameter", experts) if name == "expert_scales" else True
        for plain in (RouterOptions(num_groups=experts // 2, top_groups=2, top_k=top_k), grouped):
            changes: dict[str, Any] = {name: value}
            yield from ops.select_experts(x, router, dataclasses.replace(plain, **changes))


def _expert_variations(make: CaseInputs) -> Iterator[tuple[bool, tuple[ExpertOptions, ...]]]:
    """Whether the experts have biases, and the arguments behind them: none, then each option's."""
    yield False, ()
    biased = "expert_bias" in make.options
    if biased:
        yield True, (ExpertOptions(expert_bias=True),)
    if "gate_activation" in make.options:
        yield biased, (ExpertOptions(gate_activation="gelu_tanh", expert_bias=biased),)
    if "clamped_swiglu" in make.options:
        clamp = ClampedSwiglu(limit=0.75, alpha=1.702)  # Low enough to cut many values.
        yield biased, (ExpertOptions(clamped_swiglu=clamp, expert_bias=biased),)


def _quantized_formats(width: int, limits: Limits) -> Iterator[QuantizedFormat]:
    """Each kind of code in the group sizes that kernels mostly ask for, and with zero points."""
    whole_row, stated = rounded_up(width, 32), limits.weight_group_sizes
    sizes = [size or whole_row for size in [*(stated or (32, 64, 128, 0))][:4]]
    for size in sizes:
        yield QuantizedFormat(codes="int4", group_size=size)
        yield QuantizedFormat(codes="int8", group_size=size)
    size = 128 if 128 in sizes else sizes[0]
    codes: Any = "int4" if "int4" in (limits.codes or ["int4"]) else "int8"
    yield QuantizedFormat(codes=codes, group_size=size, scale_format="float16", has_zeros=True)
    yield QuantizedFormat(codes="fp8", group_size=size, scale_format="float32")
    if "mxfp4" in (limits.codes or ()):
        yield MXFP4
    yield from map(QuantizedFormat.of_gguf, sorted(GGUF_TYPES.keys() & {*(limits.codes or ())}))


def _quantized_weights(
    make: CaseInputs, role: Any, outputs: int, *, biased: bool = False
) -> Iterator[QuantizedSource]:
    """A weight in each format within the limits. With `biased`, every third has a bias."""
    shape = make.outputs(outputs), make.width
    for number, format in enumerate(_quantized_formats(make.width, make.limits)):
        has_bias = biased and make.limits.bias and number % 3 == 0
        source = random_quantized(role, shape, format, biased=has_bias)
        if make.limits.take_weight(WeightFacts.of(source)):
            yield source


def quantized_linear(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Kernels often have one path for up to three rows, and another for more."""
    inputs = make.activations(), make.activations(rows=make.limits.nearest_rows(9))
    for weight in map(ops.load_quantized, _quantized_weights(make, "linear", 64, biased=True)):
        yield from (ops.quantized_linear(x, weight) for x in inputs)


def quantized_logits(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A head of its own, and a tied embedding."""
    for role in ("linear", "tied_embedding"):
        for source in _quantized_weights(make, role, 64):
            yield ops.quantized_logits(make.activations(), ops.load_quantized(source))


def quantized_embed(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """The last row, the first and one between, of an embedding that is tied or not."""
    ids = make.uploaded(np.resize(ints([63, 0, 17]), make.rows))
    for role in ("embedding", "tied_embedding"):
        for source in _quantized_weights(make, role, 64):
            yield ops.quantized_embed(ids, ops.load_quantized(source))


def _routed(make: CaseInputs, rows: int) -> tuple[int, list[Tensor]]:
    """How many experts there are, and each row's ids and weights.

    Of four experts, one gets all rows and one gets none.
    """
    experts = min(4, make.limits.max_experts or 4)
    top_k = min(2, experts, make.limits.max_top_k or 2)
    ids = np.resize(ints([3, 0, 2, 3]) % experts, (rows, 2))
    if experts < 4:
        ids[:, 1] = (ids[:, 0] + 1) % experts
    return experts, make.ops.upload([ids[:, :top_k].copy(), noise(rows, top_k)])


def apply_quantized_experts(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A few experts in each of the usual formats."""
    width, limits = make.width, make.limits
    inner = rounded_up(128, limits.intermediate_multiple)
    experts, (ids, weights) = _routed(make, make.rows)
    shapes = (experts, 2 * inner, width), (experts, width, inner)
    each_format = zip(*(_quantized_formats(shape[-1], limits) for shape in shapes), strict=True)
    for formats, (biased, options) in itertools.product(each_format, _expert_variations(make)):
        pairs = zip(shapes, formats, strict=True)
        sources = [random_quantized("experts", *pair, biased=biased) for pair in pairs]
        if limits.take_weights([*map(WeightFacts.of, sources)]):
            sources[1] = dataclasses.replace(sources[1], is_down=True)
            gate_up, down = map(ops.load_quantized, sources)
            yield ops.apply_quantized_experts(
                make.activations(), ids, weights, gate_up, down, *options
            )


def apply_experts(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A decode step and a prefill."""
    width, inner = make.width, rounded_up(64, make.limits.intermediate_multiple)
    sizes = make.rows, make.limits.nearest_rows(520)
    for rows, (biased, options) in itertools.product(sizes, _expert_variations(make)):
        experts, (ids, weights) = _routed(make, rows)
        gate_up = make.weight("experts", experts, 2 * inner, width, biased=biased)
        down = make.weight("experts", experts, width, inner, biased=biased)
        x = ops.scale_activations(make.activations(rows=rows), width**-0.5)
        yield ops.apply_experts(x, ids, weights, gate_up, down, *options)


def round_weights(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Both widths of code. The last group is padded."""
    for format in (
        QuantizedFormat(codes="int4", group_size=32, short_scales=True),
        QuantizedFormat(codes="int8", group_size=64),
    ):
        rows = ops.round_weights(noise(make.rows, make.width + 8), format)
        yield make.uploaded(rows.dequantize(format))


def take_rows(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """Activations and logits, with rows in another order and one of them twice."""
    rows = make.uploaded(ints([make.rows - 1, 0, 0, make.rows // 2]))
    yield ops.take_rows(make.activations(), rows)
    yield ops.take_rows(make.uploaded(noise(make.rows, make.width)), rows)


def carry_tokens(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """A drawn token, and a failed draw."""
    arrays = [7, 8, 9, 10], [3, 1], [-1, 70_000, 5], [1, 0]
    yield ops.carry_tokens(*ops.upload([*map(ints, arrays)]))


def join_columns(ops: Ops, make: CaseInputs) -> Iterator[Tensor]:
    """The expert ids of three layers."""
    ids = np.arange(6 * make.rows, dtype=np.int32).reshape(3, make.rows, 2)
    yield ops.join_columns(ops.upload([*ids]))


def collective(name: str) -> Callable[[Ops, CaseInputs], list[Tensor]]:
    """Make a collective's case, to which each rank brings other values."""
    # Every usual number of ranks divides 24, so `own_columns` can share these columns.
    return lambda ops, make: [
        getattr(ops, name)(make.activations(make.rank, width=24 * make.width))
    ]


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
