"""Counting the bytes and the arithmetic that each call of an op cannot do without."""

from __future__ import annotations

import math
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np

from fd_backends.contract import AttentionOptions, BatchLayout, Ints, QuantizedSource, WeightSource
from fd_backends.workbench.results import Work

Source: TypeAlias = WeightSource | QuantizedSource


class WorkCounter:
    """Works out the bytes and the arithmetic of each call, as it follows a step's calls.

    Tensors are opaque, so their sizes come from the weights and the layouts.
    """

    def __init__(self, dtype: str) -> None:
        self._value_bytes = np.dtype(dtype).itemsize
        self._layout: BatchLayout | None = None
        self._rows = 0
        """How many rows the activations now have."""
        self._width = 0
        """How wide the last product was."""
        self._sampled_rows = 0

    def count(self, op: str, args: tuple[Any, ...], weight: Source | None) -> tuple[Work, str]:
        """Return the call's work, and its shape in words."""
        size, rows = self._value_bytes, self._rows
        if op == "upload_step":
            arrays, self._layout = args[0], args[1]
            self._rows, self._sampled_rows = len(arrays[0]), len(arrays[2])
            moved = sum(array.nbytes for array in (*arrays, self._layout.block_tables))
            return Work(moved), str(self._rows)
        if op in ("linear", "logits"):
            assert weight is not None
            return self._product(weight, 4 if op == "logits" else size)
        if op == "select_experts":
            assert weight is not None
            counted, self._width = self._product(weight, 4), weight.shape[1]
            return counted
        if op in ("attention", "rope_attention"):
            return self._attention(args[-1])
        if weight is not None:
            self._width = weight.shape[-1]
        if op == "take_rows":
            rows = self._rows = self._sampled_rows
        if op == "rope_angles":
            return Work(4 * rows), str(rows)
        # How often a row is read or written, the bytes of each value, and the operations on it.
        passes, value_bytes, operations = {
            "add_rms_norm": (2 if op == "add_rms_norm" and args[1] is None else 4, size, 4),
            "gated_silu": (1.5, size, 2),
            "rope": (2, size, 3),
            "add_weighted": (3, size, 2),
            "edit_logits": (2, 4, 0),
            "draw": (1, 4, 3),
            "logprobs": (1, 4, 3),
        }.get(op, (2, size, 0))
        values = rows * self._width
        work = Work(int(passes * value_bytes * values), operations * values)
        return work, f"{rows} x {self._width}"

    def experts(self, ids: Ints, gate_up: Source) -> tuple[Work, str]:
        """Do what `count` does for `apply_experts`, which reads only the chosen experts."""
        count, doubled, hidden = gate_up.shape
        each = 3 * (doubled // 2) * hidden
        moved = round(len(np.unique(ids)) * each * self._weight_bytes(gate_up))
        work = Work(moved + 2 * len(ids) * hidden * self._value_bytes, 2 * ids.size * each)
        return work, f"{len(ids)} x {ids.shape[1]} of {count} x {hidden} x {doubled // 2}"

    def _weight_bytes(self, weight: Source) -> float:
        """A backend may keep a weight as narrow as it was stored, so that is what must be read."""
        if isinstance(weight, QuantizedSource):
            return weight.num_bytes / math.prod(weight.shape)
        return min(self._value_bytes, np.dtype(weight.format).itemsize)

    def _product(self, weight: Source, result_bytes: int) -> tuple[Work, str]:
        rows, (outputs, inputs) = self._rows, weight.shape
        self._width = outputs
        stored = round(math.prod(weight.shape) * self._weight_bytes(weight))
        moved = stored + rows * (inputs * self._value_bytes + outputs * result_bytes)
        return Work(moved, 2 * rows * inputs * outputs), f"{rows} x {inputs} x {outputs}"

    def _attention(self, options: AttentionOptions) -> tuple[Work, str]:
        layout, dim = self._layout, options.head_dim
        assert layout is not None
        window = options.sliding_window or int(layout.seq_lens.max())
        pairs = int(np.minimum(layout.positions.astype(np.int64) + 1, window).sum())
        cached = int(np.minimum(layout.seq_lens, window - 1 + np.diff(layout.query_starts)).sum())
        heads = 2 * (options.num_heads * self._rows + options.num_kv_heads * (self._rows + cached))
        shape = f"{options.num_heads}/{options.num_kv_heads} heads of {dim}"
        return Work(heads * dim * self._value_bytes, 4 * pairs * options.num_heads * dim), shape
