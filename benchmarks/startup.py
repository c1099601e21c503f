"""How soon `generate` answers, and how long a large model loads: `python -m benchmarks.startup`."""

from __future__ import annotations

import gc
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Final

import typer

from benchmarks.memory import MODEL
from fd_backends import LLM

LARGE_MODEL: Final = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def _seconds(*arguments: str, cache: str = "") -> tuple[float, float]:
    """Run Python, and return the times until its first output and until its end."""
    command, environment = [sys.executable, *arguments], os.environ | {"XDG_CACHE_HOME": cache}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as child:
        assert child.stdout
        child.stdout.read(1)
        first = time.perf_counter() - start
        child.stdout.read()
    if child.returncode:
        raise typer.Exit(child.returncode)
    return first, time.perf_counter() - start


def _first_token(model: str, quantization: str | None, cache: str) -> float:
    flags = ["--model", model, "--max-tokens", "1"]
    flags += ["--quantization", quantization] if quantization else []
    return _seconds("-m", "fd_backends", "generate", *flags, "Hello", cache=cache)[0]


def _load(model: str, quantization: str | None) -> float:
    """The time of `LLM(...)` in this process, from the config to the allocated cache."""
    gc.collect()
    start = time.perf_counter()
    with LLM(model, backend="cpu", quantization=quantization):
        return time.perf_counter() - start


def main(
    gguf: Annotated[
        Path | None, typer.Argument(exists=True, help="The large model's file.")
    ] = None,
    model: Annotated[str, typer.Option(help="A folder, or a hub name that is cached.")] = MODEL,
    large_model: Annotated[str, typer.Option(help="It is rounded; '' skips it.")] = LARGE_MODEL,
    rounds: Annotated[int, typer.Option(min=1)] = 5,
) -> None:
    """Print the medians of some rounds. The small model takes turns with `import torch`."""
    # The commands keep their configs in new folders, and must still find the hub's files.
    from huggingface_hub import constants

    os.environ.setdefault("HF_HOME", constants.HF_HOME)
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            starts = [_first_token(model, None, cache) for _ in range(2)]
        times.append((_seconds("-c", "import torch")[1], *starts))
    torch, first, later = map(statistics.median, zip(*times, strict=True))
    print(f"import torch: {torch:.2f} s")
    print(f"first token, at a model's first start: {first:.2f} s, {first / torch:.2f}x")
    print(f"first token, at later starts: {later:.2f} s, {later / torch:.2f}x")

    loads: list[tuple[str, str | None]] = [(str(gguf), None)] if gguf else []
    loads += [(large_model, mode) for mode in ("w4a8", "w8a8") if large_model]
    for name, mode in loads:
        # Each first run is left out. It imports, and brings the files into the page cache.
        with tempfile.TemporaryDirectory() as cache:
            _, *commands = (_first_token(name, mode, cache) for _ in range(rounds + 1))
        _, *alone = (_load(name, mode) for _ in range(rounds + 1))
        whole = statistics.median(commands)
        print(
            f"{Path(name).name}{f', {mode}' if mode else ''}: loads in "
            f"{statistics.median(alone):.2f} s; first token after {whole:.2f} s, which is "
            f"{whole - later:.2f} s later than the small model's"
        )


if __name__ == "__main__":
    typer.run(main)
