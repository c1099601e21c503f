"""A job's output file, which is never overwritten, and from which the job can be resumed.

While a job is unfinished, `OUTPUT.resume` beside it records the job's seed and its settings.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from fd_backends.cli.jobs.input_file import Line
from fd_backends.cli.jobs.task import Task
from fd_backends.cli.terminal import json_text, report
from fd_backends.contract import InvalidRequestError


def row_start(task: Task, line: Line) -> dict[str, Any]:
    """What a line's row holds before its result."""
    return {**task.copied_fields(line), "line": line.number}


def failure_of(row: dict[str, Any]) -> str | None:
    """Why a row's line has failed, if it has. A batch line's error is an object."""
    error = row.get("error")
    return error["message"] if isinstance(error, dict) else error


class OutputFile:
    """A regular file that a job writes its rows to."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve() if path.is_symlink() else path
        self._notes = _notes_of(self._path)
        self._kept_bytes: int | None = None
        """The length of the whole rows that an earlier run has left, if it is being resumed."""
        self.num_rows = self.num_failures = 0

    def earlier_seed(self, settings: dict[str, str]) -> int | None:
        """The seed of the interrupted run. Refuses settings other than that run's."""
        if not (self._notes.exists() and self._path.exists()):
            return None
        try:
            notes = json.loads(self._notes.read_bytes())
            earlier, seed = dict(notes["settings"]), int(notes["seed"])
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidRequestError("--resume", f"cannot read {self._notes}: {error!r}") from None
        for name, value in settings.items():
            if earlier.get(name, value) != value:
                change = f"was {earlier[name]}, and is now {value}"
                raise InvalidRequestError(
                    "--resume", f"{name} {change if len(change) < 160 else 'has changed'}"
                )
        return seed

    def skip_answered(self, task: Task, lines: Iterator[Line]) -> None:
        """Take from `lines` those that have a whole row. Refuses the rows of another input."""
        self._kept_bytes = 0
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for row in file:
                if not row.endswith(b"\n") and row.startswith(b"{"):  # The run ended inside it.
                    break
                if (answered := _row_of(task, next(lines, None), row)) is None:
                    raise InvalidRequestError(
                        "--resume",
                        f"row {self.num_rows + 1} of {self._path} is not a result of this input; "
                        "leave --resume out to set that file aside",
                    )
                self._kept_bytes += len(row)
                self.num_rows += 1
                self.num_failures += bool(answered.get("error"))
        if self.num_rows and not self._notes.exists():
            report(
                f"warning: {self._path} is from a job that has finished, so its rows are kept "
                "whatever flags made them; leave --resume out to start again"
            )

    @contextlib.contextmanager
    def writing(self, seed: int, settings: dict[str, str]) -> Iterator[TextIO]:
        """Open the file for further rows. Its notes are removed if the block ends normally."""
        if self._kept_bytes is None and self._path.exists() and self._path.stat().st_size:
            self._set_aside()
        if not (self._kept_bytes and self._notes.exists()):
            self._notes.write_text(json.dumps({"seed": seed, "settings": settings}))
        with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.truncate(self._kept_bytes or 0)
            yield file
        self._notes.unlink(missing_ok=True)

    def _set_aside(self) -> None:
        names = (Path(f"{self._path}.{number}") for number in itertools.count(1))
        aside = next(name for name in names if not os.path.lexists(name))
        self._path.rename(aside)
        if self._notes.exists():
            self._notes.rename(_notes_of(aside))
        report(f"{self._path} exists, and is now {aside}; --resume would have carried on with it")


def _notes_of(path: Path) -> Path:
    return Path(f"{path}.resume")


def _row_of(task: Task, line: Line | None, row: bytes) -> dict[str, Any] | None:
    """Return the parsed row, if it is this line's."""
    if line is None:
        return None
    with contextlib.suppress(ValueError):  # A line that is no JSON has a row too.
        line.parse()
    start = json_text(row_start(task, line)).removesuffix("}") + ","
    with contextlib.suppress(ValueError):
        if row.startswith(start.encode(errors="backslashreplace")):
            parsed = dict(json.loads(row))
            return parsed if task.is_answer(line, parsed) else None
    return None
