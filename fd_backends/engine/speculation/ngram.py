"""The method `ngram`: guessing that text goes on as it did where it stood before."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Final
from weakref import WeakKeyDictionary

from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.speculation.draft import Draft, Drafter, Guess

_COMPARED_TOKENS: Final = 16  # A longer match says no more about the next token.
_TOKENS_PER_UPDATE: Final = 2048  # A long prompt is indexed over several steps, and delays none.


class NgramIndex:
    """Finds where an n-gram last stood in a request: in its prompt, or in any of its samples.

    A place is one integer, made of a sample's number and the position that follows the n-gram.
    """

    def __init__(self, prompt: tuple[int, ...], outputs: list[list[int]], sizes: range) -> None:
        self._prompt, self._outputs, self._sizes = prompt, outputs, sizes
        self._places: dict[int, int] = {}
        """By the hash of an n-gram. Whoever uses a place compares its tokens."""
        self._prompt_indexed = 0
        self._indexed = [len(prompt)] * len(outputs)
        self._turns = itertools.cycle(range(len(outputs)))

    def tokens(self, sample: int, start: int, end: int) -> list[int]:
        """A sample's tokens at some positions, counted from the start of the prompt."""
        start, length = max(0, start), len(self._prompt)
        output = self._outputs[sample][max(0, start - length) : max(0, end - length)]
        return [*self._prompt[start:end], *output]

    def update(self, sample: int) -> None:
        """Index a sample's new tokens, and those of one other, since finished ones never ask."""
        if self._prompt_indexed < len(self._prompt):
            self._prompt_indexed = self._index(0, self._prompt_indexed, len(self._prompt))
            if self._prompt_indexed < len(self._prompt):
                return
        for number in (next(self._turns), sample):
            if self._indexed[number] < (end := len(self._prompt) + len(self._outputs[number])):
                self._indexed[number] = self._index(number, self._indexed[number], end)

    def _index(self, sample: int, start: int, end: int) -> int:
        """Enter the n-grams that stand before these positions. Return how far it got."""
        end, stride = min(end, start + _TOKENS_PER_UPDATE), len(self._outputs)
        for size in self._sizes:
            first = max(start, size)
            tokens = self.tokens(sample, first - size, end - 1)
            ngrams = zip(*(tokens[offset:] for offset in range(size)), strict=False)
            places = itertools.count(first * stride + sample, stride)
            self._places.update(zip(map(hash, ngrams), places, strict=False))
        return end

    def find(self, recent: list[int]) -> tuple[int, int] | None:
        """The sample and the position that follow the longest known ending of these tokens."""
        for size in reversed(self._sizes):
            if (place := self._places.get(hash(tuple(recent[-size:])))) is not None:
                position, sample = divmod(place, len(self._outputs))
                return sample, position
        return None


@dataclass(slots=True)
class _Reader:
    """One sample's use of its request's index."""

    index: NgramIndex
    sample: int
    source: tuple[int, int] | None = None
    """The sample that it last copied from, and by how many positions that text lay behind."""


class NgramDrafter(Drafter):
    """Looks a sequence's last tokens up. A guess costs the same however long the texts are."""

    def __init__(self, min_size: int, max_size: int) -> None:
        self._sizes = range(min_size, max_size + 1)
        self._readers = WeakKeyDictionary[Sequence, _Reader]()

    def add(self, samples: list[Sequence]) -> None:
        index = NgramIndex(samples[0].prompt, [one.output for one in samples], self._sizes)
        self._readers.update({one: _Reader(index, number) for number, one in enumerate(samples)})

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        return [self._guess(draft) for draft in drafts]

    def _guess(self, draft: Draft) -> Guess | None:
        """Of the latest match and the passage that is being copied, the longer match wins."""
        reader, length = self._readers[draft.sequence], draft.sequence.length
        index, position = reader.index, length + len(draft.tokens)
        index.update(reader.sample)
        recent = index.tokens(reader.sample, length - _COMPARED_TOKENS, length) + draft.tokens
        copied = reader.source and (reader.source[0], position - reader.source[1])
        best, longest = None, self._sizes.start - 1
        for sample, place in filter(None, (copied, index.find(recent))):
            start = max(0, place - _COMPARED_TOKENS)
            there = index.tokens(sample, start, place + 1)
            if sample == reader.sample and place >= length:  # A loop runs on into the draft.
                there += draft.tokens[max(0, start - length) : place + 1 - length]
            if place < 0 or len(there) <= place - start:
                continue
            if (matched := _common_ending(there[:-1], recent)) > longest:
                best, longest, reader.source = there[-1], matched, (sample, position - place)
        if best is None:
            return None
        kind = longest if longest < 4 else 1 << longest.bit_length() - 1
        return Guess(best, ("ngram", kind), prior=kind / (kind + 4))


def _common_ending(one: list[int], other: list[int]) -> int:
    pairs = enumerate(zip(reversed(one), reversed(other), strict=False))
    return next((count for count, (a, b) in pairs if a != b), min(len(one), len(other)))
