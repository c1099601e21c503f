"""Reading a job's lines, from a file or from standard input."""

from __future__ import annotations

import contextlib
import io
import itertools
import json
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

    def parse(self) -> None:
        """Turn its text into its fields. Raises `ValueError`."""
        text, self.text = self.text, ""
        if len(text) > LONGEST_LINE:
            raise ValueError(f"it is longer than {LONGEST_LINE:,} characters")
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


class InputFile:
    """A file of JSON lines. Making one reads it through, and refuses another kind of file."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self.num_lines = self._count_lines(name)

    def _count_lines(self, name: str) -> int:
        first = last = ""
        count = 0
        for line in self.lines():
            first, last, count = first or line.text, line.text, count + 1
            if _UNDECODED.search(last):
                raise InvalidRequestError(
                    name, f"is not UTF-8 text (first in line {line.number}); save it as UTF-8"
                )
        refuse_utf_16(name, first)
        if first.lstrip().startswith("[") and _is_one_array(first, last, count):
            raise InvalidRequestError(
                name, "is one JSON array; write each item on a line, as `jq -c '.[]'` does"
            )
        return count

    def lines(self) -> Iterator[Line]:
        """Yield each line that is not blank, from the file's start. One too long is cut short."""
        self._file.seek(0)
        texts, places = iter(lambda: self._file.readline(LONGEST_LINE + 1), ""), itertools.count()
        for number, text in enumerate(texts, start=1):
            rest = text
            while rest and not rest.endswith("\n"):
                rest = self._file.readline(LONGEST_LINE)
            if text.strip():
                yield Line(number, next(places), text)


def _is_one_array(first: str, last: str, count: int) -> bool:
    """A line may be a list of token ids, so a bracket at the start is not enough."""
    try:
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
            file = copy
        text = io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")
        yield InputFile(text, "standard input" if is_stdin else str(source))
