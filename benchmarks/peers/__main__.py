"""The `cpu` backend beside OpenVINO GenAI, llama.cpp and transformers.

`python -m benchmarks.peers` measures the README's headline. docs/performance.md has the method.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection
from importlib import metadata
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.peers.comparison import Comparison, describe
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.results import Figures, SpeedResults, processor_name
from benchmarks.peers.suites import HEADLINE, SUITES
from benchmarks.peers.trials import best_settings
from benchmarks.peers.workloads import MAX_ROUNDS, PASSES, describe_method
from fd_backends.ops import usable_cpus


def _known(names: list[str], known: Collection[str]) -> list[str]:
    if unknown := [name for name in names if name not in known]:
        raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return [*dict.fromkeys(names)]


def _listed(flag: str, usual: Collection[str], known: Collection[str]) -> list[str]:
    return _known(flag.split(",") if flag else [*usual], known)


def main(
    model: Annotated[str, typer.Argument(help=f"One of {', '.join(SUITES)}.")] = HEADLINE,
    contenders: Annotated[str, typer.Option(help=f"Some of {','.join(CONTENDERS)}.")] = "",
    workloads: Annotated[str, typer.Option(help=f"Some of {','.join(PASSES)}.")] = "",
    short_only: Annotated[str, typer.Option(help="Contenders that skip the long prompts.")] = "",
    rounds: Annotated[int, typer.Option(min=1, max=MAX_ROUNDS)] = 5,
    prefill_seconds: Annotated[
        float | None, typer.Option(min=0, help="An engine repeats a prefill only within this time.")
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Keep only so many.")] = None,
    prepare: Annotated[bool, typer.Option(help="Only convert models and try settings.")] = False,
    output: Annotated[Path | None, typer.Option(help="Save the results in this JSON file.")] = None,
) -> None:
    """Time the engines in turns. Print and save the results after each workload."""
    suite = SUITES[_known([model], SUITES)[0]]
    measured = dataclasses.replace(suite.model, layers=layers) if layers else suite.model
    chosen = [CONTENDERS[name] for name in _listed(contenders, suite.contenders, CONTENDERS)]
    passes = [PASSES[name] for name in _listed(workloads, suite.passes, PASSES)]
    skipped = {(CONTENDERS[name], PASSES["long"]) for name in _listed(short_only, (), CONTENDERS)}
    threads, names = usable_cpus(), {one.name for one in chosen}
    if prefill_seconds is None:
        prefill_seconds = suite.prefill_seconds
    results = SpeedResults(
        model=measured.title,
        processor=processor_name(),
        threads=threads,
        versions={one.package: metadata.version(one.package) for one in chosen},
        method=describe_method(rounds, prefill_seconds),
        contenders={
            one.name: Figures(rivals=[name for name in one.rivals if name in names])
            for one in chosen
        },
    )
    settings = {
        pass_: {
            one: best_settings(one, measured, pass_, threads)
            for one in chosen
            if one.runs(pass_) and (one, pass_) not in skipped
        }
        for pass_ in passes
    }
    for one in chosen:
        one.files(measured)
    if prepare:
        return
    for bits in dict.fromkeys(one.bits for one in chosen):  # All at once need too much memory.
        with Comparison(measured, results, rounds, prefill_seconds) as comparison:
            for pass_, best in settings.items():
                group = {one: own for one, own in best.items() if one.bits == bits}
                comparison.run(pass_, group)
                for workload in pass_.workloads:
                    print(describe(results, [one.name for one in group], workload), flush=True)
                if output:
                    results.write(output)
    for name, own in results.contenders.items():
        peak = f", peak {own.peak_megabytes:,} MB" if own.peak_megabytes else ""
        print(
            f"{name}: {(own.weight_bytes or 0) / 1e6:,.0f} MB, loads in {own.load_seconds} s{peak}"
        )


if __name__ == "__main__":
    typer.run(main)
