"""Answering a file of JSON lines in order: on one engine, or on Ray."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Final, TextIO

import typer

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.jobs.input_file import STANDARD_STREAM, Line, open_input
from fd_backends.cli.jobs.output_file import Notes, OutputFile, failure_of, row_start
from fd_backends.cli.jobs.task import Task
from fd_backends.cli.model_version import ModelVersion
from fd_backends.cli.terminal import report, write_json
from fd_backends.contract import EngineError, InvalidRequestError
from fd_backends.engine import Engine
from fd_backends.engine.entrypoints.keywords import keywords_of
from fd_backends.support.progress import progress_bar
from fd_backends.support.text_files import check_writable

_LINES_PER_BATCH: Final = 256
_BYTES_PER_BATCH: Final = 16 << 20
_INTERRUPTED: Final = 130  # The status that a shell gives a command which Ctrl-C has ended.
_SCHEDULING_OPTIONS: Final = (
    "device", "num_threads", "max_num_seqs", "max_num_batched_tokens", "block_size", "num_blocks",
    "gpu_memory_utilization", "kv_cache_memory_bytes", "enable_prefix_caching", "async_scheduling",
    "enforce_eager", "speculative_config", "num_state_slots",
)  # fmt: skip
"""The options that a resumed job may change, as it must if the first run ran out of memory."""
_REVISIONS: Final = ("revision", "tokenizer_revision")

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
    folders = [Path(name).resolve() for name in ("/dev", "/dev/fd")]
    is_stream = path == STANDARD_STREAM or path.parent.resolve() in folders
    return not is_stream and (path.is_file() or not path.exists())


def run_job(
    load: Load, make_task: Callable[[int], Task], source: Path, target: Path | None, resume: bool
) -> None:
    """Write one row for each line that is not blank. `make_task` gets the job's seed.

    The command's status is 1 if any line has failed.
    """
    if target and target.exists() and source != STANDARD_STREAM and target.samefile(source):
        raise InvalidRequestError("--output", "is the input file")
    regular = target if target and _is_regular(target) else None
    check_writable(regular)
    out = sys.stdout  # Taken now, because it points at standard error for as long as Ray runs.
    with contextlib.ExitStack() as stack:
        given = stack.enter_context(open_input(source))
        file = stack.enter_context(contextlib.closing(OutputFile(regular))) if regular else None
        seed = random.getrandbits(64) if load.options.seed is None else load.options.seed
        settings = _settings(load, make_task(0))  # As given, before the revisions are pinned.
        version = ModelVersion(load)
        notes = Notes(seed, settings, version.fingerprints() if file else {})
        if file and (earlier := file.earlier_notes()) and resume:
            notes = _resumed(earlier, notes)
        task, progress = make_task(notes.seed), _Progress(given.num_lines)
        if file and resume:
            file.count_answered(task, given.lines())
            progress.done, progress.failures = file.num_rows, file.num_failures
            report(f"{progress} are done already")
        lines = itertools.islice(given.lines(), progress.done, None)
        try:
            answered = (
                _answers(stack, load, version, task, lines) if progress.has_more else iter(())
            )
            first = [*itertools.islice(answered, 1)]  # A wrong model must move no earlier output.
            if file:
                out = stack.enter_context(file.writing(notes, progress.total))
            elif target and target != STANDARD_STREAM:
                out = stack.enter_context(target.open("a", -1, "utf-8", "backslashreplace"))
            _write(task, itertools.chain(first, answered), out, progress)
        except KeyboardInterrupt:
            advice = "; add --resume to the same command to carry on" * bool(file and progress.done)
            report(f"interrupted after {progress}{advice}")
            raise typer.Exit(_INTERRUPTED) from None
        if progress.done != progress.total:
            raise EngineError(f"the job ended after {progress}; its input may have changed")
    if progress.failures:
        raise typer.Exit(1)


def _settings(load: Load, task: Task) -> dict[str, str]:
    chosen = {
        name: value
        for name, value in keywords_of(load.options).items()
        if name not in _SCHEDULING_OPTIONS
    }
    chosen |= {"the task": type(task).__name__, "model": load.model} | task.settings()
    return {name: ascii(value) for name, value in chosen.items()}


def _resumed(earlier: Notes, now: Notes) -> Notes:
    """Return the notes with which a job carries on. Refuses to join the rows of two jobs."""
    compared = now.settings
    if earlier.fingerprints:  # They hold the commits, by whatever names those were asked for.
        compared = {name: value for name, value in compared.items() if name not in _REVISIONS}
    earlier.check_same_job(dataclasses.replace(now, settings=compared))
    if not earlier.fingerprints:
        report("warning: an older release began this job, and did not record the model's version")
    return dataclasses.replace(now, seed=earlier.seed)


def _answers(
    stack: contextlib.ExitStack,
    load: Load,
    version: ModelVersion,
    task: Task,
    lines: Iterator[Line],
) -> Iterator[Line]:
    if not load.uses_ray:
        engine = stack.enter_context(load()).engine
        version.check_unchanged()
        return task.answer(engine, lines)
    from fd_backends.cluster.batches import map_batches

    work = partial(_answer_batch, task)
    answered = map_batches(stack.enter_context(load.on_ray()), work, _batches(lines))
    return _of_one_version(answered, version)


def _batches(lines: Iterable[Line]) -> Iterator[list[Line]]:
    batch, held = [], 0
    for line in lines:
        batch.append(line)
        held += line.num_bytes
        if len(batch) == _LINES_PER_BATCH or held >= _BYTES_PER_BATCH:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _answer_batch(task: Task, engine: Engine, batch: list[Line]) -> list[list[Line]]:
    return [[*task.answer(engine, batch)]]


def _of_one_version(batches: Iterable[list[Line]], version: ModelVersion) -> Iterator[Line]:
    """Ray may start a worker at any time, which then loads whatever the folder holds."""
    for batch in batches:
        version.check_unchanged()
        yield from batch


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
