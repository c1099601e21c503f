"""Reports side by side, as one HTML page that loads nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import resources

import jinja2

from conformance_tests.reports.format import TIERS, Report


def to_html(reports: Sequence[Report]) -> str:
    dtypes = [
        [*dict.fromkeys(check.dtype for check in report.checks)] or [""] for report in reports
    ]
    columns = [
        {
            "report": report,
            "dtype": dtype,
            "checks": {check.name: check for check in report.checks if check.dtype == dtype},
        }
        for report, own in zip(reports, dtypes, strict=True)
        for dtype in own
    ]
    checks = {check.name: check for report in reports for check in report.checks}
    tiers = dict.fromkeys([*TIERS, *(check.tier for check in checks.values())])
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True
    ).from_string(source)
    return template.render(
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
