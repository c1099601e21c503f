"""The text files that a command reads at its start, or writes when its work is done."""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Final, TextIO

from fd_backends.errors import ConfigError, InvalidRequestError

MAX_CHARACTERS: Final = 16 << 20


def read_text(path: Path, limit: int | None = None) -> str:
    """Read the first `limit` characters of a UTF-8 file that the user named.

    Without a limit it reads the whole file, and refuses one of more than `MAX_CHARACTERS`.
    """
    with refusing_other_encodings(str(path)), path.open(encoding="utf-8-sig") as file:
        return read_all(file, str(path)) if limit is None else file.read(limit)


def read_all(file: TextIO, name: str) -> str:
    """Read an open file to its end. Refuses more than `MAX_CHARACTERS`."""
    text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise InvalidRequestError(name, f"has more than {MAX_CHARACTERS:,} characters; split it")
    return text


def standard_input() -> TextIO:
    """Return standard input, set to be read as `read_text` reads a file."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    return sys.stdin


@contextlib.contextmanager
def refusing_other_encodings(name: str) -> Iterator[None]:
    """Turn a failure to decode the file of this name into a message that says what to do."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            name, f"is not UTF-8 text ({error.reason}); save it as UTF-8"
        ) from None


def refuse_utf_16(name: str, text: str) -> None:
    """Without a byte order mark, UTF-16 can pass for UTF-8. It then has NUL beside each newline."""
    if "\0" in text:
        raise InvalidRequestError(name, "is not UTF-8 text (it holds NUL); save it as UTF-8")


def check_writable(*paths: Path | None) -> None:
    """Refuse a path that cannot be written, so that the user learns of it before a long run."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"cannot write {path}: name a file in a folder that exists")


def write_text(path: Path, text: str) -> None:
    """Write a file as UTF-8, escaping any character that cannot be encoded."""
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
