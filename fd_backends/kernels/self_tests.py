"""Running an op's cases inside a kernel's limits, and comparing its results with its fallback's."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Ops
from fd_backends.kernels.attention_cases import decode_steps, head_shapes
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.limits import Limits
from fd_backends.kernels.op_table import OPS


def dtype_of(ops: Ops) -> str:
    """Return the name of the type that the ops compute in.

    Without a `dtype` attribute, it is float32.
    """
    return str(getattr(ops, "dtype", "float32")).rpartition(".")[2]


def tolerance(ops: Ops, op: str) -> float:
    """Return how far a kernel may lie from its fallback, as a share of the largest value."""
    dtype = "float32" if OPS[op].precision == "float32" else dtype_of(ops)
    return max(2e-5, 4 * float(ml_dtypes.finfo(dtype).eps))  # type: ignore[no-untyped-call]


def difference(
    actual: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]], limit: float
) -> str:
    """Return why a kernel's results cannot stand in for its fallback's, or "" if they can."""
    for got, wanted in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return f"it gave the shape {got.shape} in place of {wanted.shape}"
        exact = ~np.isfinite(wanted) | (wanted.dtype.kind == "i")
        if (got != wanted)[exact].any():
            return "it gave other ids, or banned other tokens"
        sizes = np.abs(wanted[~exact], dtype=np.float64)
        errors = np.abs(got[~exact] - wanted[~exact], dtype=np.float64)
        if not (share := errors.max(initial=0) / sizes.max(initial=1e-30)) <= limit:
            return f"it is off by {share:.2g} of the largest value, and the limit is {limit:.2g}"
    return ""


def run(
    ops: Ops,
    op: str,
    limits: Limits,
    attention_limits: Sequence[Limits],
    ranks: int,
    options: Collection[str] = (),
) -> list[NDArray[Any]]:
    """Run an op on its self-test cases, and return the results on the host.

    A graph is tried with each attention kernel inside it.
    """
    if op == "make_graphs":
        shapes = dict.fromkeys(next(head_shapes(one)) for one in attention_limits or [Limits()])
        return [array for shape in shapes for array in decode_steps(ops, *shape, ranks)]
    return ops.download(OPS[op].run_cases(CaseInputs.within(ops, limits, options)))()
