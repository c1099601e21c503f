"""Progress bars, on standard error and only if that is a terminal. A long load always shows."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(
    description: str, *, shown: bool = True
) -> Iterator[Callable[[int, int | None], None]]:
    """Show a progress bar while the `with` block runs.

    It yields a function that takes the units done and their total. The bar appears at that
    function's first call, and goes when all is done, so that another bar can follow.
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    progress = Progress(console=console, transient=True, redirect_stdout=False)
    task = progress.add_task(description)

    def update(done: int, total: int | None) -> None:
        if shown and console.is_terminal:
            progress.update(task, completed=done, total=total)
            progress.start()
            if done == total:
                progress.live.stop()

    try:
        yield update
    finally:
        progress.live.stop()


@contextmanager
def loading_progress(
    description: str, *, every: float = 2.0
) -> Iterator[Callable[[int, int], None]]:
    """Show a bar as `progress_bar` does. Without a terminal, print a line every so many seconds."""
    if sys.stderr and sys.stderr.isatty():
        with progress_bar(description) as update:
            yield update
        return
    last: float | None = None

    def report(done: int, total: int) -> None:
        nonlocal last
        now = time.monotonic()
        if last is None:
            last = now
        elif now - last >= every and sys.stderr:
            last = now
            print(f"{description}: {done} of {total}", file=sys.stderr, flush=True)

    yield report
