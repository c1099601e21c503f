"""Writing to people and programs. Text from users and models is never markup or a control code."""

from __future__ import annotations

import json
import logging
import math
import sys
from typing import TYPE_CHECKING, Any, TextIO

from fd_backends.support.safe_output import MINUS_INFINITY, harmless

if TYPE_CHECKING:
    from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """Make a Rich console that prints text as it is, without reading markup in it."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def start_logging(level: int = logging.NOTSET) -> None:
    """Send log messages to standard error, and set the level of the project's own."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("fd_backends").setLevel(level)


def report(message: str) -> None:
    """Print a message as one line on standard error."""
    print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def write_json(value: Any, file: TextIO | None = None) -> None:
    """Print a value as one line of strict JSON, in which NaN becomes null."""
    print(
        json.dumps(_finite(value), ensure_ascii=False),
        file=file,
        flush=True,
    )


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return MINUS_INFINITY if value < 0 else None
    return list(value) if isinstance(value, bytes) else value
