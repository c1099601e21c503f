"""Running the suite in a child process, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import contextlib
import dataclasses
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

import psutil

from conformance_tests.reports.format import STOPPED_AT_A_FAILURE, Check, Failure, Kernel, Report
from conformance_tests.settings import Settings
from fd_backends.support.host import python_command

_MAX_DEATHS: Final = 3
_MAX_FAULTS: Final = 20
_SAVE_SECONDS: Final = 2


def run_suite(
    backend: str,
    settings: Settings,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
    save: Callable[[Report], None] = lambda report: None,
) -> Report:
    """Check a backend. Ctrl-C and the time limit end the run early, and keep its results.

    `save` gets the report so far, marked incomplete, every few seconds.
    """
    report = Report(
        backend=backend,
        emulated=settings.emulate,
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        model=settings.model,
        complete=not (settings.checks or settings.dtypes or settings.quick),
        selected=list(settings.checks),
        quick=settings.quick,
        thorough=settings.thorough,
    )
    with tempfile.TemporaryDirectory() as folder:
        run = _Run(report, settings, Path(folder), on_progress, save)
        try:
            while not report.cut_short and run.needs_another_process():
                stops = settings.exitfirst and any(check.failure for check in report.checks)
                if stops or run.deaths == _MAX_DEATHS or run.faults == _MAX_FAULTS:
                    break
        except KeyboardInterrupt:
            report.cut_short = "it was interrupted"
        run.follow()
    if all(check.outcome != "not run" for check in report.checks) and report.checks:
        report.cut_short = None
    elif settings.exitfirst and any(check.failure for check in report.checks):
        report.cut_short = STOPPED_AT_A_FAILURE
    elif run.deaths == _MAX_DEATHS:
        report.cut_short = f"the process crashed or hung {_MAX_DEATHS} times"
    elif run.faults == _MAX_FAULTS:
        report.cut_short = f"the device failed {_MAX_FAULTS} times"
    if report.cut_short:
        report.complete = False
    elif not report.problem and all(c.outcome in ("skipped", "not run") for c in report.checks):
        report.problem = "no check ran"
    return report


class _Run:
    """The child processes of one run, whose events it turns into the report."""

    def __init__(
        self,
        report: Report,
        settings: Settings,
        folder: Path,
        on_progress: Callable[[int, int], None],
        save: Callable[[Report], None],
    ) -> None:
        self.deaths = self.faults = 0
        self._report = report
        self._settings = settings
        self._folder = folder
        self._on_progress = on_progress
        self._save = save
        self._started = self._saved = time.monotonic()
        self._events = folder / "events.jsonl"
        self._events.touch()
        (folder / "pytest.ini").touch()  # The user's own pytest settings must not reach the suite.
        self._read = 0
        self._checks: dict[tuple[str, str], Check] = {}
        self._current: Check | None = None
        self._last_event = ""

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

    def needs_another_process(self) -> bool:
        """Run a child. Return whether it died in a check, or made way for another."""
        environment = os.environ | {
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTEST_ADDOPTS": "",
            "PYTEST_PLUGINS": "",
        }
        log, self._current, self._last_event = self._folder / "log", None, ""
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
                while child.poll() is None and not self._is_out_of_time():
                    self.follow()
                    time.sleep(0.1)
            finally:
                _kill(child)
        self.follow()
        if self._report.cut_short:
            return False
        if self._last_event in ("fault", "makes way"):
            self.faults += self._last_event == "fault"
            return True
        ended = self._last_event == "end"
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
            self.deaths += 1
            return True
        if child.returncode == 4 and not self._report.problem:  # pytest's usage error.
            self._report.problem = said.strip().removeprefix("ERROR: ")
        elif (hung or not ended or child.returncode not in (0, 1, 5)) and not self._report.problem:
            when = "after its last check" if ended else "before its first check"
            self._report.problem = f"the process {'hung' if hung else 'crashed'} {when}: {death}"
        return False

    def _is_out_of_time(self) -> bool:
        limit = self._settings.time_limit
        if limit is not None and time.monotonic() - self._started > limit:
            self._report.cut_short = f"it reached its time limit of {limit:g} s"
        return bool(self._report.cut_short)

    def follow(self) -> None:
        """Take in the child's new events."""
        with self._events.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")  # The child may be in the middle of the last.
        self._read += sum(len(line) + 1 for line in lines)
        for line in lines:
            self._apply(json.loads(line))
        now = time.monotonic()
        self._report.seconds = round(now - self._started, 1)
        if now - self._saved > _SAVE_SECONDS:
            self._saved, cause = now, "it was still running when this was written"
            self._save(dataclasses.replace(self._report, complete=False, cut_short=cause))

    def _apply(self, event: dict[str, Any]) -> None:
        kind = event.pop("event")
        if kind in ("backend", "problem"):
            for name, value in event.items():
                setattr(self._report, name, value)
        self._last_event = kind
        if kind == "kernels" and not self._report.kernels:  # Each new process says it again.
            self._report.kernels = [Kernel(**fields) for fields in event["kernels"]]
        for kernel in self._report.kernels if kind == "result" else ():
            if kernel.dtype == event["check"]["dtype"]:
                calls, fallbacks = event["kernel_calls"].get(kernel.name, (0, 0))
                kernel.calls += calls
                kernel.fallbacks += fallbacks
        for fields in event.get("checks", [event["check"]] if "check" in event else []):
            check = self._checks[fields["name"], fields["dtype"]] = Check.from_fields(fields)
            self._current = check if kind == "start" else None
        self._report.checks = list(self._checks.values())
        self._on_progress(
            sum(check.outcome != "not run" for check in self._report.checks), len(self._checks)
        )


def _kill(child: subprocess.Popen[bytes]) -> None:
    """End the child and whatever it has started, such as ranks, which would hold the device."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (
            psutil.Process(child.pid).children(recursive=True) if child.poll() is None else ()
        ):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    child.kill()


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
