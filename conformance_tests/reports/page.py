"""Reports side by side, as one HTML page that loads nothing else."""

from __future__ import annotations

import re
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup, escape

from conformance_tests.reports.causes import causes
from conformance_tests.reports.format import TIERS, Report


def _with_code_spans(text: str) -> Markup:
    """What stands between backticks becomes code. All of it stays text."""
    return Markup(re.sub(r"`([^`\n]+)`", r"<code>\1</code>", str(escape(text))))


def to_html(reports: Sequence[Report]) -> str:
    """One self-contained page that shows reports side by side."""
    dtypes = [
        [*dict.fromkeys(check.dtype for check in report.checks)] or [""] for report in reports
    ]
    columns = [
        {
            "report": report,
            "number": number,
            "dtype": dtype,
            "checks": {check.name: check for check in report.checks if check.dtype == dtype},
        }
        for number, (report, own) in enumerate(zip(reports, dtypes, strict=True), 1)
        for dtype in own
    ]
    checks = {check.name: check for report in reports for check in report.checks}
    tiers = dict.fromkeys([*TIERS, *(check.tier for check in checks.values())])
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["code_spans"] = _with_code_spans
    return environment.from_string(source).render(
        causes=[causes(report.checks) for report in reports],
        reports=[*zip(reports, map(len, dtypes), strict=True)],
        columns=columns,
        tiers={tier: [check for check in checks.values() if check.tier == tier] for tier in tiers},
        kernels=[*dict.fromkeys(kernel.name for report in reports for kernel in report.kernels)],
        ops=[
            *dict.fromkeys(
                op
                for report in reports
                for found in report.implementations.values()
                for op in found
            )
        ],
    )
