"""Comparing values, remembering the worst error, and saying precisely what went wrong."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike


@dataclass(eq=False)
class Violation(AssertionError):
    """The backend broke a rule. The check that raised it names the rule."""

    subject: str
    expected: str
    actual: str
    scenario: str = ""
    divergence: str = ""

    def __str__(self) -> str:
        return f"{self.subject}: expected {self.expected}, got {self.actual}"


class Judge:
    def __init__(self) -> None:
        self.scenario = ""
        """What the check is doing now."""
        self.worst: tuple[float, float] | None = None
        """The (error, limit) that came closest to failing."""

    def fail(self, subject: str, expected: object, actual: object) -> NoReturn:
        __tracebackhide__ = True
        raise Violation(subject, f"{expected!s:.400}", f"{actual!s:.400}", self.scenario)

    def require(self, holds: object, subject: str, expected: object, actual: object) -> None:
        if not holds:
            self.fail(subject, expected, actual)

    def equal(self, subject: str, actual: Any, expected: Any) -> None:
        if isinstance(expected, np.ndarray):
            self._compare(subject, actual, expected, 0, "")
        else:
            self.require(actual == expected, subject, repr(expected), repr(actual))

    def same_bits(self, subject: str, actual: ArrayLike, expected: ArrayLike) -> None:
        self._compare(subject, actual, expected, 0, ", bit for bit")
        self._note(0, 0)

    def close(
        self, subject: str, actual: ArrayLike, expected: ArrayLike, limit: float, scale: float = 1
    ) -> None:
        """Errors are divided by `scale`. An infinity or a NaN must be met exactly."""
        self._note(
            self._compare(subject, actual, expected, limit, f" within {limit * scale:.2g}", scale),
            limit,
        )

    def _compare(
        self,
        subject: str,
        actual: ArrayLike,
        expected: ArrayLike,
        limit: float,
        how: str,
        scale: float = 1,
    ) -> float:
        got, wanted = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
        self.require(got.shape == wanted.shape, f"the shape of {subject}", wanted.shape, got.shape)
        with np.errstate(invalid="ignore"):
            errors = np.where(
                (got == wanted) | (np.isnan(got) & np.isnan(wanted)),
                0,
                np.abs(got - wanted) / scale,
            )
        errors = np.where(np.isnan(errors), np.inf, errors)
        if (worst := float(errors.max(initial=0))) > limit:
            self._note(worst, limit)
            at = tuple(np.argwhere(errors > limit)[0].tolist())
            count = f" ({(errors > limit).sum()} of {errors.size} values are off)" if at else ""
            self.fail(
                f"{subject}{list(at) if at else ''}",
                f"{wanted[at]:.9g}{how}",
                f"{got[at]:.9g}{count}",
            )
        return worst

    def _note(self, error: float, limit: float) -> None:
        def share(error: float, limit: float) -> float:
            return error / limit if limit else math.inf if error else -1

        if self.worst is None or share(error, limit) > share(*self.worst):
            self.worst = error, limit
