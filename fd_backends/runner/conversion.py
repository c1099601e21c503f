"""`quantization="convert"`: rounding weights that no kernel takes to a format that one does."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from fd_backends.contract import Ops, QuantizedFormat, QuantizedRows, QuantizedSource
from fd_backends.models.checkpoints.sources import AnyWeightSource


def converted(ops: Ops, sources: Sequence[AnyWeightSource]) -> list[AnyWeightSource]:
    """Give each weight the format that the ops name for it. Rows are rounded as they are read."""
    return [
        _rounded_again(ops, one, nearest)
        if isinstance(one, QuantizedSource) and (nearest := ops.nearest_format(one))
        else one
        for one in sources
    ]


def _rounded_again(ops: Ops, source: QuantizedSource, format: QuantizedFormat) -> QuantizedSource:
    def chunks() -> Iterator[QuantizedRows]:
        return (ops.round_weights(values, format) for values in source.dequantized().chunks())

    groups = -(-source.shape[-1] // format.group_size)
    return dataclasses.replace(source, format=format, num_groups=groups, chunks=chunks, places=None)


def cost_in_words(before: Sequence[AnyWeightSource], after: Sequence[AnyWeightSource]) -> str:
    """Say what a conversion costs in memory and, as measured on its first rows, in accuracy."""
    pairs = [
        (old, new)
        for old, new in zip(before, after, strict=True)
        if old is not new and isinstance(old, QuantizedSource) and isinstance(new, QuantizedSource)
    ]
    if not pairs:
        return "quantization='convert' changes no weight: this backend has no faster format for any"
    old, new = pairs[0]
    exact, rounded = (next(one.dequantized().chunks()) for one in (old, new))
    error = np.linalg.norm(rounded - exact) / max(float(np.linalg.norm(exact)), 1e-30)
    old_size, new_size = (sum(one.num_bytes for one in side) for side in zip(*pairs, strict=True))
    return (
        f"converting {len(pairs)} weights, such as {old.name}, from {old.format.codes} to "
        f"{new.format.codes}. They take {new_size / 2**20:,.1f} MiB in place of "
        f"{old_size / 2**20:,.1f}, and that one's first rows change by {error:.2%} (RMS)"
    )
