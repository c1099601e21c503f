"""Reading a job's lines, from a file or from standard input."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Final, TextIO

from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.support.text_files import refuse_utf_16

STANDARD_STREAM: Final = Path("-")
LONGEST_LINE: Final = 16 << 20
MAX_VALUES: Final = 2 << 20
"""The most keys and values in a line. Parsed, each takes far more memory than its text."""
_BYTES_PER_VALUE: Final = 100
_STRING: Final = re.compile(r'"[^"]*"')
_UNDECODED: Final = re.compile("[\udc80-\udcff]")  # What "surrogateescape" makes of a bad byte.


@dataclass(slots=True)
class Line:
    """One line of the input file, with its parsed fields and, once it has run, its result."""

    number: int
    place: int
    """How many lines before it are not blank."""
    text: str
    fields: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] | None = None
    num_bytes: int = field(init=False)
    """An estimate of the memory that it takes once it is parsed."""

    def __post_init__(self) -> None:
        self.num_bytes = sys.getsizeof(self.text) + _BYTES_PER_VALUE * _count_marks(self.text)

    def parse(self) -> None:
        """Turn its text into its fields. Raises `ValueError`."""
        text, self.text = self.text, ""
        _check_size(text)
        try:
            record = json.loads(text.removeprefix("\ufeff"))  # Joined files each bring a mark.
        except json.JSONDecodeError as error:
            raise ValueError(f"it is not JSON: {error.msg}: column {error.pos + 1}") from None
        except RecursionError:
            raise ValueError(f"it is nested deeper than {checks.MAX_NESTING} levels") from None
        checks.nesting("the line", record)
        if not isinstance(record, dict):
            record = {"text" if isinstance(record, str) else "prompt_token_ids": record}
        self.fields = record


def _count_marks(text: str) -> int:
    """In JSON, one of these marks stands before each key and each inner value."""
    return sum(map(text.count, "[{,:"))


def _check_size(text: str) -> None:
    if len(text) - text.endswith("\n") > LONGEST_LINE:
        raise ValueError(f"it is longer than {LONGEST_LINE:,} characters")
    if _count_marks(text) > MAX_VALUES:
        unescaped = text.replace("\\\\", "").replace('\\"', "")
        if _count_marks(_STRING.sub("", unescaped)) > MAX_VALUES:
            raise ValueError(f"it holds more than {MAX_VALUES:,} keys and values")


class InputFile:
    """A file of JSON lines. Making one reads it through, and refuses another kind of file."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._stamp = self._present_stamp()
        self.num_lines = self._count_lines(name)

    def _present_stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _read_line(self) -> str:
        text = self._file.readline(LONGEST_LINE + 1)
        if self._present_stamp() != self._stamp:
            raise InvalidRequestError(
                self._name, "has changed while the job read it; a job needs a finished file"
            )
        return text

    def _count_lines(self, name: str) -> int:
        first = last = ""
        count = 0
        for line in self.lines():
            first, last, count = first or line.text, line.text, count + 1
            if _UNDECODED.search(last):
                raise InvalidRequestError(
                    name, f"is not UTF-8 text (first in line {line.number}); save it as UTF-8"
                )
            if count == 1:
                refuse_utf_16(name, first)
        if first.lstrip().startswith("[") and _is_one_array(first, last, count):
            raise InvalidRequestError(
                name, "is one JSON array; write each item on a line, as `jq -c '.[]'` does"
            )
        return count

    def lines(self) -> Iterator[Line]:
        """Yield each line that is not blank, from the file's start. One too long is cut short."""
        self._file.seek(0)
        places = itertools.count()
        for number, text in enumerate(iter(self._read_line, ""), start=1):
            if text.strip() or len(text.removesuffix("\n")) > LONGEST_LINE:
                yield Line(number, next(places), text)
            rest = text
            while rest and not rest.endswith("\n"):
                rest = self._read_line()


def _is_one_array(first: str, last: str, count: int) -> bool:
    """A line may be a list of token ids, so a bracket at the start is not enough."""
    try:
        _check_size(first)
        items = json.loads(first)
    except (ValueError, RecursionError):
        is_closed = last.rstrip().endswith("]") or (count == 1 and len(last) > LONGEST_LINE)
        return is_closed and not re.match(r"\s*\[\s*\d", first)
    return count == 1 and not all(isinstance(item, int) for item in items)


@contextlib.contextmanager
def open_input(source: Path) -> Iterator[InputFile]:
    """Open a job's input. A pipe is first copied to a temporary file, since it is read twice."""
    with contextlib.ExitStack() as stack:
        is_stdin = source == STANDARD_STREAM
        file: BinaryIO = sys.stdin.buffer if is_stdin else stack.enter_context(source.open("rb"))
        if is_stdin or not file.seekable():
            shutil.copyfileobj(file, copy := stack.enter_context(tempfile.TemporaryFile()))
            copy.flush()
            file = copy
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        yield InputFile(text, "standard input" if is_stdin else str(source))
