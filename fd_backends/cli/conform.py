"""`fd-backends conform` and `fd-backends report`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from conformance_tests.reports.format import Report, read_report
from conformance_tests.settings import DEFAULT_TIMEOUT, Settings
from fd_backends.cli.terminal import console
from fd_backends.contract import ConfigError
from fd_backends.support.progress import progress_bar
from fd_backends.support.safe_output import harmless
from fd_backends.support.text_files import check_writable, write_text


def conform(
    backend: Annotated[str | None, Option(help="The backend to check.")] = None,
    url: Annotated[str | None, Option(help="Or an OpenAI-compatible server to check.")] = None,
    api_key: Annotated[str | None, Option(envvar="FD_API_KEY", help="The server's key.")] = None,
    dtype: Annotated[list[str] | None, Option(help="By default, each that it declares.")] = None,
    emulate: Annotated[bool, Option("--emulate", help="Run its code without its chip.")] = False,
    device: Annotated[int, Option(help="Which of its devices.")] = 0,
    tensor_parallel_size: Annotated[int, Option(min=1, help="Shard each model.")] = 1,
    block_size: Annotated[int | None, Option(min=1, max=512, help="By default, its own.")] = None,
    model: Annotated[
        str | None, Option(help="A checkpoint, or only its config.json, to check as well.")
    ] = None,
    check: Annotated[list[str] | None, Option(help="Run only this check, or this tier.")] = None,
    quick: Annotated[
        bool, Option("--quick", help="Leave out the checks of size and the soak: a partial run.")
    ] = False,
    thorough: Annotated[
        bool,
        Option("--thorough", help="For a real chip: a 128k context, real layers, a long soak."),
    ] = False,
    exitfirst: Annotated[
        bool, Option("--exitfirst", "-x", help="Stop at the first failure.")
    ] = False,
    check_timeout: Annotated[
        float, Option(min=1, max=1e6, help="Seconds without progress until a check has hung.")
    ] = DEFAULT_TIMEOUT,
    time_limit: Annotated[
        float | None, Option(min=1, help="Seconds until the run is cut short.")
    ] = None,
    report: Annotated[Path | None, Option(help="Write the report as JSON.")] = None,
    junit: Annotated[Path | None, Option(help="Write it as JUnit XML.")] = None,
    html: Annotated[Path | None, Option(help="Write it as an HTML page.")] = None,
    support_file: Annotated[
        Path | None,
        Option(help="Write the file to send us here. A run on a chip writes one by default."),
    ] = None,
    write_checkpoints: Annotated[
        Path | None, Option(help="Only write tiny checkpoints into this folder, for --url.")
    ] = None,
) -> None:
    """Check a backend against the contract, or a server from outside."""
    from conformance_tests.reports import junit as junit_xml
    from conformance_tests.reports import page, terminal
    from conformance_tests.supervisor import run_suite

    if [backend, url, write_checkpoints].count(None) != 2:
        raise ConfigError("give either --backend or --url, or only --write-checkpoints")
    if url is not None and (emulate or device or tensor_parallel_size > 1):
        raise ConfigError("--emulate, --device and --tensor-parallel-size are not for --url")
    if url is not None and (time_limit or quick or thorough):
        raise ConfigError("--time-limit, --quick and --thorough are not for --url")
    if quick and thorough:
        raise ConfigError("give either --quick or --thorough")
    if support_file and backend is None:
        raise ConfigError("--support-file needs --backend")
    check_writable(report, junit, html, support_file)
    settings = Settings(
        dtypes=tuple(dtype or ()),
        emulate=emulate,
        device=device,
        ranks=tensor_parallel_size,
        block_size=block_size,
        model=model,
        checks=tuple(check or ()),
        quick=quick,
        thorough=thorough,
        exitfirst=exitfirst,
        timeout=check_timeout,
        time_limit=time_limit,
    )

    if write_checkpoints:
        if settings != Settings() or report or junit or html:
            raise ConfigError("--write-checkpoints takes no other option")
        return _write_checkpoints(write_checkpoints)

    def save_json(result: Report) -> None:
        if report and (report.is_file() or not report.exists()):  # A pipe takes only the last.
            write_text(report, result.to_json())

    with progress_bar("Checking") as update:
        if backend is None:
            from conformance_tests.server.running import check_server

            result = check_server(url or "", api_key, settings, update)
        else:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # As for Ctrl-C.
            result = run_suite(backend, settings, update, save_json)
    for target, text in (
        (report, result.to_json()),
        (junit, junit_xml.to_junit(result)),
        (html, page.to_html([result])),
    ):
        if target:
            write_text(target, text)
    terminal.show(result, console())
    if backend is not None:
        _write_support_file(support_file, result, settings)
    raise typer.Exit(0 if result.passed else 1)


def _write_support_file(path: Path | None, result: Report, settings: Settings) -> None:
    from fd_backends.cli import support_file

    if path := path or support_file.default_path(result):
        print(
            harmless(f"Timing the ops, and writing {path}: please send us that file."), flush=True
        )
        support_file.write(path, result, settings)


def _write_checkpoints(folder: Path) -> None:
    from conformance_tests.server.checkpoints import serving_guide, write_for_servers

    write_for_servers(folder)
    print(harmless(serving_guide(folder)), end="")


def report(
    files: Annotated[list[Path], Argument(help="Reports written by `conform --report`.")],
    html: Annotated[Path | None, Option(help="Write them side by side as an HTML page.")] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print a support table.")] = False,
) -> None:
    """Show stored conformance reports."""
    from conformance_tests.reports import page, terminal
    from conformance_tests.reports.markdown import to_markdown

    reports = [read_report(file) for file in files]
    if html:
        write_text(html, page.to_html(reports))
    if markdown:
        print(harmless(to_markdown(reports)), end="")
    if not (html or markdown):
        for one in reports:
            terminal.show(one, console())
