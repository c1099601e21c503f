"""transformers in a bare loop, which is faster than its `generate`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from benchmarks.peers.engines.base import Engine


class Transformers(Engine):
    """A checkpoint in one of torch's float types."""

    def __init__(self, path: Path, threads: int, dtype: str) -> None:
        import torch
        import transformers

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        transformers.logging.disable_progress_bar()
        self._torch = torch
        self._model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=dtype)
        self._last: Any = None

    def reset(self, sequences: int, length: int) -> None:
        self._last = None

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        self._last = self._model(self._torch.tensor(prompts), logits_to_keep=1)
        return [*self._last.logits[:, -1].argmax(-1).tolist()]

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            tokens, cache = self._last.logits.argmax(-1), self._last.past_key_values
            self._last = self._model(tokens, past_key_values=cache)

    def weight_bytes(self) -> int:
        return int(self._model.get_memory_footprint())

    def score(self, prompt: list[int]) -> None:
        ids = self._torch.tensor([prompt])
        logits = self._model(ids, use_cache=False).logits[0, :-1].float()
        logits.log_softmax(-1).gather(1, ids[0, 1:, None]).tolist()
