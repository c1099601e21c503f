"""The sampling hooks that ship with the project. They are installed like any plugin's."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import numpy as np

from fd_backends.contract import Ints, hookimpl
from fd_backends.guided import bitmask
from fd_backends.sampling.hooks import Edits, Observer, Processor, SampledToken, SequenceView
from fd_backends.support import checks


class ThinkingBudget(Processor):
    """Makes the model end its thinking once it has drawn `max_tokens` tokens there."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens = checks.integer("max_tokens", max_tokens, 0)

    def start(self, sequence: SequenceView) -> None:
        if sequence.end_of_thinking_id is None:
            raise ValueError(
                "the model has no </think> mark; name its own with the option reasoning_end"
            )

    def edits(self, sequence: SequenceView) -> Edits | None:
        spent, end = sequence.thinking_tokens, sequence.end_of_thinking_id
        if spent is None or end is None or spent < self._max_tokens:
            return None
        return Edits(allow=[end])


class EntropySummary(Observer):
    """Reports the count, mean, least and greatest of a reply's per-token entropies."""

    name = "entropy_summary"

    def start(self, sequence: SequenceView) -> None:
        sequence.state["entropies"] = []

    def observe(self, sequence: SequenceView, token: SampledToken) -> None:
        sequence.state["entropies"].append(token.entropy)

    def result(self, sequence: SequenceView) -> dict[str, float | None]:
        entropies = sequence.state["entropies"]
        return {
            "count": len(entropies),
            "mean": math.fsum(entropies) / len(entropies) if entropies else None,
            "min": min(entropies, default=None),
            "max": max(entropies, default=None),
        }


@hookimpl
def fd_backends_get_sampling_hooks() -> dict[str, Callable[..., object]]:
    """Register the built-in hooks under the names by which requests ask for them."""
    return {"thinking_budget": ThinkingBudget, "entropy_summary": EntropySummary}


class BannedTokens(Processor):
    """A logits processor that bans the same tokens at every step.

    Its bans become one mask, which `SamplingState` applies, so their number costs a step nothing.
    """

    def __init__(self, token_ids: Iterable[int]) -> None:
        self._banned = np.unique(np.fromiter(token_ids, np.int64))
        self._masks: dict[int, Ints] = {}

    def mask(self, vocab_size: int) -> Ints:
        """The mask of the tokens that are left."""
        if vocab_size not in self._masks:
            if ((self._banned < 0) | (self._banned >= vocab_size)).any():
                raise ValueError(f"the banned token ids must be from 0 to {vocab_size - 1}")
            allowed = np.delete(np.arange(vocab_size, dtype=np.int32), self._banned)
            self._masks[vocab_size] = bitmask.of(allowed, vocab_size)
        return self._masks[vocab_size]

    def edits(self, sequence: SequenceView) -> None:
        return None
