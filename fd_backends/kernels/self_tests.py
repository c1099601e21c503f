"""Running an op's cases inside a kernel's limits, and comparing its results with its fallback's."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import BackendUnavailableError, Ops
from fd_backends.kernels.attention_cases import decode_steps, head_shapes
from fd_backends.kernels.case_calls import WatchedOps
from fd_backends.kernels.case_inputs import CaseInputs
from fd_backends.kernels.limits import Limits
from fd_backends.kernels.op_table import OPS
from fd_backends.kernels.precision import LowerPrecision, loosest


def dtype_of(ops: Ops) -> str:
    """Return the name of the type that the ops compute in.

    Without a `dtype` attribute, it is float32.
    """
    return str(getattr(ops, "dtype", "float32")).rpartition(".")[2]


def tolerance(ops: Ops, op: str, stated: LowerPrecision | None = None) -> float:
    """Return how far a kernel may lie from its fallback, as a share of the largest value."""
    if (precision := OPS[op].precision) == "exact":
        return 0
    dtype, factor = loosest("float32" if precision == "float32" else dtype_of(ops), [stated])
    return factor * max(2e-5, 4 * float(ml_dtypes.finfo(dtype).eps))  # type: ignore[no-untyped-call]


def failed_on_any_rank(ops: Ops, failed: bool) -> bool:
    """Tell whether this rank or another has failed. All ranks must call it together."""
    [votes] = ops.upload([np.array([[failed]], np.float32)])
    return bool(ops.download([ops.all_reduce(votes)])()[0].any())


class Result(NamedTuple):
    """One result of an op's cases."""

    values: NDArray[Any]
    call: str
    """The call that gave it, with its shapes and options."""


class CaseError(Exception):
    """A case raised. The message says what, and in which call; the cause is the error itself."""


def difference(actual: Sequence[Result], expected: Sequence[Result], limit: float) -> str:
    """Return why a kernel's results cannot stand in for its fallback's, or "" if they can."""
    if len(actual) != len(expected):
        return f"it gave {len(actual)} results in place of {len(expected)}"
    for (got, call), (wanted, _) in zip(actual, expected, strict=True):
        if got.shape != wanted.shape:
            return f"it gave the shape {got.shape} in place of {wanted.shape}, in {call}"
        exact = ~np.isfinite(wanted) | (wanted.dtype.kind == "i")
        with np.errstate(invalid="ignore"):
            errors = np.where(exact, 0, np.abs(got.astype(np.float64) - wanted))
        shares = errors / np.abs(wanted[~exact], dtype=np.float64).max(initial=1e-30)
        if (wrong := exact & (got != wanted)).any():
            fault = "it gave other ids, or banned other tokens"
        elif (wrong := ~(shares <= limit)).any():
            fault = f"it is off by {shares.max():.2g} of the largest value (limit {limit:.2g})"
        else:
            continue
        return f"{fault}, in {call}; {_first_wrong(wrong, got, wanted)}"
    return ""


def _first_wrong(wrong: NDArray[np.bool_], got: NDArray[Any], wanted: NDArray[Any]) -> str:
    at = tuple(np.argwhere(wrong)[0])
    column = f" in column {at[1]}" if wrong.ndim > 1 else ""
    count = wrong.reshape(len(wrong), -1).any(axis=1).sum()
    return (
        f"{count} of {len(wrong)} rows are wrong, and the first is row {at[0]}, "
        f"with {got[at]:.6g}{column} in place of {wanted[at]:.6g}"
    )


def run_cases(make: CaseInputs, op: str, *, dequantizing: bool = False) -> list[Result]:
    """Run an op's cases, and return the results on the host. Raises `CaseError`."""
    watched = WatchedOps(make.ops, op, dequantizing=dequantizing)
    with _naming_the_call(lambda: watched.last_call or f"the inputs of {op}"):
        results = OPS[op].run_cases(dataclasses.replace(make, ops=cast(Ops, watched)))
        return [*map(Result, make.ops.download(results)(), map(watched.call_behind, results))]


def run_graphs(ops: Ops, attention_limits: Sequence[Limits], ranks: int) -> list[Result]:
    """Run decode steps from a graph, with each attention kernel inside it. Raises `CaseError`."""
    results = []
    for shape, heads in dict.fromkeys(
        next(head_shapes(one)) for one in attention_limits or [Limits()]
    ):
        about = f"with {heads} heads of {shape.head_dim} and blocks of {shape.block_size}"
        with _naming_the_call(functools.partial(str, f"a decode step {about}")):
            steps = decode_steps(ops, shape, heads, ranks)
        results += [Result(one, f"decode step {at} {about}") for at, one in enumerate(steps)]
    return results


@contextlib.contextmanager
def _naming_the_call(call: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except BackendUnavailableError:
        raise
    except Exception as error:  # Frameworks report a missing kernel with many exception types.
        text = " ".join(str(error).split())
        raise CaseError(f"{type(error).__name__}: {text:.200}, in {call()}") from error
