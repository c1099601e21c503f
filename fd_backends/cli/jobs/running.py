"""Answering a file of JSON lines in order: on one engine, or on Ray."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Final, TextIO

import typer

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.jobs.input_file import STANDARD_STREAM, Line, open_input
from fd_backends.cli.jobs.output_file import OutputFile, failure_of, row_start
from fd_backends.cli.jobs.task import Task
from fd_backends.cli.terminal import report, write_json
from fd_backends.contract import InvalidRequestError
from fd_backends.engine.keywords import keywords_of
from fd_backends.support.progress import progress_bar
from fd_backends.support.text_files import check_writable

_LINES_PER_BATCH: Final = 256
_INTERRUPTED: Final = 130  # The status that a shell gives a command which Ctrl-C has ended.
_SCHEDULING_OPTIONS: Final = (
    "device", "num_threads", "max_num_seqs", "max_num_batched_tokens", "block_size", "num_blocks",
    "gpu_memory_utilization", "enable_prefix_caching", "async_scheduling", "enforce_eager",
    "speculative_config",
)  # fmt: skip
"""The options that a resumed job may change, as it must if the first run ran out of memory."""

OutputFlag = Annotated[
    Path | None,
    typer.Option("--output", help="Where --input's results go; by default, standard output."),
]
ResumeFlag = Annotated[
    bool, typer.Option("--resume", help="Carry on with an --output that was interrupted.")
]


def check_job_flags(source: Path | None, target: Path | None, resume: bool) -> None:
    """Refuse the flags of a job where there is none."""
    if target is not None and source is None:
        raise InvalidRequestError("--output", "needs --input")
    if resume and not (target and _is_regular(target)):
        raise InvalidRequestError("--resume", "needs a file as --output")


def _is_regular(path: Path) -> bool:
    """Whether it is a file, or will be one. `/dev/stdout` may lead to one that a shell holds."""
    is_stream = path == STANDARD_STREAM or path.absolute().parent in map(Path, ("/dev", "/dev/fd"))
    return not is_stream and (path.is_file() or not path.exists())


def run_job(
    load: Load, make_task: Callable[[int], Task], source: Path, target: Path | None, resume: bool
) -> None:
    """Write one row for each line that is not blank. `make_task` gets the job's seed.

    The command's status is 1 if any line has failed.
    """
    if target and target.exists() and source != STANDARD_STREAM and target.samefile(source):
        raise InvalidRequestError("--output", "is the input file")
    file = OutputFile(target) if target and _is_regular(target) else None
    check_writable(target if file else None)
    settings = _settings(load, make_task(0))
    seed = file.earlier_seed(settings) if file and resume else None
    if seed is None:
        seed = random.getrandbits(64) if load.options.seed is None else load.options.seed
    out = sys.stdout  # Taken now, because it points at standard error for as long as Ray runs.
    with contextlib.ExitStack() as stack:
        given, task = stack.enter_context(open_input(source)), make_task(seed)
        lines, progress = given.lines(), _Progress(given.num_lines)
        if file and resume:
            file.skip_answered(task, lines)
            progress.done, progress.failures = file.num_rows, file.num_failures
            report(f"{progress} are done already")
        try:
            answered = _answers(stack, load, task, lines) if progress.has_more else iter(())
            first = [*itertools.islice(answered, 1)]  # A wrong model must move no earlier output.
            if file:
                out = stack.enter_context(file.writing(seed, settings))
            elif target and target != STANDARD_STREAM:
                out = stack.enter_context(target.open("w", -1, "utf-8", "backslashreplace"))
            _write(task, itertools.chain(first, answered), out, progress)
        except KeyboardInterrupt:
            advice = "; add --resume to the same command to carry on" * bool(file and progress.done)
            report(f"interrupted after {progress}{advice}")
            raise typer.Exit(_INTERRUPTED) from None
    if progress.failures:
        raise typer.Exit(1)


def _settings(load: Load, task: Task) -> dict[str, str]:
    options = keywords_of(load.options)
    chosen = {name: value for name, value in options.items() if name not in _SCHEDULING_OPTIONS}
    chosen |= {"the task": type(task).__name__, "model": load.model} | task.settings()
    return {name: ascii(value) for name, value in chosen.items()}


def _answers(
    stack: contextlib.ExitStack, load: Load, task: Task, lines: Iterator[Line]
) -> Iterator[Line]:
    if not load.uses_ray:
        return task.answer(stack.enter_context(load()).engine, lines)
    from fd_backends.cluster.batches import map_batches

    batches = iter(lambda: [*itertools.islice(lines, _LINES_PER_BATCH)], [])
    return map_batches(stack.enter_context(load.on_ray()), task.answer, batches)


class _Progress:
    """Counts the lines that have a row."""

    def __init__(self, total: int) -> None:
        self.total, self.done, self.failures = total, 0, 0

    @property
    def has_more(self) -> bool:
        """Whether any line is left."""
        return self.done < self.total

    def __str__(self) -> str:
        return f"{self.done:,} of {self.total:,} lines"


def _write(task: Task, lines: Iterable[Line], out: TextIO, progress: _Progress) -> None:
    warned: set[str] = set()
    with progress_bar("Lines", shown=not out.isatty()) as update:
        for line in lines:
            write_json(row_start(task, line) | (result := line.result or {}), out)
            progress.done += 1
            update(progress.done, progress.total)
            if keys := [key for key in task.lost_keys(line) if key not in warned]:
                warned.update(keys)
                names = ", ".join(map(repr, keys))
                report(f"warning: results replace the input's {names}, first in line {line.number}")
            if failure := failure_of(result):
                progress.failures += 1
                report(f"line {line.number}: {failure}")
