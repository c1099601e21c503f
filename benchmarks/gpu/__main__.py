"""Checks and measures the `gpu` backend in stages, and writes the results into a folder."""

from __future__ import annotations

import argparse
import math
import signal
import sys
import time
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Final

from benchmarks.gpu import stages
from benchmarks.gpu.results import Results
from benchmarks.gpu.stages import STAGES, Stage, StageRunner
from benchmarks.gpu.summary import to_markdown
from conformance_tests.reports.format import read_report
from fd_backends.contract import ConfigError, FDBackendsError
from fd_backends.plugins import discover
from fd_backends.plugins.selection import choose_backend

_DONE: Final = ("passed", "skipped")
_MIN_SECONDS: Final = 15  # With less time left, a stage would hardly get past its imports.


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number of seconds")
    return float(text)


def _parser() -> argparse.ArgumentParser:
    listing = (f"  {stage.name:<15}{stage.seconds:>4} s  {stage.about}" for stage in STAGES)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog="\n".join(
            ["stages, with their deadlines (`suite` and `peers` name several):", *listing]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("folder", type=Path, help="where the results go; a later run adds to them")
    add("--model", help="a real checkpoint for the suite to check as well")
    add("--seconds", type=_seconds, default=470, help="when the whole run stops (470)")
    add("--stage", action="append", default=[], help="run only this stage; may be repeated")
    add("--stage-seconds", type=_seconds, help="the deadline of each stage, in place of its own")
    add("--resume", action="store_true", help="leave out stages that have passed in this folder")
    add("--emulate", action="store_true", help="rehearse with tiny shapes and no GPU")
    return parser


def _prepare(arguments: argparse.Namespace, chosen: Sequence[Stage]) -> StageRunner:
    """Check the arguments and the device, and open the results."""
    if arguments.model and arguments.emulate:
        raise ConfigError("--model cannot be used with --emulate: a real model would take hours")
    if arguments.model and not any(stage.group == "suite" for stage in chosen):
        raise ConfigError("--model is for the suite stages, and none of them is left to run")
    report = arguments.folder / "gpu.json"
    if arguments.emulate and report.exists() and not read_report(report).emulated:
        raise ConfigError(f"{report} is from a real GPU; rehearse in another folder")
    backend, found = choose_backend(discover(), "gpu", emulate=arguments.emulate)
    versions = {name: metadata.version(name) for name in ("torch", "triton", "xgrammar")}
    results = Results(arguments.folder)
    results.begin({"emulated": arguments.emulate, "device": found.devices[0], **versions})
    return StageRunner(
        results=results,
        emulate=arguments.emulate,
        dtypes=backend.capabilities.dtypes,
        model=arguments.model,
    )


def run_stages(
    runner: StageRunner, chosen: Sequence[Stage], deadline: float, stage_seconds: float | None
) -> list[Stage]:
    """Run stages in turn until the deadline, and return those that did not pass in this run."""
    left, mark = list(chosen), " (emulated)" * runner.emulate
    try:
        for stage in chosen:
            if (start := time.monotonic()) > deadline - _MIN_SECONDS:
                break
            print(f"== {stage.name}{mark}: {stage.about}", flush=True)
            runner.results.set_outcome(stage.name, "unfinished")
            outcome, note = runner.run(
                stage, min(deadline, start + (stage_seconds or stage.seconds))
            )
            runner.results.set_outcome(stage.name, outcome, note, round(time.monotonic() - start))
            print(f"== {stage.name}{mark}: {outcome}", flush=True)
            if outcome in _DONE:
                left.remove(stage)
    except KeyboardInterrupt:
        print("Stopped. The results so far are kept.", flush=True)
    return left


def main() -> int:
    """Run the chosen stages, print their results, and return the exit status."""
    parser, start = _parser(), time.monotonic()
    arguments = parser.parse_args()
    for number in (signal.SIGTERM, signal.SIGHUP):  # As for Ctrl-C, the stage's processes end.
        if signal.getsignal(number) != signal.SIG_IGN:  # nohup asks for SIGHUP to be ignored.
            signal.signal(number, signal.default_int_handler)
    try:
        chosen = stages.choose(arguments.stage)
        if arguments.resume:
            chosen = [s for s in chosen if Results(arguments.folder).outcome(s.name)[0] != "passed"]
        runner = _prepare(arguments, chosen)
        left = run_stages(runner, chosen, start + arguments.seconds, arguments.stage_seconds)
    except (FDBackendsError, OSError) as error:
        parser.exit(1, f"{error}\n")
    print(f"\n{to_markdown(runner.results.read())}")
    if left:
        print("To run the stages that have not passed:", *(f"--stage {s.name}" for s in left))
    return int(any(stage.group != "peers" for stage in left))  # A peer never fails the run.


if __name__ == "__main__":
    sys.exit(main())
