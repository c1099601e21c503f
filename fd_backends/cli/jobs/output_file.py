"""A job's output file, which is never overwritten, and from which the job can be resumed.

While a job is unfinished, `OUTPUT.resume` beside it records its seed, its settings and the version
of its model. While a job runs, it holds a lock on the output.
"""

from __future__ import annotations

import contextlib
import dataclasses
import fcntl
import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Final, TextIO

from fd_backends.cli.jobs.input_file import Line
from fd_backends.cli.jobs.task import Task
from fd_backends.cli.terminal import json_text, report
from fd_backends.contract import InvalidRequestError
from fd_backends.support.text_files import read_text

_CHUNK_BYTES: Final = 1 << 20
_START_AGAIN: Final = "leave --resume out to set that file aside and start again"


def row_start(task: Task, line: Line) -> dict[str, Any]:
    """What a line's row holds before its result."""
    return {**task.copied_fields(line), "line": line.number}


def failure_of(row: dict[str, Any]) -> str | None:
    """Why a row's line has failed, if it has. A batch line's error is an object."""
    error = row.get("error")
    return error["message"] if isinstance(error, dict) else error


@dataclasses.dataclass(frozen=True, slots=True)
class Notes:
    """What a job's rows depend on, beside its input. `OUTPUT.resume` holds it."""

    seed: int
    settings: dict[str, str]
    fingerprints: dict[str, str]

    def check_same_job(self, now: Notes) -> None:
        """Refuse to carry on with other settings or another model."""
        for name, value in now.settings.items():
            if self.settings.get(name, value) != value:
                change = f"was {self.settings[name]}, and is now {value}"
                raise InvalidRequestError(
                    "--resume", f"{name} {change if len(change) < 160 else 'has changed'}"
                )
        for option in sorted(self.fingerprints and self.fingerprints | now.fingerprints):
            if (earlier := self.fingerprints.get(option, "")) == now.fingerprints.get(option):
                continue
            if earlier.startswith("commit"):
                cause = f"{option} was at {earlier}; give that revision"
            else:
                cause = f"the files of {option} have changed since the job began; restore them"
            raise InvalidRequestError("--resume", f"{cause}, or leave --resume out to start again")


class OutputFile:
    """A regular file that a job writes its rows to. Making one locks it, until it is closed."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve() if path.is_symlink() else path
        self._notes = _notes_of(self._path)
        self._kept_bytes: int | None = None
        """The length of the whole rows that an earlier run has left, if it is being resumed."""
        self.num_rows = self.num_failures = 0
        self._is_unused = not self._path.exists()
        self._file = _open_locked(self._path)

    def close(self) -> None:
        """Release the lock. A file that was made only to hold it is removed."""
        with self._file:
            if self._is_unused and _is_at(self._file, self._path) and not self._size():
                self._path.unlink()

    def _size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def earlier_notes(self) -> Notes | None:
        """The notes of the interrupted run that began this file, if there was one."""
        if not self._notes.exists():
            return None
        try:
            stored = json.loads(read_text(self._notes))
            notes = Notes(
                int(stored["seed"]), dict(stored["settings"]), dict(stored.get("fingerprints", {}))
            )
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InvalidRequestError(
                "--output", f"{self._notes} is in the way, and is not a job's notes; move it"
            ) from None
        return None if self._is_unused else notes

    def count_answered(self, task: Task, lines: Iterator[Line]) -> None:
        """Count the lines that have a whole row. Refuses the rows of another input."""
        self._kept_bytes, size = self._file.seek(0), self._size()
        while self._kept_bytes < size:
            if (line := next(lines, None)) is None:
                raise self._foreign_row()
            # The start is compared first, since a foreign file may be one huge line.
            start = _encoded_start(task, line)
            if not start.startswith(row := self._file.read(len(start))):
                raise self._foreign_row()
            row += self._file.readline()
            if not row.endswith(b"\n") and self._notes.exists():  # The run ended inside it.
                return
            if (answered := _parsed(row)) is None or not task.is_answer(line, answered):
                raise self._foreign_row()
            self._kept_bytes += len(row)
            self.num_rows += 1
            self.num_failures += bool(answered.get("error"))
        if self.num_rows and not self._notes.exists():
            if next(lines, None):
                raise InvalidRequestError(
                    "--resume",
                    f"without {self._notes}, nothing says which model and flags made "
                    f"{self._path}; give the further lines an output of their own, or "
                    f"{_START_AGAIN}",
                )
            report(
                f"{self._path} is from a job that has finished, so nothing is run with these "
                f"flags; {_START_AGAIN}"
            )

    def _foreign_row(self) -> InvalidRequestError:
        return InvalidRequestError(
            "--resume",
            f"row {self.num_rows + 1} of {self._path} is not a result of this input; "
            f"{_START_AGAIN}",
        )

    @contextlib.contextmanager
    def writing(self, notes: Notes, num_lines: int) -> Iterator[TextIO]:
        """Open the file for further rows. Its notes are removed once it has `num_lines` rows."""
        self._check(_is_at(self._file, self._path))
        if self._kept_bytes is None and self._size():
            self._set_aside()
        if self.num_rows < num_lines:
            draft = Path(f"{self._notes}.{os.getpid()}.tmp")
            draft.write_text(json.dumps(dataclasses.asdict(notes)))
            draft.replace(self._notes)
        self._is_unused = False
        os.ftruncate(descriptor := self._file.fileno(), self._kept_bytes or 0)
        with open(descriptor, "a", -1, "utf-8", "backslashreplace", closefd=False) as file:
            yield file
        starts = range(0, self._size(), _CHUNK_BYTES)
        rows = sum(os.pread(descriptor, _CHUNK_BYTES, start).count(b"\n") for start in starts)
        self._check(_is_at(self._file, self._path) and rows == num_lines)
        self._notes.unlink(missing_ok=True)

    def _check(self, is_intact: bool) -> None:
        if not is_intact:
            raise InvalidRequestError(
                "--output", f"another program has changed {self._path} while the job ran"
            )

    def _set_aside(self) -> None:
        names = (Path(f"{self._path}.{number}") for number in itertools.count(1))
        aside = next(
            name for name in names if not any(map(os.path.lexists, (name, _notes_of(name))))
        )
        if self._notes.exists():
            self._notes.rename(_notes_of(aside))
        self._path.rename(aside)
        report(f"{self._path} exists, and is now {aside}; --resume would have carried on with it")
        with self._file:
            self._file = _open_locked(self._path)
        self._check(not self._size())


def _notes_of(path: Path) -> Path:
    return Path(f"{path}.resume")


def _is_at(file: BinaryIO, path: Path) -> bool:
    return path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat())


def _open_locked(path: Path) -> BinaryIO:
    """Open a file to read and append. The lock ends with the process, however that ends."""
    with contextlib.ExitStack() as on_failure:
        file = on_failure.enter_context(path.open("a+b"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_ours = _is_at(file, path)  # Its last holder may have just set it aside.
        except BlockingIOError:
            is_ours = False
        except OSError as error:
            raise InvalidRequestError(
                "--output",
                f"cannot lock {path} against other jobs ({error.strerror}); "
                "write to another file system, or to standard output",
            ) from None
        if not is_ours:
            raise InvalidRequestError(
                "--output", f"another job is writing {path}; wait for it, or end it"
            )
        on_failure.pop_all()
    return file


def _encoded_start(task: Task, line: Line) -> bytes:
    with contextlib.suppress(ValueError):  # A line that is no JSON has a row too.
        line.parse()
    start = json_text(row_start(task, line)).removesuffix("}") + ","
    return start.encode(errors="backslashreplace")


def _parsed(row: bytes) -> dict[str, Any] | None:
    """Return a whole row's fields, or None for anything else."""
    with contextlib.suppress(ValueError, RecursionError):
        return dict(json.loads(row)) if row.endswith(b"\n") else None
    return None
