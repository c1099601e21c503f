"""Comparing values, remembering the worst error, and saying precisely what went wrong."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

About = str | Callable[..., str]
"""What is being compared; or a function that says it, given the index of the first wrong value."""


@dataclass(eq=False)
class Violation(AssertionError):
    """The backend broke a rule. The check that raised it names the rule."""

    subject: str
    expected: str
    actual: str
    scenario: str = ""
    divergence: str = ""
    op: str = ""
    """The op that is at fault, if that is known."""
    hint: str = ""
    """The likely cause, in words."""
    wrong: NDArray[np.bool_] | None = None
    """Which of the compared values were off."""

    def __str__(self) -> str:
        return f"{self.subject}: expected {self.expected}, got {self.actual}"


class Judge:
    """Makes one check's comparisons."""

    def __init__(self, on_progress: Callable[[], None] = lambda: None) -> None:
        self.on_progress = on_progress
        """Tells the watchdog that the check has not hung."""
        self._scenario = ""
        self.worst: tuple[float, float] | None = None
        """The (error, limit) that came closest to failing."""
        self.notes: list[str] = []
        """What the report should say though the check passes."""

    @property
    def scenario(self) -> str:
        """What the check is doing now."""
        return self._scenario

    @scenario.setter
    def scenario(self, text: str) -> None:
        self._scenario = text
        self.on_progress()

    def fail(self, subject: str, expected: object, actual: object, hint: str = "") -> NoReturn:
        """Fail the check, with what was compared and the two values."""
        __tracebackhide__ = True
        raise Violation(subject, f"{expected!s:.400}", f"{actual!s:.400}", self.scenario, hint=hint)

    def require(self, holds: object, subject: str, expected: object, actual: object) -> None:
        """Fail the check unless a condition holds."""
        if not holds:
            self.fail(subject, expected, actual)

    @contextlib.contextmanager
    def refusal(self, subject: str, kind: type[Exception], naming: str) -> Iterator[None]:
        """The block must raise this kind of error, with a message that names the cause."""
        try:
            yield
        except kind as error:
            self.require(naming in str(error), "the message", f"one that names {naming}", error)
        else:
            self.fail(subject, f"it to raise {kind.__name__}", "no error")

    def equal(self, subject: str, actual: Any, expected: Any) -> None:
        """Fail the check unless two values or arrays are equal."""
        if isinstance(expected, np.ndarray):
            self._compare(subject, actual, expected, 0, "")
        elif actual != expected:
            self.fail(subject, repr(expected), repr(actual))

    def same_bits(self, subject: str, actual: ArrayLike, expected: ArrayLike) -> None:
        """Fail the check unless two arrays agree exactly, and report a limit of zero."""
        self._compare(subject, actual, expected, 0, ", bit for bit")
        self._note(0, 0)

    def close(
        self,
        subject: About,
        actual: ArrayLike,
        expected: ArrayLike,
        limit: float,
        scale: ArrayLike = 1,
    ) -> None:
        """Errors are divided by `scale`. An infinity or a NaN must be met exactly."""
        self._note(self._compare(subject, actual, expected, limit, None, scale), limit)

    def near_correct(
        self, subject: str, error: float, correct_error: float, factor: float, dtype: str
    ) -> None:
        """An error may be `factor` times that of a correct implementation in the same type."""
        self._note(error / correct_error, factor)
        if error > factor * correct_error:
            self.fail(
                f"{subject}, its root-mean-square error",
                f"at most {factor:g} times the {correct_error:.2g} of a correct implementation "
                f"in {dtype}",
                f"{error:.2g}, which is {error / correct_error:.1f} times that",
                "The values are close, but less precise than their type allows. Keep each sum in "
                "float32, in products, norms and attention, and round only its result.",
            )

    def _compare(
        self,
        subject: About,
        actual: ArrayLike,
        expected: ArrayLike,
        limit: float,
        how: str | None,
        scale: ArrayLike = 1,
    ) -> float:
        got, wanted = np.asarray(actual), np.asarray(expected)
        if got.shape != wanted.shape:
            whole = subject if isinstance(subject, str) else subject(*(0,) * wanted.ndim)
            self.fail(f"the shape of {whole}", wanted.shape, got.shape)
        if limit == 0 and got.dtype != object and np.array_equal(got, wanted):
            return 0
        got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
        with np.errstate(invalid="ignore"):
            errors = np.abs(got - wanted) / np.asarray(scale)
        if math.isnan(worst := float(errors.max(initial=0))):
            met = (got == wanted) | (np.isnan(got) & np.isnan(wanted))
            errors = np.where(met, 0, np.where(np.isnan(errors), np.inf, errors))
            worst = float(errors.max(initial=0))
        if worst <= limit:
            return worst
        self._note(worst, limit)
        wrong = errors > limit
        at = tuple(np.argwhere(wrong)[0].tolist())
        if how is None:
            how = f" within {limit * np.broadcast_to(scale, got.shape)[at]:.2g}"
        count = f" ({wrong.sum()} of {wrong.size} values are off)" if wrong.size > 1 else ""
        raise Violation(
            f"{subject}{list(at) if at else ''}" if isinstance(subject, str) else subject(*at),
            f"{wanted[at]:.9g}{how}",
            f"{got[at]:.9g}{count}",
            self.scenario,
            wrong=wrong,
        )

    def _note(self, error: float, limit: float) -> None:
        def share(error: float, limit: float) -> float:
            return error / limit if limit else math.inf if error else -1

        if self.worst is None or share(error, limit) > share(*self.worst):
            self.worst = error, limit
