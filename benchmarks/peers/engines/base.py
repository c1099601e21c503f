"""What the benchmark needs of each engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Final

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
CACHE_TOKENS: Final = 4608
"""What a paged cache is given room for: the longest prompt, and every round's new tokens."""
MAX_SEQUENCES: Final = 16


class Engine(ABC):
    """One loaded model, which decodes greedily. Each call returns when its tokens are known."""

    @abstractmethod
    def reset(self, sequences: int, length: int) -> None:
        """Drop all sequences, and get ready for so many new ones of at most this length."""

    @abstractmethod
    def prefill(self, prompts: list[list[int]]) -> list[int]:
        """Start a sequence for each prompt, and return the first tokens."""

    @abstractmethod
    def decode(self, steps: int) -> None:
        """Give each sequence so many more tokens."""

    @abstractmethod
    def weight_bytes(self) -> int:
        """Return the size of the weights."""

    def close(self) -> None:
        """Get ready for the end of the process."""

    def logits(self, tokens: list[int], every: int) -> Logits:
        """Return the logits at every so many positions, from the first on."""
        raise NotImplementedError(f"{type(self).__name__} gives no logits")

    def score(self, prompt: list[int]) -> None:
        """Compute the logprob of each token of a prompt."""
        raise NotImplementedError(f"{type(self).__name__} gives no prompt logprobs")
