"""The measured figures beside their targets, as Markdown tables."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Final

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import FULL

EMULATED_NOTE: Final = (
    "**Emulated.** The stages ran with tiny shapes under Triton's interpreter, to try their code. "
    "No figure is kept, and nothing here describes a chip.\n"
)


def to_markdown(results: Mapping[str, Any]) -> str:
    """Tabulate the figures so far, and then how each stage ended."""
    if results.get("emulated"):
        parts = [EMULATED_NOTE, _stages(results)]
    else:
        parts = [table(results) for table in (_targets, _tiles, _threads, _jax, _stages)]
    return "\n".join(filter(None, parts))


def _table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, cells))} |\n" for cells in (heads, *rows)]
    return "".join([lines[0], "|---" * len(heads) + "|\n", *lines[1:]]) if rows else ""


def _stages(results: Mapping[str, Any]) -> str:
    rows = [
        (name, stage["outcome"], stage["note"].rpartition("\n")[2].replace("|", "\\|"))
        for name, stage in results.get("stages", {}).items()
    ]
    return _table(("Stage", "Outcome", "Note"), rows)


def _tiles(results: Mapping[str, Any]) -> str:
    rows = []
    for work, sweep in results.get("tiles", {}).items():
        if times := {tile: got["seconds"] for tile, got in sweep.items() if "seconds" in got}:
            best = min(times, key=times.__getitem__)
            usual = [f"{times[tile] * 1e6:,.1f}" for tile in times if sweep[tile]["usual"]]
            rows.append((work, best, f"{times[best] * 1e6:,.1f}", *(usual or ["-"])))
    return _table(("Attention", "Fastest tile", "Its µs", "The usual tile's µs"), rows)


def _threads(results: Mapping[str, Any]) -> str:
    rows = [
        (threads, *(f"{rates[name]:,.0f}" for name in ("decode", "decode_batch", "prefill")))
        for threads, rates in results.get("cpu", {}).items()
    ]
    return _table(("`cpu` threads", "Decode, 1 sequence", "16 sequences", "Prefill"), rows)


def _jax(results: Mapping[str, Any]) -> str:
    formats = {"start_seconds": ".0f", "programs": "d", "padding": ".1%", "decode_batch": ",.0f"}
    if not (found := results.get("jax")):
        return ""
    heads = "`jax`: seconds to start", "Programs", "Padding rows", "Decode, 16 sequences"
    return _table(heads, [[format(found[name], form) for name, form in formats.items()]])


def _targets(figures: Mapping[str, Any]) -> str:
    f = defaultdict(lambda: math.nan, figures)

    def of_bandwidth(name: str, model: dict[str, Any]) -> str:
        read = f[name] * workloads.decode_bytes(model, FULL.context + FULL.new_tokens // 2)
        return f"{read / f['bytes_per_second']:.1%} of {f['bytes_per_second'] / 1e12:.2f} TB/s"

    def of_flops(name: str, model: dict[str, Any]) -> str:
        done = f[name] / FULL.prefill * workloads.prefill_flops(model, FULL.prefill)
        return f"{done / f['flops_per_second']:.1%} of {f['flops_per_second'] / 1e12:.0f} TFLOP/s"

    def slower(name: str) -> str:
        return f"{f['batch_baseline'] / f[name] - 1:+.1%} time"

    rows = [
        (
            "Llama-3.1-8B shape, decode, 1 sequence",
            "decode",
            of_bandwidth("decode", FULL.large),
            "75%",
        ),
        (
            f"The same, prefill of {FULL.prefill:,} tokens",
            "prefill",
            of_flops("prefill", FULL.large),
            "65%",
        ),
        *(
            (
                f"The same, decode with `{mode}`",
                f"decode_{mode}",
                f"{f[f'decode_{mode}'] / f['decode_baseline']:.2f}x bfloat16",
                target,
            )
            for mode, target in (("wint8", "1.6x"), ("wint4", "2.3x"))
        ),
        (
            "Qwen3-0.6B shape, 256 requests",
            "batch_plain",
            f"{f['batch_plain'] / f['transformers_batch']:.1f}x transformers",
            "18,000 tokens/s; 3x",
        ),
        ("With `deterministic=True`", "batch_deterministic", slower("batch_deterministic"), "+20%"),
        ("All guided", "batch_guided", slower("batch_guided"), "+10%"),
        ("All with 5 logprobs and entropy", "batch_logprobs", slower("batch_logprobs"), "+10%"),
        (
            "Qwen3-30B-A3B shape, decode, 1 sequence",
            "moe_decode",
            of_bandwidth("moe_decode", FULL.sparse),
            "60%",
        ),
        (
            f"The same, prefill of {FULL.prefill:,} tokens",
            "moe_prefill",
            of_flops("moe_prefill", FULL.sparse),
            "-",
        ),
        (
            "Qwen3.5-35B-A3B shape, decode, 1 sequence",
            "recurrent_decode",
            of_bandwidth("recurrent_decode", FULL.recurrent),
            "-",
        ),
        (
            f"The same, prefill of {FULL.prefill:,} tokens",
            "recurrent_prefill",
            of_flops("recurrent_prefill", FULL.recurrent),
            "-",
        ),
    ]
    lines = []
    for work, name, result, target in rows:
        theirs = name.removesuffix("_plain")
        rates = f[name], f[f"transformers_{theirs}"], f[f"vllm_{theirs}"]
        ours, *peers = (f"{rate:,.0f}" for rate in rates)
        lines.append(["-" if "nan" in c else c for c in (work, ours, result, target, *peers)])
    return _table(("Work", "Tokens/s", "That is", "Target", "transformers", "vLLM"), lines)
