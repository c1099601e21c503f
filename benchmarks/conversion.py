"""What `quantization="convert"` adds to the KL divergence: `python -m benchmarks.conversion`.

Only the weights are rounded. The model runs in transformers, in float32, so no kernel plays a part.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import torch
import typer
from transformers import AutoModelForCausalLM

from benchmarks.accuracy import mean_divergence, passages
from benchmarks.memory import MODEL
from benchmarks.peers.models import Model
from fd_backends.contract import Floats, QuantizedFormat
from fd_backends.ops import NumpyOps

Rounding = Callable[[Floats], Floats]


def _rounded(weight: Floats, format: QuantizedFormat) -> Floats:
    return NumpyOps().round_weights(weight, format).dequantize(format)


def _to_int8(weight: Floats, group_size: int | None) -> Floats:
    """Without a size, each row is one group."""
    return _rounded(weight, QuantizedFormat(codes="int8", group_size=group_size or weight.shape[1]))


def _to_fp8(weight: Floats) -> Floats:
    """With a scale for each row."""
    scales = np.abs(weight).max(axis=1, keepdims=True) / np.float32(448)
    return np.asarray((weight / scales).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * scales)


def _logits(folder: Path, texts: list[list[int]], *roundings: Rounding) -> list[Floats]:
    """Round the matrices of the model's layers in each way in turn, and run it on the texts."""
    loaded = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for name, weight in loaded.named_parameters():
            for rounding in roundings if ".layers." in name and weight.ndim == 2 else ():
                weight.copy_(torch.from_numpy(rounding(weight.detach().numpy())))
        return [loaded(torch.tensor([tokens])).logits[0].numpy() for tokens in texts]


def _divergence(reference: list[Floats], found: list[Floats]) -> str:
    return f"{statistics.mean(map(mean_divergence, reference, found)):.2g}"


def main(name: str = MODEL) -> None:
    """Print each stored format's divergence from the float model, and each conversion's from it."""
    folder = Model(name).checkpoint()
    logits = partial(_logits, folder, passages(folder))
    exact = logits()
    int4 = partial(_rounded, format=QuantizedFormat(codes="int4", group_size=32))
    formats: dict[str, Rounding] = {"int4 in groups of 32": int4, "FP8": _to_fp8}
    for title, store in formats.items():
        stored = logits(store)
        groups, rows = (
            _divergence(stored, logits(store, partial(_to_int8, group_size=size)))
            for size in (64, None)
        )
        print(f"{title}: {_divergence(exact, stored)}; to groups of 64: {groups}; to rows: {rows}")


if __name__ == "__main__":
    typer.run(main)
