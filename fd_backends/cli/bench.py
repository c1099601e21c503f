"""`fd-backends bench`."""

from __future__ import annotations

import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Final

from typer import Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.terminal import console, write_json
from fd_backends.cli.workloads import decode_rate, prefill_rate
from fd_backends.contract import ConfigError
from fd_backends.support.progress import progress_bar
from fd_backends.support.safe_output import harmless
from fd_backends.support.text_files import check_writable, write_text

_NEW_TOKENS: Final = 64


def bench(
    load: Load,
    sequences: Annotated[int, Option(min=1, help="The size of the decoding batch.")] = 16,
    context: Annotated[int, Option(min=1, help="Prompt tokens before decoding.")] = 128,
    new_tokens: Annotated[int, Option(min=1, help="Tokens to decode.")] = _NEW_TOKENS,
    prefill: Annotated[int, Option(min=2, help="Prompt tokens to prefill and to score.")] = 512,
    rounds: Annotated[
        int, Option(min=1, help="Measurements of each workload, after one to warm up.")
    ] = 5,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    ops: Annotated[
        bool, Option("--ops", help="Time each op, beside the portable one and the device's limits.")
    ] = False,
    report: Annotated[Path | None, Option(help="With --ops: write the figures as JSON.")] = None,
    html: Annotated[Path | None, Option(help="With --ops: write a page with rooflines.")] = None,
    trace: Annotated[Path | None, Option(help="With --ops: write a trace for Perfetto.")] = None,
) -> None:
    """Measure a backend's decode, prefill and scoring rates, or the speed of each of its ops."""
    if not ops:
        if report or html or trace:
            raise ConfigError("--report, --html and --trace need --ops")
        _bench_rates(load, sequences, context, new_tokens, prefill, rounds, as_json)
        return
    if new_tokens != _NEW_TOKENS:
        raise ConfigError("--ops times single steps, so --new-tokens is not for it; use --context")
    check_writable(report, html, trace)

    from fd_backends.workbench import page, terminal
    from fd_backends.workbench.comparing import profile_ops
    from fd_backends.workbench.steps import Workload
    from fd_backends.workbench.trace import to_trace

    workload = Workload(sequences=sequences, context=context, prefill=prefill)
    with progress_bar("Measuring") as update:
        profile, spans = profile_ops(load.model, load.options, workload, rounds, update)
    if report:
        write_text(report, json.dumps(profile.as_json(), indent=1) + "\n")
    if html:
        write_text(html, page.to_html(profile))
    if trace:
        write_text(trace, to_trace(profile.title, spans))
    if as_json:
        write_json(profile.as_json())
    else:
        terminal.show(profile, console())


def _bench_rates(
    load: Load,
    sequences: int,
    context: int,
    new_tokens: int,
    prefill: int,
    rounds: int,
    as_json: bool,
) -> None:
    from rich.table import Table

    with load() as llm, progress_bar("Measuring") as update:
        workloads: dict[str, Callable[[], float]] = {
            "Decode, 1 sequence": lambda: decode_rate(llm, 1, context, new_tokens),
            f"Decode, {sequences} sequences": lambda: decode_rate(
                llm, sequences, context, new_tokens
            ),
            f"Prefill, {prefill} tokens": lambda: prefill_rate(llm, prefill),
            f"Prompt logprobs, {prefill} tokens": lambda: prefill_rate(llm, prefill, scored=True),
        }
        rates: dict[str, list[float]] = {name: [] for name in workloads}
        schedule = [*workloads] * (rounds + 1)
        for done, name in enumerate(schedule):
            update(done, len(schedule))
            rates[name].append(workloads[name]())
    options, device = llm.engine.options, llm.engine.device_name
    results = {
        name: {"median": statistics.median(all_[1:]), "min": min(all_[1:]), "max": max(all_[1:])}
        for name, all_ in rates.items()
    }
    if as_json:
        write_json(
            {
                "backend": options.backend,
                "device": device,
                "dtype": options.dtype,
                "tokens_per_second": results,
            }
        )
        return
    table = Table(
        "Tokens per second",
        "Median",
        "Least",
        "Most",
        title=harmless(f"{options.backend} ({device}), {options.dtype}"),
    )
    for name, figures in results.items():
        table.add_row(name, *(f"{figure:,.1f}" for figure in figures.values()))
    console().print(table)
