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
        self._new_cache = transformers.DynamicCache
        self._cache: Any = None
        self._tokens: Any = None

    def reset(self, sequences: int, length: int) -> None:
        self._cache = self._new_cache(config=self._model.config)

    def _step(self, tokens: Any) -> None:
        # The cache goes by position, since its keyword differs between versions.
        logits = self._model(tokens, None, None, self._cache, logits_to_keep=1).logits
        self._tokens = logits.argmax(-1)

    def prefill(self, prompts: list[list[int]]) -> list[int]:
        self._step(self._torch.tensor(prompts))
        return [*self._tokens[:, 0].tolist()]

    def decode(self, steps: int) -> None:
        for _ in range(steps):
            self._step(self._tokens)

    def weight_bytes(self) -> int:
        return int(self._model.get_memory_footprint())

    def score(self, prompt: list[int]) -> None:
        ids = self._torch.tensor([prompt])
        logits = self._model(ids, use_cache=False).logits[0, :-1].float()
        logits.log_softmax(-1).gather(1, ids[0, 1:, None]).tolist()
