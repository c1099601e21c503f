"""The host arrays that the step types are made of, and the type of an array on the device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ints: TypeAlias = NDArray[np.int32]
Floats: TypeAlias = NDArray[np.float32]
Bools: TypeAlias = NDArray[np.bool_]

Tensor: TypeAlias = Any
"""An array on the device. Only the `Ops` that made it looks inside."""


@dataclass(frozen=True, kw_only=True, slots=True)
class SparseRows:
    """A few (token id, value) pairs for each of R rows. No id occurs twice in a row."""

    offsets: Ints
    """[R + 1]. Row r owns the entries `offsets[r]:offsets[r + 1]`."""
    ids: Ints
    """[N]"""
    values: Floats
    """[N]"""

    @classmethod
    def from_rows(cls, rows: Sequence[tuple[Ints, Floats]]) -> SparseRows:
        """Join one (ids, values) pair per row."""
        offsets = np.zeros(len(rows) + 1, np.int32)
        np.cumsum([len(ids) for ids, _ in rows], out=offsets[1:])
        return cls(
            offsets=offsets,
            ids=np.concatenate([ids for ids, _ in rows]),
            values=np.concatenate([values for _, values in rows]),
        )

    def row_indices(self) -> Ints:
        """Return the row that each entry belongs to, as [N]."""
        return np.repeat(np.arange(len(self.offsets) - 1, dtype=np.int32), np.diff(self.offsets))
