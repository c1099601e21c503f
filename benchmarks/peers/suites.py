"""The models that the manual has figures for, and who runs which workloads on each."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final

from benchmarks.peers.models import Model


@dataclass(frozen=True, slots=True)
class Suite:
    """What one run measures, unless its flags say otherwise."""

    model: Model
    contenders: tuple[str, ...]
    passes: tuple[str, ...] = ("short", "batch")
    prefill_seconds: float = 30


HEADLINE: Final = "SmolLM2-1.7B"
SUITES: Final = {
    HEADLINE: Suite(
        Model("HuggingFaceTB/SmolLM2-1.7B-Instruct"),
        (
            *("w4a8", "openvino-int4", "Q4_K_M", "llama-Q4_K_M"),
            *("w8a8", "openvino-int8", "llama-Q8_0"),
        ),
        ("short", "batch", "long"),
        prefill_seconds=120,
    ),
    "SmolLM2-135M": Suite(
        Model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("16-bit", "llama-F16", "llama-BF16", "transformers"),
        ("short", "batch", "long", "scored"),
        prefill_seconds=10,
    ),
    "granite-3.1-1b-a400m": Suite(
        Model("ibm-granite/granite-3.1-1b-a400m-instruct"), ("16-bit", "llama-F16", "llama-BF16")
    ),
    "Qwen3.5-2B": Suite(Model("Qwen3.5-2B"), ("w4a8", "llama-Q4_0"), ("short", "batch", "long")),
    "DeepSeek-V2-Lite": Suite(
        Model("DeepSeek-V2-Lite", layers=6), ("w4a8", "llama-Q4_0"), ("short", "batch", "long")
    ),
}
