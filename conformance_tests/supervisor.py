"""Running the suite in a child process, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import datetime
import json
import os
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final

from conformance_tests.reports.format import Check, Failure, Report
from conformance_tests.settings import Settings
from fd_backends.contract.host import python_command

_MOST_DEATHS: Final = 3


def run_suite(
    backend: str,
    settings: Settings,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    report = Report(
        backend=backend,
        emulated=settings.emulate,
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        model=settings.model,
        complete=not (settings.checks or settings.dtypes),
    )
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        run = _Run(report, settings, Path(folder), on_progress)
        for _ in range(_MOST_DEATHS):
            if not run.child_died_in_a_check():
                break
    if not report.problem and not any(
        check.outcome not in ("skipped", "not run") for check in report.checks
    ):
        report.problem = "no check ran"
    report.seconds = round(time.monotonic() - start, 1)
    return report


class _Run:
    def __init__(
        self,
        report: Report,
        settings: Settings,
        folder: Path,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._report, self._settings, self._folder, self._on_progress = (
            report,
            settings,
            folder,
            on_progress,
        )
        self._events = folder / "events.jsonl"
        self._events.touch()
        (folder / "pytest.ini").touch()  # The user's own pytest settings must not reach the suite.
        self._read = 0
        self._checks: dict[tuple[str, str], Check] = {}
        self._current: Check | None = None
        self._ended = False

    def _command(self) -> list[str]:
        return [
            *python_command("pytest"), "--pyargs", "conformance_tests", "-p",
            "conformance_tests.plugin", "-p", "no:unraisableexception",
            "-p", "no:cacheprovider", "-c", str(self._folder / "pytest.ini"), "--noconftest",
            f"--basetemp={self._folder / 'tmp'}", f"--events={self._events}", "-q", "--tb=line",
            "--resume",
            "--capture=sys",
            *self._settings.flags(self._report.backend),
        ]  # fmt: skip

    def child_died_in_a_check(self) -> bool:
        environment = os.environ | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
            "PYTEST_PLUGINS": "",
        }
        log, self._current, self._ended = self._folder / "log", None, False
        with (
            log.open("wb") as errors,
            (self._folder / "output").open("wb") as output,
            subprocess.Popen(
                self._command(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
                env=environment,
            ) as child,
        ):
            try:
                while child.poll() is None:
                    self._follow()
                    time.sleep(0.1)
            finally:
                child.kill()
        self._follow()
        said = log.read_text(errors="replace")
        if child.returncode in (2, 3):  # pytest itself gave up, and said why on its output.
            said += (self._folder / "output").read_text(errors="replace")
        hung = "\nTimeout (" in f"\n{said}"  # How faulthandler's watchdog signs off.
        death = (
            f"no answer within {self._settings.timeout:g} s" if hung else _exit(child.returncode)
        )
        death = f"{death}\n{_last_words(said)}".strip()
        if check := self._current:
            rerun = self._settings.rerun(self._report.backend, check.dtype, check.name)
            check.outcome = "hung" if hung else "crashed"
            check.failure = Failure(
                scenario="",
                subject="the process",
                expected="the check to end",
                actual=death,
                rerun=rerun,
            )
            return True
        if child.returncode == 4 and not self._report.problem:  # pytest's usage error.
            self._report.problem = said.strip().removeprefix("ERROR: ")
        elif (
            hung or not self._ended or child.returncode not in (0, 1, 5)
        ) and not self._report.problem:
            when = "after its last check" if self._ended else "before its first check"
            self._report.problem = f"the process {'hung' if hung else 'crashed'} {when}: {death}"
        return False

    def _follow(self) -> None:
        with self._events.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        for line in lines:
            self._apply(json.loads(line))

    def _apply(self, event: dict[str, Any]) -> None:
        kind = event.pop("event")
        if kind in ("backend", "problem"):
            for name, value in event.items():
                setattr(self._report, name, value)
        self._ended = kind == "end"
        for fields in event.get("checks", [event["check"]] if "check" in event else []):
            check = self._checks[fields["name"], fields["dtype"]] = Check.from_fields(fields)
            self._current = check if kind == "start" else None
        self._report.checks = list(self._checks.values())
        self._on_progress(
            sum(check.outcome != "not run" for check in self._report.checks), len(self._checks)
        )


def _exit(code: int) -> str:
    return (
        f"exit status {code}"
        if code >= 0
        else f"killed by signal {-code} ({signal.strsignal(-code)})"
    )


def _last_words(said: str) -> str:
    """The innermost frames of faulthandler's dump, or else the end of the output."""
    # It marks the thread that crashed. After a hang, the main thread comes last.
    threads = re.split(r"^(?=Current thread |Thread )", said, flags=re.MULTILINE)
    dump = next((part for part in threads if part.startswith("Current")), threads[-1])
    frames = [
        line
        for line in dump.splitlines()
        if line.startswith("  File ") and "pytest" not in line and "pluggy" not in line
    ]
    return "\n".join(frames[:6] if "most recent call first" in said else said.splitlines()[-6:])
