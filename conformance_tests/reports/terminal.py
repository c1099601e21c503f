"""A report on the terminal."""

from __future__ import annotations

from itertools import groupby

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from conformance_tests.reports.causes import causes
from conformance_tests.reports.format import Check, Report
from fd_backends.support.safe_output import harmless

_MAX_EXPLAINED = 10
_MAX_NAMED = 8


def _cell(check: Check | None) -> Text:
    if check is None:
        return Text()
    style = {"passed": "green", "skipped": "dim", "unsupported": "yellow"}.get(
        check.outcome, "bold red"
    )
    return Text.assemble((check.outcome, style), " ", (check.error_text(), "dim"))


def show(report: Report, console: Console) -> None:
    """Print a report's outcomes, its failures and its verdict."""

    def say(text: str, style: str = "") -> None:
        console.print(Text(harmless(text), style), soft_wrap=True)

    dtypes = [*dict.fromkeys(check.dtype for check in report.checks)]
    by_name: dict[str, dict[str, Check]] = {}
    for check in report.checks:
        by_name.setdefault(check.name, {})[check.dtype] = check
    headers = (Text(f"{harmless(dtype)}: worst error / limit") for dtype in dtypes)
    table = Table(Column("Check", no_wrap=True), *(Column(header) for header in headers))
    for _, names in groupby(by_name, key=lambda name: name.partition(".")[0]):
        for name in names:
            table.add_row(
                Text(harmless(name)), *(_cell(by_name[name].get(dtype)) for dtype in dtypes)
            )
        table.add_section()
    if report.checks:
        console.print(table)
        say(
            "Versions: "
            f"{', '.join(f'{name} {version}' for name, version in report.versions.items())}"
        )
    for check in report.checks:
        if check.note and (check.tier == "server" or check.outcome == "passed"):
            say(f"{check.name}: {check.note}", "dim")
    owners: dict[str, dict[str, None]] = {}
    for found in report.implementations.values():
        for op, owner in found.items():
            owners.setdefault(owner, {})[op] = None
    for owner, ops in owners.items():
        say(f"{owner}: {', '.join(ops)}", "dim")

    for kernel in report.kernels:
        say(
            f"The kernel {kernel.name} in {kernel.dtype}: {kernel.use_text()}",
            "yellow" if kernel.precision or kernel.given_up else "dim",
        )
    if results := report.feature_results():
        say(f"Features: {', '.join(map(str, results))}")
    for feature, reason in report.not_checked().items():
        say(f"{feature} was not checked: {reason}", "yellow")

    if absent := report.absent_ops():
        say(f"The backend refuses the models that need {', '.join(absent)}.", "yellow")
    if report.limits:
        say(f"Checked within the backend's stated limits: {report.limits_text()}", "yellow")

    groups = causes(report.checks)
    for group in groups[:_MAX_EXPLAINED]:
        check, others = group.example, group.others()
        say(f"\n{check.name} in {check.dtype} {check.outcome}", "bold red")
        say(check.explain())
        if others:
            more = f", and {len(others) - _MAX_NAMED} more" * (len(others) > _MAX_NAMED)
            say(f"Likewise: {', '.join(others[:_MAX_NAMED])}{more}")
    if rest := sum(len(group.checks) for group in groups[_MAX_EXPLAINED:]):
        say(f"\n{rest} more are explained by --check NAME, --html or --report.")
    if report.passed and report.left_out():
        say(f"This is a pass only in part: {'; '.join(report.left_out())}.", "yellow")
    if report.problem:
        say(f"error: {report.problem}", "bold red")
    if report.cut_short:
        say(f"The run was cut short: {report.cut_short}", "bold red")
    device = f" on {report.device}" if report.device else ""
    say(
        f"\n{report.title}{device}: {report.verdict()} in {report.seconds:g} s",
        "bold green" if report.passed else "bold red",
    )
