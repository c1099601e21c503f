"""What each `kv_cache_dtype` adds to the KL divergence: `python -m benchmarks.cache_accuracy`.

`fd_backends/runner/cache_type.py` chooses `auto` by these figures.
"""

from __future__ import annotations

import inspect
import textwrap
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated, Final

import typer
from tokenizers import Tokenizer

from benchmarks.accuracy import logits, mean_divergence
from benchmarks.peers.contenders import CONTENDERS
from benchmarks.peers.models import Model
from fd_backends.contract import Floats

MODELS: Final = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "ibm-granite/granite-4.0-350m",
)
_CASES: Final = {
    "16-bit": ("int8",),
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


def _compare(model: Model, tokens: list[int], q8_0: bool) -> None:
    one_step = {"max_num_batched_tokens": len(tokens), "max_num_seqs": -(-len(tokens) // _EVERY)}

    def ours(mode: str, cache: str) -> Floats:
        return logits(CONTENDERS[mode], model, [tokens], _EVERY, kv_cache_dtype=cache, **one_step)[
            0
        ]

    reference = ours("16-bit", "float32")
    if q8_0 and model.config()["model_type"] != "llama":
        print(f"{model.title}, Q8_0: not measured, because it is not a Llama")
    elif q8_0:
        [found] = logits(CONTENDERS["llama-Q8_0"], model, [tokens], _EVERY)
        print(f"{model.title}, Q8_0: {mean_divergence(reference, found):.5f}")
    for mode, caches in _CASES.items():
        cells = (f"{one} {mean_divergence(reference, ours(mode, one)):.5f}" for one in caches)
        print(f"{model.title}, {mode}: {', '.join(cells)}", flush=True)


def main(
    models: Annotated[list[str] | None, typer.Argument(help="Names on the hub.")] = None,
    length: Annotated[int, typer.Option(min=16, max=4096, help="The tokens in the text.")] = 2048,
    q8_0: Annotated[bool, typer.Option(help="Add llama.cpp's Q8_0, for each Llama.")] = False,
) -> None:
    """Print the divergence from the 16-bit model with a float32 cache, in nats."""
    for model in map(Model, models or MODELS):
        _compare(model, long_text(model.checkpoint(), length), q8_0)


if __name__ == "__main__":
    typer.run(main)
