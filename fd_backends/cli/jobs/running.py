"""Answering a file of JSON lines in order: on one engine, a window at a time, or on Ray."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Final, TextIO

from typer import Option

from fd_backends.cli.engine_flags import Load
from fd_backends.cli.terminal import report, write_json
from fd_backends.contract import InvalidRequestError
from fd_backends.engine import Engine, Request, RequestOutput
from fd_backends.support import checks
from fd_backends.support.progress import progress_bar

_LONGEST_LINE: Final = 16 << 20
_LINES_PER_BATCH: Final = 256

OutputFlag = Annotated[
    Path | None,
    Option("--output", help="Where --input's results go; by default, standard output."),
]


@dataclass(slots=True)
class Line:
    """One line of the input file, with its parsed fields and, once it has run, its result."""

    number: int
    place: int
    """How many lines before it are not blank."""
    end: int
    """How many characters of the file reach up to here."""
    text: str
    fields: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None


class Task(ABC):
    """Says how a command turns each line into a request, and each output into a result."""

    prompt_keys: tuple[str, ...] = ("text", "prompt", "prompt_token_ids")
    result_keys: tuple[str, ...]

    @abstractmethod
    def prepare(self, engine: Engine, key: str, prompt: Any, line: Line) -> Request:
        """Make the request for a line, whose `prompt` is of the kind that `key` names."""

    @abstractmethod
    def summarize(self, result: RequestOutput) -> dict[str, Any]:
        """Return the fields that a finished request adds to its line."""

    def answer(self, engine: Engine, lines: Iterable[Line]) -> Iterator[Line]:
        """Run lines on an engine, several at a time, and yield them in order with their results."""
        window: deque[Line] = deque()
        running: dict[str, Line] = {}
        unread, most = iter(lines), 4 * (engine.options.max_num_seqs or 1)
        while True:
            for line in itertools.islice(unread, most - len(window)):
                window.append(line)
                self._submit(engine, running, line)
            if not window:
                return
            for output in engine.step():
                error = output.outputs[0].error
                line = running.pop(output.request_id)
                line.result = {"error": error} if error else self.summarize(output)
            while window and window[0].result is not None:
                yield window.popleft()

    def _submit(self, engine: Engine, running: dict[str, Line], line: Line) -> None:
        text, line.text = line.text, ""
        try:
            line.fields = _parse(text)
            if len(keys := [key for key in self.prompt_keys if key in line.fields]) != 1:
                raise ValueError(f"it needs exactly one of the keys {', '.join(self.prompt_keys)}")
            key = keys[0].replace("text", "prompt")
            request = self.prepare(engine, key, line.fields[keys[0]], line)
        except ValueError as error:
            line.result = {"error": str(error)}
        else:
            engine.add(request)
            running[request.request_id] = line


def answer_file(load: Load, task: Task, source: Path, target: Path | None) -> int:
    """Run a task over a file of JSON lines, and return how many of them failed.

    One JSON object is written for each line that is not blank.
    """
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(source.open(encoding="utf-8-sig", errors="surrogateescape"))
        if target and target.exists() and target.samefile(source):
            raise InvalidRequestError("--output", "is the input file")
        lines, out = _lines(file), sys.stdout
        if load.uses_ray:
            from fd_backends.cluster.batches import map_batches

            workers = stack.enter_context(load.on_ray())
            batches = iter(lambda: [*itertools.islice(lines, _LINES_PER_BATCH)], [])
            answered = map_batches(workers, task.answer, batches)
        else:
            answered = task.answer(stack.enter_context(load()).engine, lines)
        first = [*itertools.islice(answered, 1)]  # A wrong model must cost no earlier results.
        if target:
            out = stack.enter_context(target.open("w", encoding="utf-8", errors="backslashreplace"))
        return _write(task, itertools.chain(first, answered), out, source.stat().st_size or None)


def _write(task: Task, lines: Iterable[Line], out: TextIO, size: int | None) -> int:
    failures, replaced = 0, ("error", *task.result_keys)
    with progress_bar("Lines", shown=not out.isatty()) as update:
        for line in lines:
            kept = {key: value for key, value in line.fields.items() if key not in replaced}
            write_json({**kept, "line": line.number, **(result := line.result or {})}, out)
            update(line.end, size)
            if "error" in result:
                failures += 1
                report(f"line {line.number}: {result['error']}")
    return failures


def _lines(source: TextIO) -> Iterator[Line]:
    end, places = 0, itertools.count()
    for number, text in enumerate(iter(lambda: source.readline(_LONGEST_LINE + 1), ""), start=1):
        end, rest = end + len(text), text
        while rest and not rest.endswith("\n"):
            rest = source.readline(_LONGEST_LINE)
        if text.strip():
            yield Line(number, next(places), end, text)


def _parse(text: str) -> dict[str, Any]:
    if len(text) > _LONGEST_LINE:
        raise ValueError(f"it is longer than {_LONGEST_LINE:,} characters")
    try:
        record = json.loads(text.encode())
    except UnicodeError:
        raise ValueError("it is not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON: {error.msg}: column {error.pos + 1}") from None
    except RecursionError:
        raise ValueError(f"it is nested deeper than {checks.MAX_NESTING} levels") from None
    checks.nesting("the line", record)
    if not isinstance(record, dict):
        return {"text" if isinstance(record, str) else "prompt_token_ids": record}
    return record
