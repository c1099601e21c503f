"""Following a pytest run: each check's result as an event, a readable failure, and a watchdog.

Events are written as they happen, so that they survive a crash of this process.
"""

from __future__ import annotations

import contextlib
import dataclasses
import faulthandler
import inspect
import json
import math
import os
import time
import traceback
from collections.abc import Collection, Generator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import pytest

from conformance_tests.inventory import Inventory, as_reported, inventory, versions
from conformance_tests.kit.judge import Violation
from conformance_tests.reports.format import NO_EXCEPTION, Check, Failure
from conformance_tests.settings import Settings
from fd_backends.contract import Backend, RunnerOptions


def check_name(item: Any) -> str:
    """Such as "ops.linear[float16]". The subject's id comes first among a test's parameters."""
    callspec = getattr(item, "callspec", None)
    if callspec is None or "subject" not in callspec.params:
        return str(item.name)
    case = callspec.id.replace("/".join(callspec.params["subject"]), "", 1).strip("-")
    return f"{item.path.parent.name}.{item.originalname.removeprefix('test_')}" + (
        f"[{case}]" if case else ""
    )


class Recorder:
    """A pytest plugin that records each check's outcome as it ends, and watches for hangs."""

    def __init__(self, settings: Settings, events: Path | None, *, resume: bool) -> None:
        if events and not resume:
            events.write_text("")
        self._settings = settings
        self._events = events
        self._resume = resume
        self._ending = "end"
        self._stderr = os.dup(2)  # pytest will point descriptor 2 at its own capture.
        self._checks: dict[pytest.Item, Check] = {}
        self._kernel_calls: dict[str, tuple[int, int]] = {}
        self._follows_a_fault = bool(resume and events and '"event": "fault"' in events.read_text())
        self.notices_faults = True
        """False if the test of the device fails even in a new process."""
        self._arm()

    def note_progress(self) -> None:
        """A long check has not hung while its steps keep ending."""
        if time.monotonic() - self._armed > 1:
            self._arm()

    def _arm(self) -> None:
        self._armed = time.monotonic()
        faulthandler.dump_traceback_later(self._settings.timeout, exit=True, file=self._stderr)

    @contextlib.contextmanager
    def unwatched(self) -> Generator[None, None, None]:
        """Turn the watchdog off during a block whose time is not the backend's."""
        faulthandler.cancel_dump_traceback_later()
        try:
            yield
        finally:
            self._arm()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        """Watch a check's teardown too."""
        self._arm()  # pytest cancels the watchdog at a failure.

    def pytest_collectreport(self) -> None:
        """Collecting the checks of many backends takes minutes, which is no hang."""
        self.note_progress()

    def _emit(self, kind: str, **content: Any) -> None:
        if self._events:
            with self._events.open("a", encoding="utf-8") as file:
                print(json.dumps({"event": kind, **content}), file=file)

    def give_up(self, problem: str) -> NoReturn:
        """End the run, for a problem that belongs to no check."""
        self._emit("problem", problem=problem)
        pytest.exit(problem, pytest.ExitCode.TESTS_FAILED)

    def has_failed(self, item: pytest.Item) -> bool:
        """Whether a check has run and failed."""
        return item in self._checks and self._checks[item].outcome == "failed"

    def follows_a_fault(self) -> bool:
        """True once, in a process that has taken over after a device fault."""
        follows, self._follows_a_fault = self._follows_a_fault, False
        return follows

    def leave_after_fault(self) -> NoReturn:
        """End the process at once, since cleaning up on a faulted device may hang."""
        self._emit("fault")
        os._exit(1)

    def make_way(self, session: pytest.Session) -> None:
        """End this process in good order, and ask for another to run the remaining checks."""
        session.shouldstop = self._ending = "makes way"

    def note_not_emulated(self, features: Collection[str]) -> None:
        """Record the features that the backend has on its chip, and not in this run."""
        self._emit("backend", not_emulated=sorted(features))

    def describe(
        self,
        name: str,
        backend: Backend,
        device: str,
        dtypes: list[str],
        block_size: int,
        models: Mapping[str, object],
    ) -> dict[str, Inventory]:
        """Record what is being checked, and return what the backend is made of in each dtype."""
        self._arm()
        capabilities = backend.capabilities
        self._emit(
            "backend",
            backend=name,
            device=device,
            interface_version=capabilities.interface_version,
            dtypes=capabilities.dtypes,
            features=sorted(capabilities.features),
            block_size=block_size,
            limits={
                name: sorted(value) if name == "head_dims" else value
                for name, value in capabilities.limits.stated().items()
            },
        )
        try:
            found = {
                dtype: inventory(
                    backend, RunnerOptions(dtype=dtype, device=self._settings.device, models=models)
                )
                for dtype in dtypes
            }
        except Exception as error:
            self.give_up(f"create_runner raised {_trace(error)}")
        owners = {owner for one in found.values() for owner in one.implementations.values()}
        self._emit(
            "backend",
            implementations={dtype: one.implementations for dtype, one in found.items()},
            given_up={
                name: cause for one in found.values() for name, cause in one.given_up.items()
            },
            versions=versions({type(backend).__module__, *owners}),
        )
        kernels = [
            as_reported(usage, dtype) for dtype, one in found.items() for usage in one.kernels
        ]
        self._emit("kernels", kernels=[dataclasses.asdict(kernel) for kernel in kernels])
        return found

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """Record the planned checks, so that a run that is cut short can say what it missed."""
        for item in items:
            if subject := getattr(item, "callspec", None) and item.callspec.params.get("subject"):
                rule = " ".join((inspect.getdoc(item.function) or "").split())
                self._checks[item] = Check(
                    name=check_name(item), dtype=subject[1], rule=rule, outcome="not run"
                )
        if self._events and self._resume:  # After a crash, go on behind it.
            events = map(json.loads, self._events.read_text(encoding="utf-8").splitlines())
            begun = {
                (event["check"]["name"], event["check"]["dtype"])
                for event in events
                if event["event"] == "start"
            }
            items[:] = [
                item
                for item, check in self._checks.items()
                if (check.name, check.dtype) not in begun
            ]
        self._emit(
            "plan",
            checks=[
                dataclasses.asdict(self._checks[item]) for item in items if item in self._checks
            ],
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Generator[None, Any, Any]:
        """Record a check's start and its result, with the watchdog running."""
        self._arm()
        if item not in self._checks:
            return (yield)
        backend = item.callspec.params["subject"][0]
        self._emit("start", backend=backend, check=dataclasses.asdict(self._checks[item]))
        result = yield
        check, calls = dataclasses.asdict(self._checks[item]), self._kernel_calls
        self._emit("result", backend=backend, check=check, kernel_calls=calls)
        self._kernel_calls = {}
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: Any, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        """Turn a check's exception or skip into its outcome."""
        report = yield
        check = self._checks.get(item)
        if check is None or check.outcome == "failed":
            return report
        check.seconds = round(check.seconds + call.duration, 3)
        subject = (item.funcargs or {}).get("subject")
        if subject and call.when == "call":
            self._kernel_calls = subject.kernel_calls()
        judge = subject and subject.judge
        if judge and judge.notes:
            check.note = " ".join(judge.notes)
        if judge and judge.worst:
            error, check.limit = judge.worst
            check.worst_error = float(f"{error:.3g}") if math.isfinite(error) else None
        if call.excinfo is None:
            check.outcome = "passed" if call.when == "call" else check.outcome
        elif report.skipped:
            check.outcome, check.note = "skipped", str(call.excinfo.value)
        else:
            rerun = self._settings.rerun(
                item.callspec.params["subject"][0], check.dtype, check.name
            )
            check.outcome, check.failure = (
                "failed",
                _failure(call.excinfo.value, judge.scenario if judge else "", rerun),
            )
            report.longrepr = check.explain()
        return report

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        """Record the end of the run.

        A run in which no check passed or failed is itself a failure.
        """
        self._emit(self._ending)
        ran = any(check.outcome in ("passed", "failed") for check in self._checks.values())
        if (
            not ran
            and not session.config.option.collectonly
            and session.exitstatus == pytest.ExitCode.OK
        ):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_unconfigure(self) -> None:
        """Leave the watchdog running only in a child of `conform`."""
        if self._events:
            self._arm()  # A backend's thread may keep the process from ending.
        else:
            faulthandler.cancel_dump_traceback_later()


def _trace(error: BaseException) -> str:
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not {"_pytest", "pluggy"} & {*Path(frame.filename).parts}
    ]
    return (
        f"{type(error).__name__}: {error}\n{''.join(traceback.format_list(frames[-4:])).rstrip()}"
    )


def _failed_call(error: BaseException) -> str:
    """The function, outside the suite, that the suite's innermost frame had called."""
    frames = traceback.extract_tb(error.__traceback__)
    ours = [
        n for n, frame in enumerate(frames) if Path(__file__).parent in Path(frame.filename).parents
    ]
    called = frames[max(ours, default=len(frames)) + 1 :]
    return f"the call of `{called[0].name}`" if called else "the use of the backend's result"


def _failure(error: BaseException, scenario: str, rerun: str) -> Failure:
    if not isinstance(error, Violation):
        cause = error.__cause__ or error
        return Failure(
            scenario=scenario,
            subject=_failed_call(cause),
            expected=NO_EXCEPTION,
            actual=_trace(cause),
            rerun=rerun,
        )
    return Failure(
        scenario=error.scenario,
        subject=error.subject,
        expected=error.expected,
        actual=error.actual,
        divergence=error.divergence,
        op=error.op,
        hint=error.hint,
        rerun=rerun,
    )
