"""The stages that run the conformance suite, and the report that joins theirs."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from benchmarks.gpu.processes import run_until
from benchmarks.gpu.results import Outcome, write_whole
from conformance_tests.kit.cases.sizes import SHAPES
from conformance_tests.reports.format import Report, read_report
from conformance_tests.settings import Settings
from fd_backends.ops import usable_cpus
from fd_backends.support.host import python_command

# Between them these checks launch nearly every variant of the kernels, in the order of the suite.
COMPILING_CHECKS: Final = (
    "ops.add_rms_norm",
    "ops.attention_heads",
    "ops.rope_attention[halves]",
    "ops.rope_attention[interleaved]",
    "ops.deterministic_ops",
    "ops.draw",
    "ops.logprobs",
    "ops.real_widths",
    "ops.largest_vocabulary",
    *(f"ops.real_heads[{model}]" for model in SHAPES),
    "runner.family",
    "runner.batch_invariance",
    "runner.block_size",
    "runner.sampling_wide_vocabulary",
    "runner.head_size",
    "runner.real_widths",
    *(f"runner.real_heads[{model}]" for model in SHAPES),
)
# The whole suite would take hours under Triton's interpreter.
_REHEARSED_CHECKS: Final = ("ops.attention_is_causal", "runner.raw_and_processed_scores")


def _command(settings: Settings, *more: str, backend: str = "gpu") -> list[str]:
    return [*python_command("fd_backends"), "conform", *settings.flags(backend), *more]


def _compile_kernels(settings: Settings, checks: Sequence[str], deadline: float) -> None:
    """Fill Triton's cache on every core. The suite is one process, and would compile on one."""
    count = min(len(checks), usable_cpus())
    shares = [tuple(checks[first::count]) for first in range(count)]
    commands = [_command(dataclasses.replace(settings, checks=share)) for share in shares]
    run_until(commands, deadline, quiet=True)  # The run that counts repeats any failure.


def check(
    path: Path, settings: Settings, deadline: float, *, only_ops: bool
) -> tuple[Outcome, str]:
    """Run the suite, or only its ops, and have it write its report to `path` as it goes."""

    def in_tiers(checks: Sequence[str]) -> tuple[str, ...]:
        return tuple(name for name in checks if name.startswith("ops.") or not only_ops)

    if settings.emulate:
        checks = in_tiers(_REHEARSED_CHECKS)
        compiling = checks[:1]
    else:
        checks, compiling = ("ops",) if only_ops else (), in_tiers(COMPILING_CHECKS)
    _compile_kernels(settings, compiling, (2 * time.monotonic() + deadline) / 3)
    return run("gpu", path, dataclasses.replace(settings, checks=checks), deadline)


def run(backend: str, path: Path, settings: Settings, deadline: float) -> tuple[Outcome, str]:
    """Run the checks that the settings choose, and judge the report that they write to `path`."""
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    command = _command(settings, f"--report={path}", backend=backend)
    [status] = run_until([command], deadline)  # On SIGTERM, it marks its report incomplete.
    if not path.exists():
        if status is None:
            return "late", "it wrote no report"
        return "failed", f"it wrote no report, and its exit status was {status}"
    report = read_report(path)
    note = "; ".join(filter(None, [report.verdict(), report.problem]))
    if status == 0:
        return "passed", note
    faulty = any(not one.ok and one.outcome != "not run" for one in report.checks)
    return "late" if status is None and not faulty else "failed", note


def _joined(earlier: Any, later: Any) -> Any:
    """Join one field of two reports. Lists are of dtypes, features or checks."""
    if isinstance(earlier, dict):
        return earlier | later
    if isinstance(earlier, list):
        return earlier + [item for item in later if item not in earlier]
    return later or earlier


def join_reports(paths: Sequence[Path], dtypes: Sequence[str], target: Path) -> None:
    """Write the reports of single dtypes as one, which is complete if they cover the suite."""
    if not (reports := [read_report(path) for path in paths if path.exists()]):
        return
    fields = {field.name: getattr(reports[0], field.name) for field in dataclasses.fields(Report)}
    for report in reports[1:]:
        fields = {name: _joined(value, getattr(report, name)) for name, value in fields.items()}
    whole = Report(**fields)
    whole.seconds = round(sum(report.seconds for report in reports), 1)
    whole.complete = (
        not whole.emulated  # A rehearsal picks a few checks.
        and {one.dtype for one in whole.checks} == set(dtypes)
        and all(one.outcome != "not run" for one in whole.checks)
    )
    whole.selected = [] if whole.complete else whole.selected
    write_whole(target, whole.to_json())
