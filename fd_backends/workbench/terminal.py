"""A profile on the terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fd_backends.support.safe_output import harmless
from fd_backends.workbench.results import COLUMNS, TEXT_COLUMNS, Profile

_MIN_WIDTHS = {"Shape": 160, "Calls": 140, "Ceiling": 130, "GB/s": 105, "GFLOP/s": 105}
"""A narrower terminal leaves these columns out."""


def show(profile: Profile, console: Console) -> None:
    """Print a profile as one table for each step, followed by its notes and its advice."""

    def say(text: str, style: str = "") -> None:
        console.print(harmless(text), style=style, soft_wrap=True)

    if not console.is_terminal:  # A file has no edge at which to fold a row.
        console.width = 200
    shown = [name for name in COLUMNS if console.width >= _MIN_WIDTHS.get(name, 0)]
    say(profile.title, "bold")
    for step in profile.steps:
        columns = (
            Column(
                name,
                justify="left" if name in TEXT_COLUMNS else "right",
                overflow="fold",
                no_wrap=name in ("Op", "Spread"),
            )
            for name in shown
        )
        table = Table(
            *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for timing in step.ops:
            cells = timing.cells()
            table.add_row(*(harmless(cells[name]) for name in shown))
        say(f"\n{step.name}", "bold")
        say(step.summary())
        console.print(table)
    say("")
    if hidden := [name for name in COLUMNS if name not in shown]:
        say(f"A wider terminal, --html and --json also show: {', '.join(hidden)}.")
    for note in profile.notes():
        say(note)
    say(profile.advice(), "bold")
