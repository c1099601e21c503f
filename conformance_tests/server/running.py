"""Running the black-box checks into a report."""

from __future__ import annotations

import contextlib
import datetime
import inspect
import shlex
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import httpx

from conformance_tests.kit.models.checkpoints import load_real_model
from conformance_tests.kit.tolerances import TOLERANCES
from conformance_tests.reports.format import STOPPED_AT_A_FAILURE, Check, Failure, Report
from conformance_tests.server import guided, repeating, schedules, scoring
from conformance_tests.server.checkpoints import served_checkpoint
from conformance_tests.server.client import Client, FindingError, UnreachableError
from conformance_tests.settings import Settings, selects
from fd_backends.contract import ConfigError


def _checks(reference: scoring.Reference, block_size: int | None) -> dict[str, partial[str]]:
    return {
        **{
            f"server.guided[{kind}]": partial(guided.check_guided, kind=kind)
            for kind in guided.KINDS
        },
        "server.prompt_logprobs": partial(scoring.check_prompt_logprobs, reference=reference),
        "server.echo": partial(scoring.check_echo, reference=reference),
        "server.load": partial(scoring.check_load, reference=reference),
        "server.seeds": partial(repeating.check_seeds),
        "server.observers": partial(repeating.check_observers),
        "server.stream[chat]": partial(repeating.check_stream, route="chat"),
        "server.stream[completions]": partial(repeating.check_stream, route="completions"),
        "server.lengths": partial(
            schedules.check_lengths, reference=reference, block_size=block_size
        ),
        "server.prefix_hits": partial(schedules.check_prefix_hits, reference=reference),
        "server.preemption": partial(schedules.check_preemption, reference=reference),
        "server.repeat": partial(schedules.check_repeat, reference=reference),
    }


def _load(reference: scoring.Reference, name: str) -> None:
    try:
        reference.model = served_checkpoint(name) or load_real_model(name)
    except Exception as error:  # transformers refuses a model with many exception types.
        reference.absence = f"{name} does not load ({' '.join(str(error).split()):.160})"


def _without_credentials(url: str) -> str:
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL as error:
        raise ConfigError(f"--url is not valid: {error}") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.query:
        raise ConfigError("--url must look like http://127.0.0.1:8000")
    return str(parsed.copy_with(userinfo=b""))


def check_server(
    url: str,
    api_key: str | None,
    settings: Settings,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Report:
    """`settings.dtypes` may name the one that the server computes in, which sets the tolerance."""
    dtype, *others = settings.dtypes or ("bfloat16",)
    if others or dtype not in TOLERANCES:
        raise ConfigError(f"with --url, --dtype is one of {', '.join(TOLERANCES)}")
    reference = scoring.Reference(model=None, absence="there is no --model", dtype=dtype)
    checks, start = _checks(reference, settings.block_size), time.monotonic()
    for pattern in settings.checks:
        if not any(selects(pattern, name) for name in checks):
            raise ConfigError(f"there is no check named {pattern!r} for a server")
    report = Report(
        backend=_without_credentials(url),
        emulated=False,
        created=datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        complete=not settings.checks,
        selected=list(settings.checks),
        model=settings.model,
        versions={"fd-backends": metadata.version("fd-backends")},
        checks=[
            Check(name=name, dtype=dtype, rule=inspect.getdoc(check.func) or "", outcome="not run")
            for name, check in checks.items()
            if any(selects(pattern, name) for pattern in settings.checks or ("server",))
        ],
    )
    flags = [f"--url={report.backend}", f"--dtype={dtype}"]
    flags += [f"--model={settings.model}"] if settings.model else []
    flags += [f"--block-size={settings.block_size}"] if settings.block_size else []
    with contextlib.closing(Client(url, api_key, settings.timeout)) as client:
        try:
            client.choose_model(settings.model)
            report.device = f"a server of {client.model}"
            if settings.model:
                _load(reference, settings.model)
            for done, check in enumerate(report.checks):
                on_progress(done, len(report.checks))
                rerun = shlex.join(["fd-backends", "conform", *flags, f"--check={check.name}"])
                _run(check, partial(checks[check.name], client), rerun)
                if reference.worst is not None:
                    worst, check.limit, reference.worst = reference.worst, reference.limit, None
                    check.worst_error = float(f"{worst:.3g}") if worst < 1e300 else None
                if settings.exitfirst and not check.ok and check is not report.checks[-1]:
                    report.cut_short, report.complete = STOPPED_AT_A_FAILURE, False
                    break
        except UnreachableError as error:
            report.problem = str(error)
    report.seconds = round(time.monotonic() - start, 1)
    return report


def _run(check: Check, run: Callable[[], str], rerun: str) -> None:
    start = time.monotonic()
    finding: Any = None
    try:
        check.note = run()
    except FindingError as found:
        finding = found
    except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
        finding = FindingError("wrong", "the reply's form", "OpenAI's", f"one that gives {error!r}")
    check.outcome = finding.outcome if finding else "passed"
    check.seconds = round(time.monotonic() - start, 3)
    if finding and check.ok:
        check.note = str(finding)
    elif finding:
        check.failure = Failure(
            scenario="",
            subject=finding.subject,
            expected=finding.expected,
            actual=finding.actual,
            rerun=rerun,
        )
