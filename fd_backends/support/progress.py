"""Progress bars, on standard error and only if that is a terminal."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager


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
