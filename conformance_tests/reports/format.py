"""The report and its JSON. A change to these fields needs a new version and a migration here."""

from __future__ import annotations

import dataclasses
import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

from fd_backends.contract import FDBackendsError

FORMAT_VERSION: Final = 2
TIERS: Final = ("ops", "runner", "engine")
_MOST_BYTES: Final = 64 << 20

Outcome = Literal[
    "passed", "failed", "skipped", "crashed", "hung", "not run", "unsupported", "ignored", "wrong"
]
"""The last three are a server's: it refused a request, took it and did nothing, or did harm."""


class ReportError(FDBackendsError, ValueError):
    """A file is not a report that this release can read."""


@dataclass(kw_only=True)
class Failure:
    scenario: str
    subject: str
    expected: str
    actual: str
    divergence: str = ""
    """The first op and layer that differ from the definition."""
    rerun: str


@dataclass(kw_only=True)
class Check:
    name: str
    dtype: str
    rule: str
    outcome: Outcome
    seconds: float = 0.0
    worst_error: float | None = None
    """None if the check measures none, or if it was not finite."""
    limit: float | None = None
    """0 asks for equal bits."""
    note: str = ""
    """Why it was skipped or is unsupported, or what it measured."""
    failure: Failure | None = None

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Check:
        return cls(**{**fields, "failure": fields["failure"] and Failure(**fields["failure"])})

    @property
    def tier(self) -> str:
        return self.name.partition(".")[0]

    @property
    def ok(self) -> bool:
        return self.outcome in ("passed", "skipped", "unsupported")

    def error_text(self) -> str:
        if self.limit is None:
            return ""
        if self.limit == 0 and self.worst_error == 0:
            return "same bits"
        return (
            f"{'not finite' if self.worst_error is None else format(self.worst_error, '.2g')} / "
            f"{self.limit:g}"
        )

    def explain(self) -> str:
        if (failure := self.failure) is None:
            return self.note
        rows = (
            ("Rule", self.rule), ("Scenario", failure.scenario), ("About", failure.subject),
            ("Expected", failure.expected),
            ("Actual", failure.actual), ("First op", failure.divergence), ("Rerun", failure.rerun),
        )  # fmt: skip
        return "\n".join(f"{label + ':':<10}{text}" for label, text in rows if text)


@dataclass(kw_only=True)
class Kernel:
    """A declared kernel in one dtype, and its use over the whole run."""

    name: str
    op: str
    dtype: str
    limits: str
    given_up: str = ""
    """Why it was given up at start-up, if it was."""
    calls: int = 0
    fallbacks: int = 0
    """The calls that lay outside its limits."""

    def use_text(self) -> str:
        if self.given_up:
            return f"given up at start-up: {self.given_up}"
        ran = f"ran {self.calls:,} times" if self.calls else "never ran"
        return ran + f", and left {self.fallbacks:,} calls to its fallback" * bool(self.fallbacks)


@dataclass(kw_only=True)
class Report:
    backend: str
    device: str = ""
    emulated: bool
    created: str
    seconds: float = 0.0
    complete: bool
    """False if only some checks or dtypes were asked for, or if the run was cut short."""
    cut_short: str | None = None
    """Why the run ended before its last check."""
    model: str | None = None
    interface_version: int | None = None
    dtypes: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    """Those that the backend declares."""
    given_up: dict[str, str] = field(default_factory=dict)
    """By declared feature, why it was given up at start-up, and so was not checked."""
    block_size: int | None = None
    kernels: list[Kernel] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    implementations: dict[str, dict[str, str]] = field(default_factory=dict)
    """By dtype, the class behind the runner and behind each op."""
    problem: str | None = None
    """What went wrong outside any check, such as a missing device."""
    checks: list[Check] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return (
            not (self.problem or self.cut_short)
            and all(check.ok for check in self.checks)
            and any(check.outcome == "passed" for check in self.checks)
        )

    @property
    def title(self) -> str:
        return self.backend + " (emulated)" * self.emulated

    @property
    def checked_features(self) -> list[str]:
        return [feature for feature in self.features if feature not in self.given_up]

    def verdict(self) -> str:
        counts = ", ".join(
            f"{count} {outcome}"
            for outcome, count in Counter(check.outcome for check in self.checks).most_common()
        )
        whole = self.complete and all(check.outcome != "unsupported" for check in self.checks)
        word = "FAILED" if not self.passed else "passed" if whole else "passed in part"
        if self.cut_short and all(check.ok or check.outcome == "not run" for check in self.checks):
            word = "INCOMPLETE"
        return f"{word} ({counts or 'no checks'})"

    def to_json(self) -> str:
        content = {
            "format_version": FORMAT_VERSION,
            "passed": self.passed,
            **dataclasses.asdict(self),
        }
        checks = ",\n".join(
            f"  {json.dumps(check, allow_nan=False)}" for check in content.pop("checks")
        )
        # One check a line, so that a committed report has a readable diff.
        return f'{json.dumps(content, indent=1)[:-2]},\n "checks": [\n{checks}\n ]\n}}\n'


def read_report(path: Path) -> Report:
    if path.stat().st_size > _MOST_BYTES:
        raise ReportError(f"{path} is larger than any report: the limit is 64 MiB")
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        content.pop("passed")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ReportError(f"{path} is not a conformance report: {error!r}") from error
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ReportError(
            f"{path} has format version {version!r}, and this release reads 1 to {FORMAT_VERSION}; "
            "upgrade fd-backends"
        )
    import pydantic

    try:
        report = pydantic.TypeAdapter(Report).validate_python(content)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise ReportError(
            f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}"
        ) from error
    return _from_version_1(report) if version == 1 else report


def _from_version_1(report: Report) -> Report:
    """Version 1 always used blocks of 16, and named given-up graphs only in `implementations`."""
    for found in report.implementations.values():
        report.block_size = 16
        if cause := found.get("make_graphs", "").partition(", in place of ")[2]:
            report.given_up["graphs"] = cause
    return report
