"""The report and its JSON. A change to these fields needs a new version and a migration here."""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Literal

from conformance_tests.reports.features import CHECKS_OF_FEATURE, FeatureResult
from conformance_tests.settings import selects
from fd_backends.contract import FDBackendsError

FORMAT_VERSION: Final = 3
TIERS: Final = ("ops", "runner", "engine", "ranks")
NO_EXCEPTION: Final = "no exception"
"""`Failure.expected` of a check that ended with one."""
ABSENT: Final = "absent"
"""What `Report.implementations` says of an op that the backend lacks."""
STOPPED_AT_A_FAILURE: Final = "--exitfirst stopped it at its first failure"
_MAX_BYTES: Final = 64 << 20

Outcome = Literal[
    "passed", "failed", "skipped", "crashed", "hung", "not run", "unsupported", "ignored", "wrong"
]
"""The last three are a server's: it refused a request, took it and did nothing, or did harm."""


class ReportError(FDBackendsError, ValueError):
    """A file is not a report that this release can read."""


@dataclass(kw_only=True)
class Failure:
    """What a failed check found, and how to find it again."""

    scenario: str
    subject: str
    expected: str
    actual: str
    divergence: str = ""
    """The first op and layer that differ from the definition."""
    op: str = ""
    """The op that is at fault, if that is known."""
    hint: str = ""
    """The likely cause."""
    rerun: str


@dataclass(kw_only=True)
class Check:
    """The result of one check in one dtype."""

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
        """Read a check from its fields in a report's JSON."""
        return cls(**{**fields, "failure": fields["failure"] and Failure(**fields["failure"])})

    @property
    def tier(self) -> str:
        """The first part of the check's name, such as `ops` or `runner`."""
        return self.name.partition(".")[0]

    @property
    def ok(self) -> bool:
        """Whether this outcome lets the run pass."""
        return self.outcome in ("passed", "skipped", "unsupported")

    def error_text(self) -> str:
        """The worst error beside its limit. Empty if the check failed for another reason."""
        within = self.worst_error is not None and self.worst_error <= (self.limit or 0)
        if self.limit is None or (self.failure and within):
            return ""  # An error within its limit is not why a check failed.
        if self.limit == 0 and self.worst_error == 0:
            return "same bits"
        return (
            f"{'not finite' if self.worst_error is None else format(self.worst_error, '.2g')} / "
            f"{self.limit:g}"
        )

    def explanation(self) -> list[tuple[str, str]]:
        """A failure's lines, each with its label."""
        if (failure := self.failure) is None:
            return []
        outcome = (
            [("Raised", failure.actual)]
            if failure.expected == NO_EXCEPTION
            else [("Expected", failure.expected), ("Actual", failure.actual)]
        )
        rows = [
            ("Rule", self.rule), ("Scenario", failure.scenario), ("About", failure.subject),
            *outcome,
            ("First op", failure.divergence), ("Hint", failure.hint), ("Rerun", failure.rerun),
        ]  # fmt: skip
        return [(label, text) for label, text in rows if text]

    def explain(self) -> str:
        """The failure as lines of text, or else the check's note."""
        lines = (f"{label + ':':<10}{text}" for label, text in self.explanation())
        return "\n".join(lines) or self.note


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
    precision: str = ""
    """The lower precision that it states, to which the checks held it."""

    def use_text(self) -> str:
        """How often the kernel ran and fell back, or why it was given up."""
        if self.given_up:
            return f"given up at start-up: {self.given_up}"
        ran = f"ran {self.calls:,} times" if self.calls else "never ran"
        ran += f", and left {self.fallbacks:,} calls to its fallback" * bool(self.fallbacks)
        return ran + f". It states a lower precision: {self.precision}" * bool(self.precision)


@dataclass(kw_only=True)
class Report:
    """The results of one conformance run, for one backend or server."""

    backend: str
    device: str = ""
    emulated: bool
    created: str
    seconds: float = 0.0
    complete: bool
    """False if only some checks or dtypes were asked for, or if the run was cut short."""
    cut_short: str | None = None
    """Why the run ended before its last check."""
    selected: list[str] = field(default_factory=list)
    """The checks or tiers that were asked for, if not all were."""
    quick: bool = False
    """Whether the checks of size and the soak were left out. Version 3 added it."""
    thorough: bool = False
    model: str | None = None
    interface_version: int | None = None
    dtypes: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    """Those that the backend declares."""
    not_emulated: list[str] = field(default_factory=list)
    """Those that it declares on its chip, and that its emulation lacks."""
    given_up: dict[str, str] = field(default_factory=dict)
    """By declared feature, why it was given up at start-up, and so was not checked."""
    limits: dict[str, int | list[int]] = field(default_factory=dict)
    """What the backend states that its runner cannot go beyond."""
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
        """Whether the run ended properly, with some check passed and none failed."""
        return (
            not (self.problem or self.cut_short)
            and all(check.ok for check in self.checks)
            and any(check.outcome == "passed" for check in self.checks)
        )

    @property
    def title(self) -> str:
        """The backend's name, marked if its device was emulated."""
        return self.backend + " (emulated)" * self.emulated

    @property
    def checked_features(self) -> list[str]:
        """The features that checks have exercised, and found right."""
        return [one.name for one in self.feature_results() if one.outcome == "passed"]

    def feature_results(self) -> list[FeatureResult]:
        """What the run showed of each feature that the backend declares."""
        return [*map(self._feature_result, sorted({*self.features, *self.not_emulated}))]

    def _feature_result(self, name: str) -> FeatureResult:
        patterns = CHECKS_OF_FEATURE.get(name, ())
        if name == "tensor_parallel" and re.search(r", \d+ ranks$", self.device):
            patterns += ("runner", "engine")  # --tensor-parallel-size sharded their models.
        own = [one for one in self.checks if any(selects(each, one.name) for each in patterns)]
        outcomes = {check.outcome for check in own}
        if name in self.not_emulated:
            reason = "the emulation lacks it"
        elif name in self.given_up:
            reason = f"it was given up at start-up: {self.given_up[name]}"
        elif outcomes - {"passed", "skipped", "not run"}:
            return FeatureResult(name, "failed")
        elif "not run" in outcomes:
            reason = "the run ended before its checks"
        elif "passed" in outcomes:
            return FeatureResult(name, "passed")
        else:
            reason = own[0].note if own else "the run had no check of it"
        return FeatureResult(name, "not checked", reason)

    def not_checked(self) -> dict[str, str]:
        """By declared feature that no check has exercised, why none did."""
        results = self.feature_results()
        return {one.name: one.reason for one in results if one.outcome == "not checked"}

    def absent_ops(self) -> list[str]:
        """The ops that the backend lacks. It refuses the models that need them."""
        found = (pair for of_dtype in self.implementations.values() for pair in of_dtype.items())
        return [*dict.fromkeys(op for op, owner in found if owner == ABSENT)]

    def limits_text(self) -> str:
        """The runner's limits on one line."""
        return ", ".join(f"{name}={value}" for name, value in self.limits.items())

    def left_out(self) -> list[str]:
        """Why a pass is only a pass in part."""
        reasons = []
        if self.quick:
            reasons.append(
                "--quick left out the checks of size and the soak, most kinds of weight, and a "
                "second rank"
            )
        if self.selected:
            reasons.append(f"only these checks were asked for: {', '.join(self.selected)}")
        if missing := [d for d in self.dtypes if d not in {check.dtype for check in self.checks}]:
            reasons.append(f"it was not checked in {', '.join(missing)}")
        if not (self.complete or reasons):
            reasons.append("its checks or dtypes were named, so some may be missing")
        if refused := [check.name for check in self.checks if check.outcome == "unsupported"]:
            reasons.append(f"the server refused the requests of {', '.join(refused)}")
        if unsure := [c.name for c in self.checks if (c.tier, c.outcome) == ("server", "skipped")]:
            reasons.append(f"these could not be judged, as their notes say: {', '.join(unsure)}")
        return reasons

    def verdict(self) -> str:
        """One line that says whether the run passed, and how many checks had each outcome."""
        counts = ", ".join(
            f"{count} {outcome}"
            for outcome, count in Counter(check.outcome for check in self.checks).most_common()
        )
        word = "FAILED" if not self.passed else "passed in part" if self.left_out() else "passed"
        if self.cut_short and all(check.ok or check.outcome == "not run" for check in self.checks):
            word = "INCOMPLETE"
        return f"{word} ({counts or 'no checks'})"

    def to_json(self) -> str:
        """The report as it is stored, with one line for each check."""
        content = {
            "format_version": FORMAT_VERSION,
            "passed": self.passed,
            "not_checked": self.not_checked(),
            **dataclasses.asdict(self),
        }
        checks = ",\n".join(
            f"  {json.dumps(check, allow_nan=False)}" for check in content.pop("checks")
        )
        # One check a line, so that a committed report has a readable diff.
        return f'{json.dumps(content, indent=1)[:-2]},\n "checks": [\n{checks}\n ]\n}}\n'


def read_report(path: Path) -> Report:
    """Read a stored report of any released format version, or raise `ReportError`."""
    if path.stat().st_size > _MAX_BYTES:
        raise ReportError(f"{path} is larger than any report: the limit is 64 MiB")
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("format_version")
        content.pop("passed")
        content.pop("not_checked", None)  # Like the verdict, it follows from the checks.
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
    """Version 1 always used blocks of 16, and named given-up graphs only in `implementations`.

    For an exception, it had a stock phrase as what was expected.
    """
    for check in report.checks:
        if check.failure and check.failure.expected == "what the rule says":
            check.failure.expected = NO_EXCEPTION
    for found in report.implementations.values():
        report.block_size = 16
        if cause := found.get("make_graphs", "").partition(", in place of ")[2]:
            report.given_up["graphs"] = cause
    return report
