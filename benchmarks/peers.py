"""The `cpu` backend beside llama.cpp and transformers: `python -m benchmarks.peers`.

For each workload, a first pass warms up every setting of every peer and finds the fastest ones.
Those then take turns with the `cpu` backend, and the medians are compared. With `--output`, the
results are saved for `benchmarks.chart`.
"""

from __future__ import annotations

import dataclasses
import json
import platform
import re
import statistics
import tempfile
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
from huggingface_hub import snapshot_download
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import Contender, LlamaCpp, Ours, Transformers, Work
from benchmarks.memory import MODEL
from benchmarks.peer_results import PEERS, PeerRate, PeerResults, WorkResult
from fd_backends.ops import usable_cpus

WORKLOADS = (
    Work("Decode, 1 sequence", 128, new_tokens=64),
    Work("Decode, 16 sequences", 128, sequences=16, new_tokens=64),
    Work("Prefill, 512 tokens", 512),
    Work("Prompt logprobs, 512 tokens", 512, scored=True),
    Work("Decode at 4,096 tokens", 4096, new_tokens=64),
)
_PACKAGES = ("fd-backends", "llama-cpp-python", "torch", "transformers")
_SAMPLE = [504, 3575, 282, 4649, 314, 7042, 30, 378, 3575, 282, 7158, 314]  # English, for SmolLM2.


def _contenders(folder: Path, scratch: Path, threads: int, transformers: bool) -> list[Contender]:
    from benchmarks.gguf_file import write_gguf  # Not above: tests lack the `bench` extra.

    found = [Contender("ours", "cpu", Ours, folder)]
    for precision in ("bf16", "f16"):
        write_gguf(folder, path := scratch / f"{precision}.gguf", precision)
        for flash in (False, True):
            found.append(
                Contender(
                    "llama.cpp", precision + ", flash" * flash, LlamaCpp, path, flash, threads
                )
            )
    return found + [
        Contender("transformers", dtype, Transformers, folder, dtype, threads)
        for dtype in ("float32", "bfloat16")
        if transformers
    ]


def _measure(work: Work, contenders: list[Contender], rounds: int) -> dict[str, tuple[float, str]]:
    """Each peer's best median rate, and the setting that gave it.

    Only the settings that reach 85% of their peer's best in the first pass are measured again.
    """
    left_out = "llama.cpp" if work.scored else "transformers" if work.prompt > 512 else None
    first = {c: c.rate(work) for c in contenders if c.peer != left_out}
    best = {
        c.peer: max(rate for other, rate in first.items() if other.peer == c.peer) for c in first
    }
    rates: dict[Contender, list[float]] = {
        c: [] for c, rate in first.items() if rate >= 0.85 * best[c.peer]
    }
    for _ in range(rounds):
        for contender, measured in rates.items():
            measured.append(contender.rate(work))
    medians = sorted(
        (statistics.median(measured), c.peer, c.setting) for c, measured in rates.items()
    )
    first_pass = (f"{c.peer} ({c.setting}) {rate:.1f}" for c, rate in first.items())
    print(f"{work.name}, first pass: {'; '.join(first_pass)}", flush=True)
    return {peer: (rate, setting) for rate, peer, setting in medians}


def _use(work: Work, config: dict[str, Any], weight_bytes: int, rate: float) -> tuple[float, float]:
    """The bytes read and the FLOPs done per second, counting only what the model needs."""
    hidden, layers = config["hidden_size"], config["num_hidden_layers"]
    head = config["vocab_size"] * hidden
    context = work.prompt + work.new_tokens / 2 if work.new_tokens else work.prompt / 2
    count = config.get("num_local_experts", 0)
    expert_bytes = 6 * layers * count * hidden * config["intermediate_size"] if count else 0
    idle = 1 - config["num_experts_per_tok"] / count if count else 0  # For one token.
    flops = (
        2
        * (
            (weight_bytes - idle * expert_bytes) / 2
            - (0 if work.new_tokens or work.scored else head)
        )
        + 4 * layers * hidden * context
    )
    kv_bytes = 8 * layers * hidden * config["num_key_value_heads"] / config["num_attention_heads"]
    rows = work.sequences if work.new_tokens else work.prompt
    read = (weight_bytes - idle**rows * expert_bytes) / rows  # If rows choose experts at random.
    read += kv_bytes * context if work.new_tokens else 0
    return read * rate, flops * rate


def _compare(
    work: Work, rates: dict[str, tuple[float, str]], bandwidth_share: float, flops_share: float
) -> WorkResult:
    ours = rates["ours"][0]
    return WorkResult(
        name=work.name,
        tokens_per_second=round(ours, 2),
        peers={
            peer: PeerRate(
                tokens_per_second=round(rate, 2), ratio=round(ours / rate, 3), setting=setting
            )
            for peer, (rate, setting) in sorted(rates.items())
            if peer in PEERS
        },
        share_of_bandwidth=round(bandwidth_share, 3),
        share_of_flops=round(flops_share, 3),
    )


def _peak_megabytes(contenders: list[Contender]) -> dict[str, tuple[int, int]]:
    peaks: dict[str, list[int]] = {}
    for contender in contenders:
        peaks.setdefault(contender.peer, []).append(round(contender.peak_bytes() / 1e6))
    return {peer: (min(sizes), max(sizes)) for peer, sizes in peaks.items()}


def processor_name() -> str:
    """Return what this machine's processor calls itself."""
    cpuinfo = Path("/proc/cpuinfo")
    named = cpuinfo.exists() and re.search(r"^model name\s*: (.+)", cpuinfo.read_text(), re.M)
    return named[1].strip() if named else platform.processor() or platform.machine()


def _show(results: PeerResults) -> None:
    table = Table(
        "Tokens per second",
        "Ours",
        *(name for peer in PEERS for name in (peer, "Ratio")),
        "Bandwidth",
        "FLOP/s",
    )
    table.title = (
        f"{results.model}, {results.threads} threads; ceilings "
        f"{results.bytes_per_second / 1e9:.1f} GB/s, {results.flops_per_second / 1e9:.0f} GFLOP/s"
    )
    for work in results.workloads:
        cells = [f"{work.tokens_per_second:.1f}"]
        for peer in map(work.peers.get, PEERS):
            if peer:
                cells += [f"{peer.tokens_per_second:.1f} ({peer.setting})", f"{peer.ratio:.2f}x"]
            else:
                cells += ["-", "-"]
        shares = (f"{share:.0%}" for share in (work.share_of_bandwidth, work.share_of_flops))
        table.add_row(work.name, *cells, *shares)
    peaks = (f"{peer} {least} to {most}" for peer, (least, most) in results.peak_megabytes.items())
    Console(width=140).print(table, f"Peak memory in MB: {'; '.join(peaks)}", sep="\n")


def main(
    model: Annotated[
        str, typer.Option(help="A 16-bit Llama or GraniteMoE with a tied head.")
    ] = MODEL,
    rounds: int = 5,
    new_tokens: Annotated[int, typer.Option(help="Steps in each decode workload.")] = 64,
    long_context: Annotated[
        bool, typer.Option(help="Whether to decode at 4,096 tokens too.")
    ] = True,
    transformers: Annotated[bool, typer.Option(help="Whether to measure transformers too.")] = True,
    output: Annotated[Path | None, typer.Option(help="Save the results in this JSON file.")] = None,
) -> None:
    """Measure the `cpu` backend and its peers on each workload, and print the rates."""
    from benchmarks import ceilings  # Not above: each contender's process would load torch.

    folder = Path(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"]))
    config, threads = json.loads((folder / "config.json").read_bytes()), usable_cpus()
    weight_bytes = (folder / "model.safetensors").stat().st_size
    bandwidth, flops = ceilings.bytes_per_second(threads, weight_bytes), ceilings.flops_per_second()
    workloads = []
    with tempfile.TemporaryDirectory() as scratch:
        contenders = _contenders(folder, Path(scratch), threads, transformers)
        if len(tokens := {contender.next_token(_SAMPLE) for contender in contenders}) > 1:
            raise SystemExit(f"the contenders do not run the same model: they drew {tokens}")
        for work in WORKLOADS if long_context else WORKLOADS[:-1]:
            if work.scored and not transformers:  # llama.cpp takes no part in that one.
                continue
            work = dataclasses.replace(work, new_tokens=work.new_tokens and new_tokens)
            rates = _measure(work, contenders, rounds)
            read, done = _use(work, config, weight_bytes, rates["ours"][0])
            workloads.append(_compare(work, rates, read / bandwidth, done / flops))
    results = PeerResults(
        model=model,
        processor=processor_name(),
        threads=threads,
        versions={name: metadata.version(name) for name in _PACKAGES},
        bytes_per_second=round(bandwidth),
        flops_per_second=round(flops),
        workloads=workloads,
        peak_megabytes=_peak_megabytes(contenders),
    )
    _show(results)
    if output:
        results.write(output)


if __name__ == "__main__":
    typer.run(main)
