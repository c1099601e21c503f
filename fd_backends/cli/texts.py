"""The text that a command is given: as an argument, in a file, or on standard input."""

from __future__ import annotations

import os
from pathlib import Path

from fd_backends.cli.terminal import report
from fd_backends.contract import InvalidRequestError
from fd_backends.support import checks
from fd_backends.support.text_files import (
    read_all,
    read_text,
    refuse_utf_16,
    refusing_other_encodings,
    standard_input,
)


def text_argument(name: str, argument: str, advice: str) -> str:
    """Return the argument itself or, for `-`, standard input.

    If it names a file, the user probably meant that file's text, and gets `advice`.
    """
    if argument == "-":
        return file_text(Path(argument))
    if os.path.isfile(checks.text(name, argument)):
        report(f"warning: {name} is taken as it stands, though it names a file; {advice}")
    return argument


def file_text(path: Path) -> str:
    """Return all the text of a file or, for `-`, of standard input."""
    if path == Path("-"):
        with refusing_other_encodings(name := "standard input"):
            text = read_all(standard_input(), name)
    else:
        name, text = str(path), read_text(path)
    refuse_utf_16(name, text)
    if not text:
        raise InvalidRequestError(name, "is empty")
    return text
