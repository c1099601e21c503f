"""Scores as arrays, while they are gathered and cached, and as the `Logprob`s that users get."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Scores
from fd_backends.engine.outputs import Logprob
from fd_backends.engine.token_table import TokenTable
from fd_backends.sampling.settings import Question

HostScores = Scores[NDArray[Any]]
ScoreRow = tuple[float, int, list[int], list[float], float]
"""One row of `Scores`, in Python's types."""

_MOST_CACHED_TOP_K: Final = 128  # Wider scores would rival a block's keys and values in size.


def score_rows(scores: HostScores) -> list[ScoreRow]:
    return list(zip(*(array.tolist() for array in scores), strict=True))


def to_logprobs(token: int, row: ScoreRow, top_k: int, table: TokenTable) -> dict[int, Logprob]:
    logprob, rank, top_ids, top_logprobs, _ = row
    texts, pieces = table.texts, table.pieces
    entries = {token: Logprob(logprob, rank, texts[token], pieces[token])}
    for place in range(top_k):
        if (id_ := top_ids[place]) != token:
            entries[id_] = Logprob(top_logprobs[place], place + 1, texts[id_], pieces[id_])
    return entries


@dataclass(frozen=True, slots=True)
class BlockScores:
    """The scores of the tokens in one cached block. The first came from the block before."""

    question: Question
    scores: HostScores


class PromptScores:
    """One prompt's scores. Writing a token's again changes nothing, so replay is harmless."""

    def __init__(self, question: Question, length: int) -> None:
        self.question = question
        self.filled = 1
        """Tokens before this one have their scores. The very first has none."""
        self._length = length
        self._arrays: HostScores | None = None

    @property
    def complete(self) -> bool:
        return self.filled == self._length

    def write(self, first_token: int, scores: HostScores) -> None:
        end, k = first_token + len(scores.logprobs), self.question.top_k
        if not first_token <= self.filled < end:
            return
        if self._arrays is None:
            self._arrays = Scores(
                *(np.zeros((self._length, k)[: array.ndim], array.dtype) for array in scores)
            )
        for mine, given in zip(self._arrays, scores, strict=True):
            mine[self.filled : end] = (given[:, :k] if given.ndim == 2 else given)[
                self.filled - first_token :
            ]
        self.filled = end

    @property
    def cacheable(self) -> bool:
        return self.question.top_k <= _MOST_CACHED_TOP_K

    def for_block(self, start: int, end: int) -> BlockScores | None:
        if self._arrays is None or end > self.filled or not self.cacheable:
            return None
        return BlockScores(
            self.question, Scores(*(array[start:end].copy() for array in self._arrays))
        )

    def rows(self) -> list[ScoreRow]:
        """For each token but the first."""
        return [] if self._arrays is None else score_rows(self._arrays)[1:]
