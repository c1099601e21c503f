"""Scores as arrays, while they are gathered and cached, and as the `Logprob`s that users get."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Ints, LogprobQuery, Scores
from fd_backends.engine.outputs.results import Logprob, RequestOutput
from fd_backends.sampling.settings import RowQuery
from fd_backends.tokenizer.token_table import TokenTable

HostScores = Scores[NDArray[Any]]
Entries = dict[int, Logprob]
"""One position's logprobs: the token itself, then the top ones in order."""

_LOGPROBS_AT_ONCE: Final = 4096
_MAX_CACHED_TOP_K: Final = 128  # Wider scores would rival a block's keys and values in size.


def to_entries(
    tokens: Ints, scores: HostScores, rows: Ints | slice, top_k: int, table: TokenTable
) -> list[Entries]:
    """The entries of some rows of `scores`, whose own tokens are `tokens[rows]`.

    A step makes thousands of `Logprob`s, so no Python statement runs for each of them.
    """
    own = tokens[rows, None], scores.logprobs[rows, None], scores.ranks[rows, None]
    top_ranks = np.broadcast_to(np.arange(1, top_k + 1), (len(own[0]), top_k))
    top = scores.top_ids[rows, :top_k], scores.top_logprobs[rows, :top_k], top_ranks
    repeats = top[0] == own[0]  # A token among the top ones keeps its own value and first place.
    ids, logprobs, ranks = (
        np.concatenate([first, np.where(repeats, first, rest)], axis=1).ravel().tolist()
        for first, rest in zip(own, top, strict=True)
    )
    texts, pieces = map(table.texts.__getitem__, ids), map(table.pieces.__getitem__, ids)
    pairs = zip(ids, map(Logprob, logprobs, ranks, texts, pieces), strict=True)
    return [dict(islice(pairs, top_k + 1)) for _ in range(len(own[0]))]


def logprobs_by_row(
    query: LogprobQuery, scores: HostScores, tokens: Ints, table: TokenTable
) -> Iterator[tuple[int, tuple[Entries, float]]]:
    """Each row of a step that asked and drew a token, with its entries and its entropy."""
    top_ks = np.where((tokens >= 0) & (tokens < table.size), query.top_k, -1)
    groups = []
    for top_k in set(top_ks.tolist()) - {-1}:
        rows = np.flatnonzero(top_ks == top_k).astype(np.int32)
        entries = to_entries(tokens, scores, rows, top_k, table)
        answers = zip(entries, scores.entropy[rows].tolist(), strict=True)
        groups.append(zip(rows.tolist(), answers, strict=True))
    return chain.from_iterable(groups)


@dataclass(frozen=True, slots=True)
class BlockScores:
    """The scores of the tokens in one cached block. The first came from the block before."""

    query: RowQuery
    scores: HostScores


class PromptScores:
    """Collects one prompt's scores. Writing a token's again, as after preemption, does nothing."""

    def __init__(self, query: RowQuery, length: int) -> None:
        self.query = query
        self.filled = 1
        """Tokens before this one have their scores. The very first has none."""
        self._length = length
        self._arrays: HostScores | None = None

    @property
    def complete(self) -> bool:
        """Whether every token has its score."""
        return self.filled == self._length

    def write(self, first_token: int, scores: HostScores) -> None:
        """Take the scores of the tokens from `first_token` on, unless that would leave a gap."""
        end, k = first_token + len(scores.logprobs), self.query.top_k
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
        """Whether the scores are small enough for the prefix cache to keep."""
        return self.query.top_k <= _MAX_CACHED_TOP_K

    def for_block(self, start: int, end: int) -> BlockScores | None:
        """A copy of one block's scores for the prefix cache, if they are all there."""
        if self._arrays is None or end > self.filled or not self.cacheable:
            return None
        return BlockScores(self.query, Scores(*(array[start:end].copy() for array in self._arrays)))

    def entries(self, prompt: Sequence[int], table: TokenTable) -> Iterator[Entries | None]:
        """The logprobs that a caller gets for each token, of which the first has None.

        They are built as they are read, a few thousand at a time.
        """
        yield None
        if self._arrays is None:
            return
        tokens, top_k = np.array(prompt, np.int32), self.query.top_k
        rows = max(1, _LOGPROBS_AT_ONCE // (top_k + 1))
        for start in range(1, len(tokens), rows):
            yield from to_entries(tokens, self._arrays, slice(start, start + rows), top_k, table)

    def entropy(self) -> list[float]:
        """The entropy at each token but the first."""
        return [] if self._arrays is None else self._arrays.entropy[1:].tolist()


@dataclass(frozen=True, slots=True)
class UnbuiltLogprobs:
    """Stands in a result for its `prompt_logprobs`, which take too long to build between steps.

    The engine loop hands these out. `LLM` and `AsyncLLM` build the list in another thread, and the
    server writes its reply straight from the iterator, so it never holds them all as objects.
    """

    entries: Callable[[], Iterator[Entries | None]]

    def __iter__(self) -> Iterator[Entries | None]:
        return self.entries()


def build_prompt_logprobs(output: RequestOutput) -> RequestOutput:
    """Replace a result's `UnbuiltLogprobs` by the list that users get."""
    if output.prompt_logprobs:
        output.prompt_logprobs = list(output.prompt_logprobs)
    return output
