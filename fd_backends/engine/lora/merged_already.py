"""Finding out whether weights already hold an adapter, which must not be added a second time.

After PEFT's `merge_adapter()`, a `state_dict` has the same names as before. Only its values tell.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.engine.lora.changes import Change

_MAX_WEIGHTS: Final = 16
_MAX_ROWS: Final = 1024
_MAX_STANDARD_ERROR: Final = 0.05
_TOLERANCE: Final = 0.25  # Five such errors, and fifteen from the other answer.


def sample_of(changes: Mapping[str, Change]) -> dict[str, Change]:
    """A few of the changes that are not zero, from all over the model."""
    names = [name for name, one in changes.items() if one.scale and one.up.any() and one.down.any()]
    names = [name for name in names if not changes[name].scales_columns]  # Only rows are compared.
    return {name: changes[name] for name in names[:: max(1, -(-len(names) // _MAX_WEIGHTS))]}


def holds_changes(
    changes: Mapping[str, Change],
    read: Callable[[str], NDArray[Any]],
    read_base: Callable[[str], NDArray[Any]] | None = None,
) -> bool | None:
    """Whether some weights hold their changes once, or not at all. None if that is unclear.

    It fits weight - base = factor * change by least squares. Without a base, the base's values
    count as noise, and only a large change stands out from them.
    """
    along = change_squares = squares = 0.0
    count = 0
    with np.errstate(all="ignore"):  # The check for NaN and infinity comes later.
        for name, change in changes.items():
            rows = (0,) * (change.up.ndim - 2) + (slice(_MAX_ROWS),)
            lengths = None if change.lengths is None else change.lengths[rows]
            part = Change(change.up[rows], change.down[rows[:-1]], change.scale, lengths)
            values = read(name)[rows].astype(np.float64)
            base = read_base(name)[rows].astype(np.float64) if read_base else None
            if base is None or lengths is None:
                product = part.product().astype(np.float64)
            else:  # What DoRA changes depends on the base.
                product = part.applied_to(base) - base
            if base is not None:
                values -= base
            along += float(np.vdot(values, product))
            change_squares += float(np.vdot(product, product))
            squares += float(np.vdot(values, values))
            count += values.size
    if not (change_squares and math.isfinite(change_squares + squares)):
        return False
    factor = along / change_squares
    error = math.sqrt(max(0, squares - factor * along) / count / change_squares)
    if error > _MAX_STANDARD_ERROR or min(abs(factor), abs(factor - 1)) > _TOLERANCE:
        return None
    return factor > 0.5
