"""`Guide`: one reply's way through a grammar. `MaskFiller` does its slow part in other threads."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Final

import numpy as np

from fd_backends.contract import Ints
from fd_backends.contract.host import usable_cpus
from fd_backends.guided import bitmask
from fd_backends.guided.grammar import Grammar, GrammarError, Matcher, Vocabulary
from fd_backends.guided.workers import Workers

GRAMMAR_FAILED: Final = "the grammar failed"
MASK_SECONDS: Final = 1.0
_PATIENCE_SECONDS: Final = 0.05  # How long a step waits for its masks before it goes on without.
_HEAD_START_SECONDS: Final = 0.005  # How long one slow mask may keep those behind it waiting.
_MASKS_PER_THREAD: Final = 64
_MOST_THREADS: Final = min(4, usable_cpus())  # Part of each mask holds the GIL.


def _room_for_a_mask(vocabulary: Vocabulary) -> Ints:
    return np.zeros(bitmask.words_for(vocabulary.end + 1), np.int32)


def next_tokens(
    matcher: Matcher, vocabulary: Vocabulary, room: Ints | None = None
) -> tuple[Ints, bool]:
    """The mask over the model's ids, and whether the reply may end here."""
    words = _room_for_a_mask(vocabulary) if room is None else room
    matcher.fill(words)
    word, bit = divmod(vocabulary.end, 32)
    last = words.item(word)
    words[word] = last & ((1 << bit) - 1)
    return words[: bitmask.words_for(vocabulary.end)], bool(last >> bit & 1)


def accepts(grammar: Grammar, vocabulary: Vocabulary, text: str) -> bool:
    """Whether the masks would let a reply be exactly this text."""
    matcher, tokens = grammar.new_matcher(), vocabulary.spell(text.encode())
    try:
        spelt = b"".join(vocabulary.tokens[token] for token in tokens) == text.encode()
        return spelt and all(map(matcher.accept, tokens)) and next_tokens(matcher, vocabulary)[1]
    except GrammarError:
        return False


class Guide:
    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self.error: str | None = None
        self.busy = False
        """A worker owns the matcher."""
        self._grammar = grammar
        self._vocabulary = vocabulary
        self._matcher: Matcher | None = None
        self._room: Ints | None = None
        self._unseen: int | None = None
        self._next: tuple[Ints, bool] | None = None
        self._started = 0.0

    def advance(self, token: int) -> None:
        self._unseen, self._next = token, None

    def claim(self) -> bool:
        """Mark the guide as busy, if its next mask is still to be made."""
        if self.busy or self._next is not None or self.error:
            return False
        self.busy, self._started = True, float("inf")
        return True

    def work(self) -> None:
        self._started = time.monotonic()
        try:
            if self._matcher is None:
                self._matcher = self._grammar.new_matcher()
                self._room = _room_for_a_mask(self._vocabulary)
            if self._unseen is not None and not self._matcher.accept(self._unseen):
                raise GrammarError(f"it refused token {self._unseen}, which its mask had allowed")
            self._next = next_tokens(self._matcher, self._vocabulary, self._room)
        except BaseException as error:  # A panic in Rust is no Exception.
            self.error = f"{GRAMMAR_FAILED}: {error}"
        self.busy = False

    def check_deadline(self) -> None:
        if self.busy and time.monotonic() - self._started > MASK_SECONDS:
            self.error = f"the grammar took more than {MASK_SECONDS:g} s for one token; simplify it"

    def mask(self) -> tuple[Ints, bool]:
        """Not a copy: a change to it lasts until `advance`."""
        assert self._next is not None
        return self._next

    def violation(self, text: str, *, cut: bool) -> str | None:
        """Why a finished reply breaks the constraint. `cut` says that a stop string ended it."""
        if cut and not accepts(self._grammar, self._vocabulary, text):
            return "a stop string ended the reply before its constraint was met"
        return self._grammar.violation(text)


class MaskFiller:
    def __init__(self) -> None:
        self._workers = Workers("fd-backends-mask", limit=64)
        self._queue: deque[Guide] = deque()
        self._drained = threading.Event()

    def start(self, guides: Sequence[Guide]) -> None:
        self._queue.extend(guide for guide in guides if guide.claim())
        for _ in range(min(-(-len(self._queue) // _MASKS_PER_THREAD), _MOST_THREADS)):
            self._workers.submit(self._drain)

    def wait(self, guides: Sequence[Guide]) -> None:
        """Return when none of the guides is busy, or after a short while."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while True:
            self._drained.clear()
            if not any(guide.busy for guide in guides) or time.monotonic() > deadline:
                return
            if not self._drained.wait(_HEAD_START_SECONDS) and self._queue:
                self._workers.submit(self._drain)

    def _drain(self) -> None:
        try:
            while True:
                self._queue.popleft().work()
        except IndexError:
            self._drained.set()
