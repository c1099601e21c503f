"""The commands, and the rule that a user's mistake is one line and no traceback."""

from __future__ import annotations

import atexit
import contextlib
import gc
import io
import os
import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fd_backends import __version__
from fd_backends.cli import conform
from fd_backends.cli.bench import bench
from fd_backends.cli.chat import chat
from fd_backends.cli.engine_flags import with_engine_flags
from fd_backends.cli.flag_aliases import AliasedCommand
from fd_backends.cli.generate import generate
from fd_backends.cli.listing import list_backends
from fd_backends.cli.new_backend import new_backend
from fd_backends.cli.score import score
from fd_backends.cli.serve import serve
from fd_backends.cli.terminal import escape_python_messages, report, start_logging
from fd_backends.contract import FDBackendsError
from fd_backends.support.host import collect_garbage_rarely
from fd_backends.support.safe_output import harmless


@contextlib.contextmanager
def _escaped_usage_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Typer takes these errors from Click or from its own copy of it, by its version.
        if format_message := getattr(error, "format_message", None):
            vars(error)["format_message"] = lambda: harmless(format_message())
        raise


class _Commands(TyperGroup):
    """The group of all commands. Its usage errors quote arguments without control characters."""

    def make_context(self, *args: Any, **kwargs: Any) -> Any:
        """Parse the arguments that come before the command's name."""
        with _escaped_usage_errors():
            return super().make_context(*args, **kwargs)

    def invoke(self, ctx: Any) -> Any:
        """Parse the command's own arguments, and run it."""
        with _escaped_usage_errors():
            return super().invoke(ctx)


app = typer.Typer(
    cls=_Commands,
    help="Hardware backends for LLM inference.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"fd-backends {__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


app.command("list")(list_backends)
for command in (generate, chat, score, serve, bench):
    kind = AliasedCommand if command is serve else None
    app.command(cls=kind)(
        with_engine_flags(command, ray=command not in (chat, bench), foreign=command is serve)
    )
app.command()(conform.conform)
app.command()(conform.report)
app.command()(new_backend)


def main() -> None:
    """Run the `fd-backends` command, and report a user's mistake as one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    collect_garbage_rarely()
    atexit.register(gc.freeze)  # Collecting torch's modules at the end would take about a second.
    start_logging()
    escape_python_messages()
    # These libraries' warnings would bury the one line that says what is wrong.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        # Calling `app` itself would replace the hook that escapes tracebacks.
        typer.main.get_command(app)(prog_name="fd-backends")
    except (FDBackendsError, OSError) as error:
        report(f"error: {error}")
        sys.exit(1)
