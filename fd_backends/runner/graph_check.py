"""`GraphCheck`: whether a replayed step gave what the model's eager pass gives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Download, Ops, Tensor
from fd_backends.kernels.self_tests import failed_on_any_rank

_MAX_OTHER_EXPERTS: Final = 0.25  # Rounding may break a near tie, but stale ids differ nearly all.


class GraphCheck:
    """Compares the two passes of one step, and makes all ranks agree on the verdict."""

    def __init__(self, ops: Ops, dtype: str, ranks: int) -> None:
        self._ops, self._ranks = ops, ranks
        # Both passes launch the same kernels, though a library may sum in another order in a graph.
        self._limit = max(1e-4, 4 * float(ml_dtypes.finfo(dtype).eps))  # type: ignore[no-untyped-call]

    def download(self, hidden: Tensor, routed: Sequence[Tensor]) -> Download:
        """Start copying what a pass has left, as far as a replay must give it too."""
        return self._ops.download(
            [hidden, *(routed if self._ops.graphs_refresh_kept_tensors else ())]
        )

    def difference(
        self, replayed: Sequence[NDArray[Any]], eager: Sequence[NDArray[Any]], rows: int
    ) -> str:
        """Return how a replay differs in the rows that are not padding, or "" if it does not."""
        # A row that overflows in the eager pass is its request's fault, and not the graph's.
        finite = np.flatnonzero(np.isfinite(eager[0][:rows]).all(axis=1))
        actual, expected = (one[0][finite].astype(np.float64) for one in (replayed, eager))
        share = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-30)
        if not share <= self._limit:
            return f"is off by {share:.2g} of the eager result, and the limit is {self._limit:.2g}"
        other = [a[finite] != b[finite] for a, b in zip(replayed[1:], eager[1:], strict=True)]
        if len(finite) and other and np.mean(other) > _MAX_OTHER_EXPERTS:
            return "reports other experts than the eager pass"
        return ""

    def on_any_rank(self, failure: str) -> str:
        """Return this rank's failure, or else whether another had one. All ranks must call it.

        A graph pads its step, so ranks that disagreed would sum tensors of different shapes.
        """
        if self._ranks == 1:
            return failure
        any_failed = failed_on_any_rank(self._ops, bool(failure))
        return failure or ("another rank had to give them up" if any_failed else "")
