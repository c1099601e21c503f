"""The support table: one Markdown row per report."""

from __future__ import annotations

import re
from collections.abc import Sequence

from conformance_tests.reports.format import Report


def _text(cell: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&~]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(cell.split()))


def to_markdown(reports: Sequence[Report]) -> str:
    """The README's support table, with a row for each report."""
    rows = [("Backend", "Checked on", "Types", "Features", "Conformance"), ("---",) * 5]
    for report in reports:
        how = "emulated; not yet run on the chip" if report.emulated else "real"
        device = f"{report.device or 'no device'} ({how})"
        verdict = report.verdict() + ", quick" * report.quick + ", thorough" * report.thorough
        verdict += f", within {report.limits_text()}" * bool(report.limits)
        verdict += f", without {', '.join(report.absent_ops())}" * bool(report.absent_ops())
        rows.append(
            (
                report.backend,
                device,
                ", ".join(report.dtypes),
                ", ".join(map(str, report.feature_results())) or "-",
                verdict,
            )
        )
    return "".join(f"| {' | '.join(map(_text, row))} |\n" for row in rows)
