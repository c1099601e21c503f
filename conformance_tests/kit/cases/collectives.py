"""The cases of the collectives, and running one of them in a rank's own process.

Libraries choose their algorithm and buffers by a message's bytes, so the sizes lie on both sides of
each power of two. Every rank can make the others' seeded inputs, and so checks its own result.
"""

from __future__ import annotations

import contextlib
import time
import zlib
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.cases.sizes import HIDDEN_SIZES
from conformance_tests.kit.judge import Judge, Violation
from fd_backends.contract import ModelRunner, Ops, Rank, Tensor, WeightSource
from fd_backends.kernels import KernelUsage, kernels_of
from fd_backends.kernels.implementations import lacks
from fd_backends.kernels.precision import loosest
from fd_backends.runner import OpsRunner

_DISTINCT_ROWS: Final = 61  # A message is made of so many rows, repeated in a random order.
_VALUES_AT_ONCE: Final = 1 << 20
_LATE_SECONDS: Final = 0.02
_LOGITS: Final = ((1, 331), (1, 151_936), (5, 50_257), (17, 262_144), (67, 152_003))
_HIDDEN: Final = ((1, 1), (1, 7168), (3, 2880), (7, 37), (48, 5120), (513, 3584))


class Case(NamedTuple):
    """Some calls of one collective, which are all made before any result is read."""

    op: str
    rows: int
    width: int
    """Of one rank's share. `own_columns` gets all ranks' shares."""
    dtype: str
    are_logits: bool = False
    calls: int = 1
    ranks_are_late: bool = False
    from_split: bool = False
    """Whether the input comes from `split_columns`, which may return a view with gaps."""

    def __str__(self) -> str:
        size = self.rows * self.width * np.dtype(self.dtype).itemsize
        kind = f"{self.dtype} {'logits' if self.are_logits else 'activations'}"
        return (
            f"`{self.op}` of [{self.rows:,}, {self.width:,}] {kind} on each rank ({size:,} bytes)"
            + f", {self.calls:,} times before any result is read" * (self.calls > 1)
            + ", with the ranks late in turn" * self.ranks_are_late
            + ", from `split_columns`" * self.from_split
        )


class Outcome(NamedTuple):
    """What one rank found. It crosses to the suite's process, which a `Violation` cannot."""

    checksum: int = 0
    violation: tuple[str, str, str] | None = None
    """Its subject, what was expected, and what came."""
    hint: str = ""


def cases(op: str, dtype: str, largest_bytes: int) -> Iterator[Case]:
    """From small messages to large ones, and at last small ones again."""
    yield from (Case(op, rows, width, dtype, calls=3) for rows, width in _HIDDEN)
    for hidden in HIDDEN_SIZES:  # Custom collectives have a path for each published width.
        share = hidden if op == "all_reduce" else hidden // 2
        yield from (Case(op, rows, share, dtype) for rows in (1, 33))
    yield Case(op, 5, 72, dtype, calls=6, ranks_are_late=True)
    yield Case(op, 300, 1024, dtype, calls=4, ranks_are_late=True)
    yield Case(op, 2, 64, dtype, calls=520)  # Counters and rings of flags wrap around.
    yield Case(op, 9, 37, dtype, from_split=True)
    for power in range(4, largest_bytes.bit_length()):
        values, calls = 2**power // np.dtype(dtype).itemsize, 2 if power <= 22 else 1
        width = min(values, 1024)
        if 2**power < largest_bytes:
            yield Case(op, values // width, width, dtype, calls=calls)
        yield Case(op, values // (width + 7) + 1 | 1, width + 7, dtype, calls=calls)
    if op == "all_reduce":  # The shares of the output head are summed in float32.
        yield from (Case(op, rows, width, "float32", are_logits=True) for rows, width in _LOGITS)
    yield Case(op, 3, 40, dtype, calls=3)


def declared_kernels(runner: ModelRunner[Any], rank: Rank, op: str) -> list[KernelUsage] | None:
    """A rank's kernels for a collective. None if its runner is not built on `Ops`."""
    return kernels_of(runner.ops).usage(op) if isinstance(runner, OpsRunner) else None


def run_case(runner: OpsRunner, rank: Rank, case: Case, peak: float) -> Outcome:
    """Make the case's calls on one rank, and compare the results. `peak` is an outlier's size."""
    ops, judge, checksum = runner.ops, Judge(), 0
    shares = [_share(case, index, peak) for index in range(rank.size)]
    own = np.hstack(shares) if case.op == "own_columns" else shares[rank.index]
    random = np.random.default_rng([case.rows, case.width])
    orders = random.integers(len(own), size=(case.calls, case.rows), dtype=np.int32)
    with getattr(ops, "exclusive_use", contextlib.nullcontext)():
        inputs, results = _messages(ops, case, own, orders), []
        for number, x in enumerate(inputs):
            if case.ranks_are_late and number % rank.size == rank.index:
                time.sleep(_LATE_SECONDS)
            results.append(getattr(ops, case.op)(x))
        # An op reads the last result at once, as a layer does, before anything waits for it.
        [all_rows] = ops.upload([np.arange(case.rows, dtype=np.int32)])
        results[-1] = ops.take_rows(results[-1], all_rows)
        found = ops.download(results)()
        kept = [] if case.op == "all_reduce" else ops.download(inputs)()
    stated = [one.precision for one in kernels_of(ops).usage(case.op) if one.in_use]
    expected, scale, limit = _expected(case, shares, rank, *loosest(case.dtype, stated))
    try:
        for number, (actual, order) in enumerate(zip(found, orders, strict=True)):
            about = f"on rank {rank.index}, the result of call {number}"
            _compare(judge, about, actual, order, expected, scale, limit)
            if limit:  # Each rank may be within it, and yet have other bits than the next.
                checksum = zlib.crc32(np.where(np.isnan(actual), 0, actual).tobytes(), checksum)
        for actual, order in zip(kept, orders, strict=False):
            about = f"on rank {rank.index}, the input afterwards"
            _compare(judge, about, actual, order, own, np.ones_like(own), 0)
    except Violation as wrong:
        return Outcome(0, (wrong.subject, wrong.expected, wrong.actual), wrong.hint)
    return Outcome(checksum)


def _share(case: Case, index: int, peak: float) -> NDArray[np.float32]:
    """One rank's distinct rows, in the case's type. They hold outliers, tiny values and a NaN."""
    count = min(case.rows + 2, _DISTINCT_ROWS, max(3, _VALUES_AT_ONCE // case.width))
    random = np.random.default_rng([index, case.rows, case.width])
    values = random.standard_normal((count, case.width), np.float32)
    values[::3, case.width // 3] = peak / (index + 1)
    values[1::5] /= 1024
    if index == 1 and count > 7:
        values[7, -1] = np.nan
    return values.astype(case.dtype).astype(np.float32)


def _messages(ops: Ops, case: Case, rows: NDArray[Any], orders: NDArray[Any]) -> list[Tensor]:
    ids = ops.upload([*orders])
    if case.are_logits:
        [table] = ops.upload([rows])
        return [ops.take_rows(table, order) for order in ids]
    splits, width = case.from_split and not lacks(ops, "split_columns"), rows.shape[1]
    stored = np.pad(rows, ((0, 0), (3, 5))) if splits else rows
    source = WeightSource(
        name="", role="embedding", shape=stored.shape, format="float32", chunks=[stored].__iter__
    )
    weight = ops.load_weight(source)
    made = [ops.embed(order, weight) for order in ids]
    return [ops.split_columns(x, [3, width, 5])[1] for x in made] if splits else made


def _expected(
    case: Case, shares: list[NDArray[Any]], rank: Rank, summed_in: str, factor: float
) -> tuple[NDArray[Any], NDArray[Any], float]:
    """The distinct rows of the result, the scale of their errors, and the limit on those."""
    if case.op != "all_reduce":
        rows = np.hstack(shares) if case.op == "all_gather" else shares[rank.index]
        return rows, np.ones_like(rows), 0
    # A sum may be rounded after each rank's share, in any order.
    kind: Any = ml_dtypes.finfo(summed_in)  # type: ignore[no-untyped-call]
    total = np.sum(shares, axis=0).astype(case.dtype).astype(np.float32)
    scale = np.nan_to_num(np.abs(shares).sum(axis=0)) + float(kind.tiny) / float(kind.eps)
    return total, scale, factor * rank.size * float(kind.eps)


def _compare(
    judge: Judge,
    about: str,
    actual: NDArray[Any],
    order: NDArray[Any],
    rows: NDArray[Any],
    scale: NDArray[Any],
    limit: float,
) -> None:
    """Compare with `rows[order]`, a slice at a time."""
    judge.equal(f"the shape of {about}", actual.shape, (len(order), rows.shape[1]))
    step = max(1, _VALUES_AT_ONCE // rows.shape[1])
    for first in range(0, len(order), step):
        own, part = order[first : first + step], actual[first : first + step]
        differs = np.flatnonzero(part != (wanted := rows[own]))
        if np.isnan(part.flat[differs]).all() and np.isnan(wanted.flat[differs]).all():
            continue
        try:
            judge.close(
                lambda row, column, first=first: f"{about}[{first + row}, {column}]",
                *(part, wanted, limit, scale[own]),
            )
        except Violation as violation:
            assert violation.wrong is not None
            if right := first * rows.shape[1] + int(violation.wrong.argmax()):
                violation.hint = f"The first {right:,} values are right."
            raise
