"""Each width of weights on `cpu`, beside llama.cpp's: `python -m benchmarks.quantized`.

For each width it measures load time, peak memory, speed and accuracy. With `--output`, the results
are saved for `benchmarks.chart`.
"""

from __future__ import annotations

import contextlib
import json
import statistics
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Final

import typer
from huggingface_hub import snapshot_download

from benchmarks import accuracy
from benchmarks.contenders import Contender, LlamaCpp, Ours, Work
from benchmarks.peer_results import Figures, WidthResults
from benchmarks.peers import processor_name
from fd_backends.contract import Floats
from fd_backends.ops import usable_cpus

MODEL: Final = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
WORKLOADS: Final = (
    Work("Decode, 1 sequence", 129, new_tokens=32, reuses_prompts=True),
    Work("Decode, 16 sequences", 65, sequences=16, new_tokens=8, reuses_prompts=True),
    Work("Prefill, 256 tokens", 256),
)
_WIDTHS: Final = {"F16": ("16-bit",), "Q8_0": ("wint8", "w8a8"), "Q4_0": ("wint4", "w4a8")}
"""Each of llama.cpp's types, and our modes of that width. The first is the reference."""
_CACHE_BLOCKS: Final = 128  # It holds every prompt, so that none is prefilled twice.


def _start(folder: Path, path: Path, peer: str, stack: contextlib.ExitStack) -> list[Contender]:
    contenders = [
        Contender(mode, "", Ours, folder, None if mode == "16-bit" else mode, _CACHE_BLOCKS)
        for mode in _WIDTHS[peer]
    ] + [
        Contender(peer, "flash" * flash, LlamaCpp, path, flash, usable_cpus())
        for flash in (False, True)
    ]
    return [stack.enter_context(contextlib.closing(one)) for one in contenders]


def best_medians(
    work: Work, contenders: list[Contender], rounds: int, *, warms_up: bool = True
) -> dict[str, float]:
    """Each engine's median in its best setting. They take turns, after a round to warm up."""
    rates = [[contender.rate(work) for contender in contenders] for _ in range(warms_up + rounds)]
    medians = [statistics.median(own) for own in zip(*rates[-rounds:], strict=True)]
    peers = [contender.peer for contender in contenders]
    best = {peer: round(rate, 2) for rate, peer in sorted(zip(medians, peers, strict=True))}
    print(f"{work.name}: {best}", flush=True)
    return best


def _measure(
    contenders: list[Contender], rounds: int, passages: list[list[int]], reference: list[Floats]
) -> dict[str, dict[str, Any]]:
    """Return each engine's figures. The first engine of all fills `reference` with its logits."""
    engines = {contender.peer: contender for contender in reversed(contenders)}
    rates, found = {}, {}
    for work in WORKLOADS:
        rates[work.name] = best_medians(work, contenders, rounds)
        if work is WORKLOADS[0]:
            peaks = {name: round(one.peak_bytes() / 1e6) for name, one in engines.items()}
    if not reference:
        reference += map(contenders[0].logits, passages)
    for name, engine in engines.items():
        logits = reference if name == "16-bit" else map(engine.logits, passages)
        divergence = statistics.mean(map(accuracy.mean_divergence, reference, logits))
        found[name] = {
            "rates": {work: own[name] for work, own in rates.items()},
            "weight_bytes": engine.weight_bytes(),
            "load_seconds": round(engine.load_seconds, 1),
            "peak_megabytes": peaks[name],
            "divergence": float(f"{divergence:.3g}"),
        }
        print(name, found[name], flush=True)
    return found


def main(
    model: Annotated[str, typer.Option(help="A 16-bit Llama with a tied head.")] = MODEL,
    rounds: int = 5,
    output: Annotated[Path | None, typer.Option(help="Save the results in this JSON file.")] = None,
) -> None:
    """Measure every mode beside llama.cpp's type of the same width, and print the figures."""
    from benchmarks import ceilings  # Not above: each contender's process would load torch.
    from benchmarks.gguf_file import quantize_gguf, write_gguf

    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    passages, engines = accuracy.passages(folder), {}
    reference: list[Floats] = []
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, original := Path(scratch, "F16.gguf"), "f16")
        for peer in _WIDTHS:
            if (path := original.with_stem(peer)) != original:
                quantize_gguf(original, path, peer)
            bandwidth = ceilings.bytes_per_second(usable_cpus(), path.stat().st_size)
            with contextlib.ExitStack() as stack:
                found = _measure(_start(folder, path, peer, stack), rounds, passages, reference)
            for name, figures in found.items():
                rival = "" if name == peer else peer
                engines[name] = Figures(rival=rival, bytes_per_second=round(bandwidth), **figures)
    heads = config["num_key_value_heads"] / config["num_attention_heads"]
    results = WidthResults(
        model=model,
        processor=processor_name(),
        threads=usable_cpus(),
        versions={name: metadata.version(name) for name in ("fd-backends", "llama-cpp-python")},
        cache_bytes_per_token=round(
            8 * config["num_hidden_layers"] * config["hidden_size"] * heads
        ),
        engines=engines,
    )
    if output:
        results.write(output)


if __name__ == "__main__":
    typer.run(main)
