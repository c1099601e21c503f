"""Arranging a weight's inputs in columns, so that each group is a run of equal length.

A checkpoint's groups may be scattered (`desc_act`) or smaller than a block, and a rank's share of
the inputs may begin inside a group. The inputs are then sorted by group, and each group is padded
to whole blocks. A group that is longer than others becomes several with the same scale. No weight
changes its value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fd_backends.contract import QUANTIZATION_BLOCK, Ints, QuantizedRows


@dataclass(frozen=True, slots=True)
class Columns:
    """The arrangement of one matrix's inputs."""

    group_size: int
    groups: Ints
    """For each new group, the original one whose scale it has."""
    places: Ints
    """The column of each input."""

    @property
    def is_in_order(self) -> bool:
        """Whether input k has column k."""
        return bool((self.places == np.arange(len(self.places))).all())

    def arrange(self, rows: QuantizedRows) -> QuantizedRows:
        """Rearrange rows that have one code for each input, and all their original scales."""
        (count, inputs), width = rows.codes.shape, len(self.groups) * self.group_size
        codes = rows.codes
        if width != inputs or not self.is_in_order:
            sources = np.zeros(width, np.int32)  # Padding may have any valid code.
            sources[self.places] = np.arange(inputs)
            codes = codes.take(sources, axis=1)
        return QuantizedRows(
            np.ascontiguousarray(codes).reshape(count, width),
            rows.scales.take(self.groups, axis=1),
            None if rows.zeros is None else rows.zeros.take(self.groups, axis=1),
        )


def plan_columns(matrices: Sequence[Ints]) -> list[Columns]:
    """Arrange some matrices, each given by its inputs' groups, in one group size and one width."""
    distinct = {groups.tobytes(): groups for groups in matrices}  # Experts mostly have the same.
    padded: dict[bytes, Ints] = {
        key: -(-np.bincount(groups).astype(np.int32) // QUANTIZATION_BLOCK) * QUANTIZATION_BLOCK
        for key, groups in distinct.items()
    }
    size = int(np.gcd.reduce(np.concatenate([*padded.values()])))
    count = max(int(lengths.sum()) for lengths in padded.values()) // size
    plans = {key: _plan(distinct[key], lengths, size, count) for key, lengths in padded.items()}
    return [plans[groups.tobytes()] for groups in matrices]


def _plan(groups: Ints, lengths: Ints, size: int, count: int) -> Columns:
    padding = lengths - np.bincount(groups)
    rank_in_order = np.argsort(np.argsort(groups, kind="stable"))
    places = rank_in_order + (np.cumsum(padding) - padding)[groups]
    originals = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths // size)
    return Columns(size, np.resize(originals, count), places.astype(np.int32))
