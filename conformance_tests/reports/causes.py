"""Grouping a report's failures by their cause, so that each is explained once."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from conformance_tests.reports.format import NO_EXCEPTION, Check, Failure


@dataclass(frozen=True, slots=True)
class Cause:
    """Checks that fail in the same way."""

    checks: list[Check]

    @property
    def example(self) -> Check:
        """The first that has a hint, or else the first."""
        return max(self.checks, key=lambda check: bool(check.failure and check.failure.hint))

    @property
    def title(self) -> str:
        """A heading that names what these failures share."""
        check, failure = self.example, self.example.failure
        assert failure is not None
        if failure.op:
            return f"The op `{failure.op}` is wrong"
        if failure.expected == NO_EXCEPTION:
            return f"{failure.actual.partition(chr(10))[0]:.200}"
        return f"{check.name} {check.outcome}"

    def others(self) -> list[str]:
        """The other checks' names, with their dtypes where those differ from the example's."""
        example = self.example
        return [
            check.name + f" in {check.dtype}" * (check.dtype != example.dtype)
            for check in self.checks
            if check is not example
        ]


def causes(checks: Iterable[Check]) -> list[Cause]:
    """In the order of their first failures."""
    failures = [(check, check.failure) for check in checks if check.failure]
    first_hints = {one.op: one.hint for _, one in reversed(failures) if one.op and one.hint}
    groups: dict[Hashable, list[Check]] = {}
    for check, failure in failures:
        hint = failure.hint or first_hints.get(failure.op, "")
        groups.setdefault(_signature(check, failure, hint), []).append(check)
    return [Cause(group) for group in groups.values()]


def _signature(check: Check, failure: Failure, hint: str) -> Hashable:
    if failure.expected == NO_EXCEPTION:  # The same type, from the same line.
        places = [line for line in failure.actual.splitlines() if line.startswith("  File ")]
        return failure.actual.partition(":")[0], places[-1] if places else failure.actual
    if check.outcome in ("crashed", "hung"):
        return check.outcome, *failure.actual.splitlines()[:2]
    if failure.op or hint:  # Hints that differ only in their numbers have one cause.
        return failure.op, re.sub(r"[\d,]+", "", hint)
    return failure.subject, failure.expected, failure.actual
