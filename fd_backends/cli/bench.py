"""`fd-backends bench`."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from typing import Annotated

from typer import Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.terminal import console, write_json
from fd_backends.cli.workloads import decode_rate, prefill_rate
from fd_backends.contract.spelling import harmless
from fd_backends.engine.progress import progress_bar


def bench(
    load: Load,
    sequences: Annotated[int, Option(min=2, help="The size of the decoding batch.")] = 16,
    context: Annotated[int, Option(min=1, help="Prompt tokens before decoding.")] = 128,
    new_tokens: Annotated[int, Option(min=1, help="Tokens to decode.")] = 64,
    prefill: Annotated[int, Option(min=2, help="Prompt tokens to prefill and to score.")] = 512,
    rounds: Annotated[
        int, Option(min=1, help="Measurements of each workload, after one to warm up.")
    ] = 5,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Measure a backend's decode, prefill and scoring rates."""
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
