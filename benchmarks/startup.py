"""How soon `generate` answers, beside `import torch`: `python -m benchmarks.startup`."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from typing import Annotated, Final

import typer

MODEL: Final = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _seconds(*arguments: str) -> tuple[float, float]:
    """Run Python, and return the times until its first output and until its end."""
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as child:
        assert child.stdout
        child.stdout.read(1)
        first = time.perf_counter() - start
        child.stdout.read()
    if child.returncode:
        raise typer.Exit(child.returncode)
    return first, time.perf_counter() - start


def main(
    model: Annotated[str, typer.Option(help="A folder, or a hub name that is cached.")] = MODEL,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Print the medians of some rounds, in which the two commands take turns."""
    command = "-m", "fd_backends", "generate", "--model", model, "--max-tokens", "1", "Hello"
    times = [(_seconds("-c", "import torch")[1], *_seconds(*command)) for _ in range(rounds)]
    torch, first, end = map(statistics.median, zip(*times, strict=True))
    print(f"import torch: {torch:.2f} s")
    print(f"first token: {first:.2f} s, {first / torch:.2f}x; end: {end:.2f} s, {end / torch:.2f}x")


if __name__ == "__main__":
    typer.run(main)
