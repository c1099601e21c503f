"""The bytes and the arithmetic that a call of an op cannot do without, for the workbench.

Each function is a `Cost`, which the table of ops names.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import BatchLayout, QuantizedSource, Tensor, WeightSource

Source: TypeAlias = WeightSource | QuantizedSource


@dataclass(frozen=True, slots=True)
class Work:
    """The bytes and the arithmetic that an op needs at the least.

    It counts each input as read once, and each result as written once.
    """

    num_bytes: int = 0
    flops: int = 0
    cold_bytes: int = 0
    """The part of the bytes that a real step finds in no cache: weights, and earlier keys."""
    in_integers: bool = False
    """Whether its products may be made in 8-bit integers."""

    def __add__(self, other: Work) -> Work:
        return Work(
            self.num_bytes + other.num_bytes,
            self.flops + other.flops,
            self.cold_bytes + other.cold_bytes,
            self.in_integers or other.in_integers,
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class FinishedCall:
    """What a cost may know of one call."""

    args: tuple[Any, ...]
    inputs: Sequence[Tensor]
    """The activations or logits among the arguments."""
    results: Sequence[Tensor]
    weight: Source | None
    """Where the first weight among the arguments came from."""
    layout: BatchLayout
    value_bytes: int
    """The size of the type that the backend computes in."""
    host: Callable[[Tensor], NDArray[Any]]
    """Downloads a tensor, which is the only way to learn its shape."""


Cost: TypeAlias = Callable[[FinishedCall], tuple[Work, str]]
"""Returns a call's work, and its shape in words."""


def per_value(flops: int) -> Cost:
    """Make the cost of an op that does `flops` operations on each value of its first input."""

    def cost(call: FinishedCall) -> tuple[Work, str]:
        # An input that is handed back as a result is not written again.
        tensors = {id(tensor): tensor for tensor in (*call.inputs, *call.results)}
        shapes = [call.host(tensor).shape for tensor in tensors.values()]
        moved = call.value_bytes * sum(map(math.prod, shapes))
        return Work(moved, flops * math.prod(shapes[0])), _in_words(shapes[0])

    return cost


def per_logit(passes: int, flops: int) -> Cost:
    """Make the cost of a sampling op that reads or writes each logit `passes` times."""

    def cost(call: FinishedCall) -> tuple[Work, str]:
        logits = call.host(call.inputs[0])
        return Work(passes * logits.nbytes, flops * logits.size), _in_words(logits.shape)

    return cost


def gather(call: FinishedCall) -> tuple[Work, str]:
    """Count an op that reads only the rows that it returns."""
    rows = call.host(call.results[0])
    return Work(2 * call.value_bytes * rows.size), _in_words(rows.shape)


def upload_step(call: FinishedCall) -> tuple[Work, str]:
    """Count the copy of a step's inputs to the device."""
    arrays = call.args[0]
    moved = sum(array.nbytes for array in (*arrays, call.layout.block_tables))
    return Work(moved), str(len(arrays[0]))


def rope_angles(call: FinishedCall) -> tuple[Work, str]:
    """Count the reading of the positions."""
    rows = len(call.layout.positions)
    return Work(4 * rows), str(rows)


def product(result_bytes: int | None = None) -> Cost:
    """Make the cost of a matrix product. By default its result is in the backend's type."""

    def cost(call: FinishedCall) -> tuple[Work, str]:
        assert call.weight is not None
        rows, (*heads, outputs, inputs) = len(call.host(call.inputs[0])), call.weight.shape
        count = math.prod(heads)  # A product per head has one matrix for each.
        stored = round(count * outputs * inputs * _weight_value_bytes(call))
        each_row = inputs * call.value_bytes + outputs * (result_bytes or call.value_bytes)
        work = _reading(call, stored) + Work(
            count * rows * each_row, 2 * count * rows * inputs * outputs
        )
        return work, _in_words((rows, *heads, inputs, outputs))

    return cost


def experts(call: FinishedCall) -> tuple[Work, str]:
    """Count both products of the experts, of which only the chosen ones are read."""
    assert call.weight is not None
    ids, (count, doubled, hidden) = call.host(call.args[1]), call.weight.shape
    each = 3 * (doubled // 2) * hidden
    stored = round(len(np.unique(ids)) * each * _weight_value_bytes(call))
    work = _reading(call, stored) + Work(
        2 * len(ids) * hidden * call.value_bytes, 2 * ids.size * each
    )
    return work, f"{_in_words(ids.shape)} of {_in_words((count, hidden, doubled // 2))}"


def attention(call: FinishedCall) -> tuple[Work, str]:
    """Count the pairs of a query and a key that it sees, and the keys and values that are read."""
    layout, options = call.layout, call.args[-1]
    rows, dim = len(layout.positions), options.head_dim
    window = options.sliding_window or int(layout.seq_lens.max())
    pairs = int(np.minimum(layout.positions.astype(np.int64) + 1, window).sum())
    cached = int(np.minimum(layout.seq_lens, window - 1 + np.diff(layout.query_starts)).sum())
    query, value = dim + (options.latent_dim or 0), options.value_dim
    slot_bytes = options.num_kv_heads * (dim + value) * call.value_bytes
    if options.kv_cache_dtype:  # In int8, the key and the value each have a scale.
        in_int8 = options.kv_cache_dtype == "int8"
        slot_bytes = options.num_kv_heads * (dim + value + 8 if in_int8 else 2 * (dim + value))
    moved = options.num_heads * rows * (query + value) * call.value_bytes
    work = Work(
        moved + (rows + cached) * slot_bytes,
        2 * pairs * options.num_heads * (query + value),
        cold_bytes=(cached - rows) * slot_bytes,
    )
    return work, f"{options.num_heads}/{options.num_kv_heads} heads of {query}"


def _reading(call: FinishedCall, stored: int) -> Work:
    """The work of reading so many bytes of the call's weights."""
    rounds = isinstance(call.weight, QuantizedSource) and call.weight.format.int8_activations
    return Work(stored, cold_bytes=stored, in_integers=rounds)


def _weight_value_bytes(call: FinishedCall) -> float:
    """A backend may keep a weight as narrow as it was stored, so that is what must be read."""
    if isinstance(weight := call.weight, QuantizedSource):
        return weight.num_bytes / math.prod(weight.shape)
    assert weight is not None
    return min(call.value_bytes, np.dtype(weight.format).itemsize)


def _in_words(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
