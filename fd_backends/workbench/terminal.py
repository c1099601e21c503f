"""A profile on the terminal."""

from __future__ import annotations

from rich import box
from rich.console import Console
from rich.table import Column, Table

from fd_backends.support.safe_output import harmless
from fd_backends.workbench.results import COLUMNS, Profile

_ROOM_FOR_SHAPES = 110
_FIGURES = ("ms", "Of the step", "Over portable", "Of the ceiling")


def show(profile: Profile, console: Console) -> None:
    """Print a profile as one table for each step, followed by its notes and its advice."""

    def say(text: str, style: str = "") -> None:
        console.print(harmless(text), style=style, soft_wrap=True)

    if not console.is_terminal:  # A file has no edge at which to fold a row.
        console.width = 200
    shown = [name for name in COLUMNS if name != "Shape" or console.width >= _ROOM_FOR_SHAPES]
    say(profile.title, "bold")
    for step in profile.steps:
        columns = (
            Column(
                name,
                justify="right" if name in _FIGURES else "left",
                overflow="fold",
                no_wrap=name in ("Op", "ms"),
            )
            for name in shown
        )
        table = Table(
            *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
        )
        for timing in step.ops:
            cells = dict(zip(COLUMNS, timing.cells(), strict=True))
            table.add_row(*(harmless(cells[name]) for name in shown))
        say(f"\n{step.name}", "bold")
        say(step.summary())
        console.print(table)
    say("")
    for note in profile.notes():
        say(note)
    say(profile.advice(), "bold")
