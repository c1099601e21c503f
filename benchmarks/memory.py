"""Peak memory, each case in a new process: `python -m benchmarks.memory`. Linux only."""

from __future__ import annotations

import json
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOE_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def peak_bytes() -> int:
    """Return this process's peak memory. Unlike `getrusage`, it leaves out the parent's."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _imports() -> int:
    import transformers

    import fd_backends.runner  # noqa: F401

    _ = transformers.TokenizersBackend, transformers.LlamaConfig  # It imports on first use.
    return peak_bytes()


def _serving(sequences: int, prompt: int, rounds: int, model: str = MODEL) -> str:
    from huggingface_hub import hf_hub_download

    from fd_backends import LLM
    from fd_backends.cli.workloads import decode_rate, prefill_rate

    imports = _imports()
    llm = LLM(model, backend="cpu")
    for _ in range(rounds):
        decode_rate(llm, sequences, prompt, 64)
        prefill_rate(llm, 512, scored=True)
    config = json.loads(Path(hf_hub_download(model, "config.json")).read_bytes())
    head_dim = config["hidden_size"] // config["num_attention_heads"]
    kv = (
        max(512, sequences * (prompt + 64))
        * 8
        * config["num_hidden_layers"]
        * config["num_key_value_heads"]
        * head_dim
    )
    weights, peak = Path(hf_hub_download(model, "model.safetensors")).stat().st_size, peak_bytes()
    parts = f"imports {imports / 1e6:.0f} + weights {weights / 1e6:.0f} + KV in use {kv / 1e6:.0f}"
    return (
        f"{model}, {rounds} x {sequences} sequences of {prompt} + 64 tokens: "
        f"{peak / 1e6:.0f} MB = {parts} "
        f"+ {(peak - imports - weights - kv) / 1e6:.0f} (target: 300)"
    )


def _scoring(backend: str) -> str:
    from fd_backends import LLM, SamplingParams

    config = {
        "architectures": ["LlamaForCausalLM"], "vocab_size": 152_064, "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8200,
    }  # fmt: skip
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        llm = LLM(
            folder,
            backend=backend,
            load_format="dummy",
            enable_prefix_caching=False,
            max_num_batched_tokens=8192,
        )
    llm.generate([[*range(8192)]], SamplingParams(max_tokens=1))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to what is in use now.
    before = peak_bytes()
    llm.generate([[*range(8192)]], SamplingParams(max_tokens=0, prompt_logprobs=5))
    return (
        f"{backend}: scoring 8,192 tokens over 152,064 ids in one step adds "
        f"{(peak_bytes() - before) / 1e6:.0f} MB (target: 300)"
    )


def _in_new_process(case: Callable[..., str], *arguments: object) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(process.submit(case, *arguments).result(), flush=True)


if __name__ == "__main__":
    for shape in ((1, 128, 1), (1, 128, 12), (16, 128, 3), (1, 4096, 1)):
        _in_new_process(_serving, *shape)
    for shape in ((1, 128, 1), (16, 128, 1)):
        _in_new_process(_serving, *shape, MOE_MODEL)
    for name in ("cpu", "torch-cpu", "numpy"):
        _in_new_process(_scoring, name)
