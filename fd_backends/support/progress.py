"""Progress bars, on standard error and only if that is a terminal. A load is also logged."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

logger = logging.getLogger(__name__)


@contextmanager
def progress_bar(
    description: str, *, shown: bool = True
) -> Iterator[Callable[[int, int | None], None]]:
    """Show a progress bar while the `with` block runs.

    It yields a function that takes the units done and their total. The bar appears at that
    function's first call.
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

    try:
        yield update
    finally:
        progress.live.stop()


@contextmanager
def loading_progress(
    description: str, *, every: float = 2.0
) -> Iterator[Callable[[int, int], None]]:
    """Show a bar as `progress_bar` does. Without a terminal, log a line every so many seconds."""
    if sys.stderr and sys.stderr.isatty():
        with progress_bar(description) as update:
            yield update
        return
    last: float | None = None

    def log(done: int, total: int) -> None:
        nonlocal last
        now = time.monotonic()
        if last is None:
            last = now
        elif now - last >= every:
            last = now
            logger.info("%s: %d of %d", description, done, total)

    yield log
