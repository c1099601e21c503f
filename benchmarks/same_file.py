"""One GGUF file on `cpu` and in llama.cpp: `python -m benchmarks.same_file`.

Without `--file`, llama.cpp's quantizer makes one from a 16-bit model.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import Annotated, Final

import typer
from huggingface_hub import snapshot_download

from benchmarks.contenders import Contender, LlamaCpp, Ours
from benchmarks.quantized import MODEL, WORKLOADS, best_medians
from fd_backends.ops import usable_cpus

_CACHE_BLOCKS: Final = 128  # It holds every prompt, so that none is prefilled twice.


def _compare(file: Path, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        ours = Contender("ours", "", Ours, file, None, _CACHE_BLOCKS)
        contenders = [stack.enter_context(contextlib.closing(ours))]
        for flash in (False, True):
            peer = Contender("llama.cpp", "flash" * flash, LlamaCpp, file, flash, usable_cpus())
            contenders.append(stack.enter_context(contextlib.closing(peer)))
        for work in WORKLOADS:
            rates = best_medians(work, contenders, rounds)
            print(f"  {rates['ours'] / rates['llama.cpp']:.2f} times llama.cpp's rate")
        print(f"The file has {file.stat().st_size / 1e6:,.0f} MB")
        for one in contenders:
            peak = one.peak_bytes() / 1e6
            print(
                f"{one.peer} {one.setting}: loads in {one.load_seconds:.1f} s, peak {peak:,.0f} MB"
            )


def main(
    file: Annotated[Path | None, typer.Option(help="A GGUF file.")] = None,
    model: Annotated[str, typer.Option(help="Or a 16-bit Llama with a tied head.")] = MODEL,
    kind: Annotated[str, typer.Option(help="The type to which that is quantized.")] = "Q4_K_M",
    rounds: int = 5,
) -> None:
    """Print both engines' tokens per second, load time and peak memory."""
    from benchmarks.gguf_file import quantize_gguf, write_gguf

    with tempfile.TemporaryDirectory() as scratch:
        if file is None:
            folder = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
            write_gguf(Path(folder), original := Path(scratch, "F16.gguf"), "f16")
            quantize_gguf(original, file := original.with_stem(kind), kind)
        _compare(file, rounds)


if __name__ == "__main__":
    typer.run(main)
