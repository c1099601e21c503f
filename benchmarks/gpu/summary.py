"""The measured figures beside their targets, as a Markdown table."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from benchmarks.gpu import workloads
from benchmarks.gpu.workloads import CONTEXT, LLAMA_8B, NEW_TOKENS, PREFILL


def to_markdown(figures: Mapping[str, Any]) -> str:
    f = defaultdict(lambda: math.nan, figures)
    read = f["decode"] * workloads.decode_bytes(LLAMA_8B, CONTEXT + NEW_TOKENS // 2)
    computed = f["prefill"] / PREFILL * workloads.prefill_flops(LLAMA_8B, PREFILL)

    def slower(name: str) -> str:
        return f"{f['batch_plain'] / f[name] - 1:+.1%} time"

    rows = [
        (
            "Llama-3.1-8B shape, decode, 1 sequence",
            "decode",
            f"{read / f['bytes_per_second']:.1%} of {f['bytes_per_second'] / 1e12:.2f} TB/s",
            "75%",
        ),
        (
            f"The same, prefill of {PREFILL:,} tokens",
            "prefill",
            f"{computed / f['flops_per_second']:.1%} of {f['flops_per_second'] / 1e12:.0f} TFLOP/s",
            "65%",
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
    ]
    lines = ["| Work | Tokens/s | That is | Target | transformers | vLLM |", "|---" * 6 + "|"]
    for work, name, result, target in rows:
        theirs = name.removesuffix("_plain")
        rates = f[name], f[f"transformers_{theirs}"], f[f"vllm_{theirs}"]
        ours, *peers = (f"{rate:,.0f}" for rate in rates)
        cells = ("-" if "nan" in cell else cell for cell in (work, ours, result, target, *peers))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"
