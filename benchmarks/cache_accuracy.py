"""What each `kv_cache_dtype` adds to the KL divergence: `python -m benchmarks.cache_accuracy`.

`fd_backends/runner/cache_type.py` chooses `auto` by these figures.
"""

from __future__ import annotations

import inspect
import tempfile
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Any, Final

import numpy as np
import typer
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

from benchmarks.accuracy import mean_divergence
from benchmarks.contenders import LlamaCpp
from fd_backends import LLM
from fd_backends.contract import BatchLayout, Floats, LogitEdits, StepBatch
from fd_backends.ops import usable_cpus

MODELS: Final = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
)
_CASES: Final = {
    None: ("int8",),
    "w8a8": ("float32", "float16", "int8"),
    "w4a8": ("float32", "float16", "int8"),
}
_EVERY: Final = 4  # Logits are compared at every fourth position, which keeps them in memory.


def long_text(folder: Path, length: int) -> list[int]:
    """Tokenize a chapter of Python's documentation, and then a module. Each gives half."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = " ".join(topics["specialnames"].split()), inspect.getsource(textwrap)
    ids = [id_ for text in texts for id_ in tokenizer.encode(text).ids[: length // 2]]
    if len(ids) < length:
        raise typer.BadParameter(f"the texts give only {len(ids)} tokens")
    return ids


def logits(folder: Path, tokens: list[int], quantization: Any, cache: Any) -> Floats:
    """Return some positions' logits from one step, whose keys are rounded as any others are."""
    rows, blocks = np.arange(len(tokens), dtype=np.int32), -(-len(tokens) // 16)
    layout = BatchLayout(
        positions=rows,
        slot_mapping=rows,
        query_starts=np.array([0, len(rows)], np.int32),
        seq_lens=np.array([len(rows)], np.int32),
        block_tables=rows[None, :blocks],
    )
    sampled = rows[::_EVERY].copy()
    batch = StepBatch(token_ids=np.array(tokens, np.int32), layout=layout, sample_rows=sampled)
    with LLM(
        folder,
        backend="cpu",
        quantization=quantization,
        kv_cache_dtype=cache,
        max_model_len=len(tokens),
        max_num_batched_tokens=len(tokens),
        max_num_seqs=len(sampled),
        num_blocks=blocks + 1,
    ) as llm:
        runner = llm.engine.runner
        return runner.read_logits(runner.forward(batch), LogitEdits(), rows[: len(sampled)])


def q8_0_logits(folder: Path, tokens: list[int]) -> Floats:
    """Return llama.cpp's logits at the same positions, with Q8_0 weights and its float16 cache."""
    from benchmarks.gguf_file import quantize_gguf, write_gguf

    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(folder, original := Path(scratch, "F16.gguf"), "f16")
        quantize_gguf(original, path := original.with_stem("Q8_0"), "Q8_0")
        return LlamaCpp(path, False, usable_cpus()).sampled_logits(tokens, _EVERY)


def main(
    models: Annotated[list[str] | None, typer.Argument(help="Hub names or folders.")] = None,
    length: Annotated[int, typer.Option(min=16, help="The tokens in the text.")] = 2048,
    q8_0: Annotated[bool, typer.Option(help="Add llama.cpp's Q8_0. It needs a Llama.")] = False,
) -> None:
    """Print the divergence from the 16-bit model with a float32 cache, in nats."""
    for model in models or MODELS:
        files = ["*.json", "model*.safetensors"]
        folder = Path(
            model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
        )
        tokens = long_text(folder, length)
        reference = logits(folder, tokens, None, "float32")
        if q8_0:
            print(f"{model}, Q8_0: {mean_divergence(reference, q8_0_logits(folder, tokens)):.5f}")
        for mode, caches in _CASES.items():
            found = (
                mean_divergence(reference, logits(folder, tokens, mode, one)) for one in caches
            )
            cells = (f"{cache} {value:.5f}" for cache, value in zip(caches, found, strict=True))
            print(f"{model}, {mode or '16-bit'}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    typer.run(main)
