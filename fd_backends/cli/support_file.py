"""The one file that a vendor sends after `conform` on a chip.

It is the report, which holds the versions, with three more keys. So `fd-backends report` opens it.
"""

from __future__ import annotations

import json
import platform
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Final

from conformance_tests.reports.format import Report
from conformance_tests.settings import Settings
from fd_backends.plugins import discover
from fd_backends.support.host import python_command
from fd_backends.support.text_files import write_text

_SECONDS: Final = 600
_REPLACED: Final = ", in place of "
# One dense and one sparse layer of ERNIE-4.5-21B-A3B, which between them use most kernels.
_MODEL: Final = {
    "architectures": ["Ernie4_5_MoeForCausalLM"],
    "model_type": "ernie4_5_moe",
    "num_hidden_layers": 2,
    "moe_layer_start_index": 1,
    "hidden_size": 2560,
    "intermediate_size": 12288,
    "num_attention_heads": 20,
    "num_key_value_heads": 4,
    "moe_num_experts": 64,
    "moe_k": 6,
    "moe_intermediate_size": 1536,
    "vocab_size": 103424,
    "dtype": "bfloat16",
}
_FOR_EMULATION: Final = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "moe_num_experts": 8,
    "moe_intermediate_size": 64,
    "vocab_size": 512,
}


def default_path(report: Report) -> Path | None:
    """Name the file of a run on a real chip. A run on a CPU, or of chosen checks, gets none."""
    backend = discover().backends.get(report.backend)
    if not backend or backend.ray_resource == "CPU" or report.emulated or report.selected:
        return None
    stamp = "".join(filter(str.isdigit, report.created))[:14]
    return Path(f"fd-backends-{report.backend}-{stamp}.json")


def write(path: Path, report: Report, settings: Settings) -> None:
    """Write the file at once, and again after each run of the workbench, which may fail or hang."""
    figures: dict[str, Any] = {}
    content = json.loads(report.to_json()) | {
        "system": platform.platform(),
        "all_given_up": [*_given_up(report)],
        "workbench": figures,
    }

    def save() -> None:
        write_text(path, json.dumps(content, indent=1) + "\n")

    if cause := report.problem or report.cut_short:
        figures["not run"] = cause
    save()
    if not cause:
        for name, flags in (("float", []), ("wint8", ["--quantization=wint8"])):
            figures[name] = _workbench(report.backend, settings, flags)
            save()


def _given_up(report: Report) -> Iterator[dict[str, str]]:
    """Each kernel, or mode of one, that was given up at start-up, and why."""
    for dtype, owners in report.implementations.items():
        for op, owner in owners.items():
            # A line about an opt-in option names kernels that never claimed it.
            if " " not in op and (cause := owner.partition(_REPLACED)[2]):
                yield {"dtype": dtype, "op": op, "why": cause}


def _workbench(backend: str, settings: Settings, flags: list[str]) -> dict[str, Any]:
    """Time the ops on random weights, in a process of its own."""
    from conformance_tests.kit.models.tokenizer import write_tokenizer

    if settings.emulate:  # Its times mean nothing, so it does little.
        flags = [*flags, "--emulate", "--rounds=1", "--sequences=2", "--context=8", "--prefill=8"]
    flags = flags + [f"--dtype={dtype}" for dtype in settings.dtypes[:1]]
    flags += [f"--block-size={settings.block_size}"] * bool(settings.block_size)
    with tempfile.TemporaryDirectory() as folder:
        config = _MODEL | (_FOR_EMULATION if settings.emulate else {})
        Path(folder, "config.json").write_text(json.dumps(config))
        write_tokenizer(Path(folder))
        results = Path(folder, "figures.json")
        command = [
            *python_command("fd_backends"), "bench", "--ops", f"--report={results}",
            f"--model={folder}", "--load-format=dummy", f"--backend={backend}",
            f"--device={settings.device}", *flags,
        ]  # fmt: skip
        try:
            run = subprocess.run(command, capture_output=True, errors="replace", timeout=_SECONDS)
        except subprocess.TimeoutExpired:
            return {"failed": f"it did not end within {_SECONDS} s"}
        if not results.exists():
            return {"failed": f"it ended with status {run.returncode}", "log": run.stderr[-4000:]}
        return {**json.loads(results.read_text()), "model": config, "log": run.stderr[-4000:]}
