"""Writing to people and programs. Text from users and models is never markup or a control code."""

from __future__ import annotations

import json
import logging
import math
import re
import sys
import threading
import traceback
import warnings
from typing import TYPE_CHECKING, Any, Final, TextIO

from fd_backends.support.safe_output import MINUS_INFINITY, harmless

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL_IN_JSON: Final = re.compile(r"[\x7f-\x9f]")  # `json` escapes the others itself.


def console(*, stderr: bool = False) -> Console:
    """Make a Rich console that prints text as it is, without reading markup in it."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


class _EscapingFormatter(logging.Formatter):
    """Escapes the control characters in whatever another formatter writes."""

    def __init__(self, inner: logging.Formatter | None) -> None:
        super().__init__()
        self._inner = inner or logging.Formatter()

    def format(self, record: logging.LogRecord) -> str:
        """Later lines are indented, so that quoted text cannot pass for a record of its own."""
        return harmless(self._inner.format(record)).replace("\n", "\n  ")


def escape_logs() -> None:
    """Make each log handler that now writes to a stream, ours or a library's, escape its text."""
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if type(handler) is logging.StreamHandler and not isinstance(
                handler.formatter, _EscapingFormatter
            ):
                handler.setFormatter(_EscapingFormatter(handler.formatter))


def start_logging(level: int = logging.NOTSET) -> None:
    """Send log messages to standard error, and set the level of the project's own."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    logging.getLogger("fd_backends").setLevel(level)
    escape_logs()


def escape_python_messages() -> None:
    """Escape the warnings and tracebacks that Python prints. Call it only in our own process."""
    sys.excepthook = lambda kind, error, trace: _print_traceback(error)
    threading.excepthook = lambda failure: _print_traceback(failure.exc_value)
    warnings.formatwarning = _format_warning


def _print_traceback(error: BaseException | None) -> None:
    if error is not None and not isinstance(error, SystemExit):
        print(harmless("".join(traceback.format_exception(error))), end="", file=sys.stderr)


def _format_warning(
    message: Warning | str, category: type[Warning], filename: str, lineno: int, line: Any = None
) -> str:
    return harmless(f"{filename}:{lineno}: {category.__name__}: {message}\n")


def report(message: str) -> None:
    """Print a message as one line on standard error."""
    print(harmless(" ".join(message.splitlines())), file=sys.stderr, flush=True)


def json_text(value: Any) -> str:
    """Return a value as one line of strict JSON, in which NaN becomes null."""
    text = json.dumps(_finite(value), ensure_ascii=False)
    return _CONTROL_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def write_json(value: Any, file: TextIO | None = None) -> None:
    """Print a value as `json_text` writes it."""
    print(f"{json_text(value)}\n", end="", file=file, flush=True)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return MINUS_INFINITY if value < 0 else None
    return list(value) if isinstance(value, bytes) else value
