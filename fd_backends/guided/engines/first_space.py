"""The first token of an answer, for tokenizers that drop the space with which a text starts.

SentencePiece writes "Yes" as "▁Yes". So the grammar is compiled with one space in front, which the
first token either brings, or else is given.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fd_backends.contract import Ints
from fd_backends.guided.grammar import Matcher, Vocabulary


class FirstSpaceMatcher:
    """The `Matcher` for a grammar that has been given a first space, which a reply may leave out.

    It may join a batch only once it has accepted its first token.
    """

    def __init__(self, new_matcher: Callable[[], Matcher], vocabulary: Vocabulary) -> None:
        self._new_matcher, self._vocabulary = new_matcher, vocabulary
        self._matcher = new_matcher()
        self._has_started = False
        self.native: Any = self._matcher.native
        self.new_batcher = self._matcher.new_batcher

    def accept(self, token: int) -> bool:
        """Advance past a token, and return whether the grammar allowed it."""
        is_first, self._has_started = not self._has_started, True
        if is_first and not self._vocabulary.tokens[token].startswith(b" "):
            self._matcher.accept(self._vocabulary.space)
        return self._matcher.accept(token)

    def roll_back(self, count: int) -> None:
        """Undo the last `count` tokens, of which the reply's first must not be one."""
        self._matcher.roll_back(count)

    def fill(self, words: Ints) -> None:
        """Write the mask of the tokens that may come next."""
        self._matcher.fill(words)
        if not self._has_started:
            past_space, more = self._new_matcher(), np.zeros_like(words)
            past_space.accept(self._vocabulary.space)
            past_space.fill(more)
            words |= more & ~self._vocabulary.starting_with_space
