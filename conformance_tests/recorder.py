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
import platform
import sys
import traceback
from collections.abc import Generator
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

import pytest

from conformance_tests.kit.judge import Violation
from conformance_tests.reports.format import Check, Failure
from conformance_tests.settings import Settings
from fd_backends.contract import Backend, Ops, RunnerOptions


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
    def __init__(self, settings: Settings, events: Path | None, *, resume: bool) -> None:
        if events and not resume:
            events.write_text("")
        self._settings = settings
        self._events = events
        self._resume = resume
        self._stderr = os.dup(2)  # pytest will point descriptor 2 at its own capture.
        self._checks: dict[pytest.Item, Check] = {}
        self._arm()

    def _arm(self) -> None:
        faulthandler.dump_traceback_later(self._settings.timeout, exit=True, file=self._stderr)

    @contextlib.contextmanager
    def unwatched(self) -> Generator[None, None, None]:
        faulthandler.cancel_dump_traceback_later()
        try:
            yield
        finally:
            self._arm()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        self._arm()  # pytest cancels the watchdog at a failure.

    def _emit(self, kind: str, **content: Any) -> None:
        if self._events:
            with self._events.open("a", encoding="utf-8") as file:
                print(json.dumps({"event": kind, **content}), file=file)

    def give_up(self, problem: str) -> NoReturn:
        self._emit("problem", problem=problem)
        pytest.exit(problem, pytest.ExitCode.TESTS_FAILED)

    def describe(self, name: str, backend: Backend, device: str, dtypes: list[str]) -> None:
        capabilities = backend.capabilities
        self._emit(
            "backend",
            backend=name,
            device=device,
            interface_version=capabilities.interface_version,
            dtypes=capabilities.dtypes,
            features=sorted(capabilities.features),
        )
        try:
            ops = {
                dtype: _implementations(
                    backend, RunnerOptions(dtype=dtype, device=self._settings.device)
                )
                for dtype in dtypes
            }
        except Exception as error:
            self.give_up(f"create_runner raised {_trace(error)}")
        modules = {
            type(backend).__module__,
            *(owner for found in ops.values() for owner in found.values()),
        }
        self._emit(
            "backend",
            implementations=ops,
            versions=_versions({module.partition(".")[0] for module in modules}),
        )

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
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
        self._arm()
        if item not in self._checks:
            return (yield)
        backend = item.callspec.params["subject"][0]
        self._emit("start", backend=backend, check=dataclasses.asdict(self._checks[item]))
        result = yield
        self._emit("result", backend=backend, check=dataclasses.asdict(self._checks[item]))
        return result

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: Any, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        check = self._checks.get(item)
        if check is None or check.outcome == "failed":
            return report
        check.seconds = round(check.seconds + call.duration, 3)
        judge = getattr((item.funcargs or {}).get("subject"), "judge", None)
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
        self._emit("end")
        ran = any(check.outcome in ("passed", "failed") for check in self._checks.values())
        if (
            not ran
            and not session.config.option.collectonly
            and session.exitstatus == pytest.ExitCode.OK
        ):
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED

    def pytest_unconfigure(self) -> None:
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


def _failure(error: BaseException, scenario: str, rerun: str) -> Failure:
    if not isinstance(error, Violation):
        cause = error.__cause__ or error
        return Failure(
            scenario=scenario,
            subject="the call",
            expected="what the rule says",
            actual=_trace(cause),
            rerun=rerun,
        )
    return Failure(
        scenario=error.scenario,
        subject=error.subject,
        expected=error.expected,
        actual=error.actual,
        divergence=error.divergence,
        rerun=rerun,
    )


def _implementations(backend: Backend, options: RunnerOptions) -> dict[str, str]:
    """The class whose code stands behind the runner and behind each op."""
    from fd_backends.runner import OpsRunner

    runner = backend.create_runner(options)
    found = {"runner": f"{type(runner).__module__}.{type(runner).__qualname__}"}
    if isinstance(runner, OpsRunner):
        for name, _ in inspect.getmembers(Ops, inspect.isfunction):
            op = getattr(runner.ops, name)
            owner = getattr(op, "__qualname__", type(op).__qualname__).removesuffix(f".{name}")
            found[name] = f"{op.__module__}.{owner}"
            if cause := runner.ops.replaced.get(name):
                found[name] += f", in place of {cause}"
    runner.close()
    return found


def _versions(modules: set[str]) -> dict[str, str]:

    used = (
        modules
        | {"fd_backends", "numpy", "transformers", "xgrammar", "llguidance"}
        | ({"torch", "paddle"} & sys.modules.keys())
    )
    names = {
        name
        for module, owners in metadata.packages_distributions().items()
        if module in used
        for name in owners
    }
    return {"python": platform.python_version()} | {
        name: metadata.version(name) for name in sorted(names | {"fd-backends"})
    }
