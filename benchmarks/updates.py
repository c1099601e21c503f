"""Times each kind of weight update on `cpu`: `python -m benchmarks.updates`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Annotated

import torch
import typer
from safetensors.torch import load_file

from fd_backends import LLM, LoraAdapter, SamplingParams
from fd_backends.contract import weight_files
from fd_backends.engine.lifecycle.model_files import ModelFiles

_RANK = 16


def _adapter(tensors: dict[str, torch.Tensor]) -> LoraAdapter:
    """A random adapter on every projection of every layer."""
    random, parts = torch.Generator().manual_seed(0), {}
    for name, tensor in tensors.items():
        if name.endswith("_proj.weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), tensor.shape
            parts[f"{module}.lora_A.weight"] = torch.randn(_RANK, inputs, generator=random) / 100
            parts[f"{module}.lora_B.weight"] = torch.randn(outputs, _RANK, generator=random) / 100
    return LoraAdapter(parts, {"r": _RANK, "lora_alpha": _RANK})


def main(
    model: Annotated[str, typer.Option()] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    rounds: Annotated[int, typer.Option(min=1)] = 3,
) -> None:
    """Print the median time of each update, from its first call to the next request's token."""
    with LLM(model, backend="cpu", num_blocks=256) as llm:
        folder = ModelFiles(model, None).folder
        tensors = {
            name: one for path in weight_files(folder) for name, one in load_file(path).items()
        }
        adapter = _adapter(tensors)

        def in_pieces() -> None:
            with llm.begin_weight_update() as update:
                for name, tensor in tensors.items():
                    update.add(name, tensor)

        def only_the_adapter() -> None:
            llm.sleep(level=2)  # Two copies in float32 would need much memory.
            llm.update_weights(adapter)
            llm.wake_up()

        updates: dict[str, Callable[[], object]] = {
            "a dict of tensors": lambda: llm.update_weights(tensors),
            "one tensor at a time": in_pieces,
            "a folder": lambda: llm.update_weights(folder),
            f"an adapter of rank {_RANK}": only_the_adapter,
        }
        for name, update in updates.items():
            seconds = []
            for _ in range(rounds):
                start = time.perf_counter()
                update()
                llm.generate([1], SamplingParams(max_tokens=1), use_tqdm=False)
                seconds.append(time.perf_counter() - start)
            print(f"{name}: {statistics.median(seconds):.1f} s", flush=True)


if __name__ == "__main__":
    typer.run(main)
