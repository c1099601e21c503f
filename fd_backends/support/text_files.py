"""The text files that a command reads at its start, or writes when its work is done."""

from __future__ import annotations

import os
from pathlib import Path

from fd_backends.errors import ConfigError, InvalidRequestError


def read_text(path: Path, limit: int = -1) -> str:
    """Read up to `limit` characters of a UTF-8 file that the user named; by default, all of it."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(limit)
    except UnicodeDecodeError as error:
        raise InvalidRequestError(
            str(path), f"is not UTF-8 text ({error.reason}); save it as UTF-8"
        ) from None


def check_writable(*paths: Path | None) -> None:
    """Refuse a path that cannot be written, so that the user learns of it before a long run."""
    for path in filter(None, paths):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ConfigError(f"cannot write {path}: name a file in a folder that exists")


def write_text(path: Path, text: str) -> None:
    """Write a file as UTF-8, escaping any character that cannot be encoded."""
    path.write_text(text, encoding="utf-8", errors="backslashreplace")
