"""The one interface behind which both grammar engines stand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from fd_backends.contract import Ints
from fd_backends.guided import bitmask


class GrammarError(Exception):
    """A constraint cannot be compiled or followed. The message is for the user."""


class UnsatisfiableError(GrammarError):
    """No reply could meet the constraint, so there is no use in trying the other engine."""

    def __init__(self, cause: str = "") -> None:
        super().__init__(f"it is unsatisfiable: {cause}" if cause else "it is unsatisfiable")


def one_line(message: object) -> str:
    """Shorten a library's error message to one line of about 400 characters at most.

    Libraries quote whole constraints in their errors. The cause stands at one end, so both ends are
    kept.
    """
    text = " ".join(str(message).split())
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


class Vocabulary:
    """Gives the grammar engines the bytes of each token id.

    A special or padding id has no bytes, and no grammar ever allows it. The exceptions are the
    markers of tool calls, such as `[TOOL_CALLS]`, which the engine bans wherever they have no use.

    The grammar engines get one such id, `end`, as their only stop token. The request's real stop
    ids follow its bit, so a grammar cannot disagree with the engine about them. An id is added for
    `end` only if every id has bytes, so that an engine's masks are usually as wide as the model's.
    """

    def __init__(self, tokens: Sequence[bytes], *, drops_first_space: bool = False) -> None:
        self.drops_first_space = drops_first_space
        """Whether a space that starts an answer is left out of its text, as in SentencePiece."""
        self.model_size = len(tokens)
        self.end = next((id_ for id_, token in enumerate(tokens) if not token), len(tokens))
        self.tokens = tokens if self.end < len(tokens) else [*tokens, b""]
        if drops_first_space and b" " not in self.tokens:  # Only the engines see this id.
            self.tokens = [*self.tokens, b" "]

    @cached_property
    def space(self) -> int:
        """The id of a lone space. There is always one if `drops_first_space` is set."""
        return self.tokens.index(b" ")

    @cached_property
    def starting_with_space(self) -> Ints:
        """The mask of the tokens whose first byte is a space."""
        spaced = np.array(self.tokens, "S1") == b" "
        return bitmask.of(np.flatnonzero(spaced).astype(np.int32), len(self.tokens))

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {token: id_ for id_, token in reversed(list(enumerate(self.tokens))) if token}

    def tokenize(self, text: bytes) -> list[int]:
        """Split `text` into tokens, always taking the longest.

        A byte that has no token is skipped.
        """
        ids, at = [], 0
        while at < len(text):
            pieces = (text[at : at + size] for size in range(32, 0, -1))
            if piece := next((piece for piece in pieces if piece in self._ids), b""):
                ids.append(self._ids[piece])
            at += len(piece) or 1
        return ids


class Matcher(Protocol):
    """Tracks one reply's place in a grammar. What may be slow releases the GIL."""

    native: Any
    """The engine's own matcher, which is what its `Batcher` works on."""
    new_batcher: Callable[[int], Batcher]
    """Makes the `Batcher` for this engine's matchers, with at most that many threads."""

    def accept(self, token: int) -> bool:
        """Advance past a token, and return whether the grammar allowed it."""

    def roll_back(self, count: int) -> None:
        """Undo the last `count` tokens. It is quick."""

    def fill(self, words: Ints) -> None:
        """Write which ids of the vocabulary, `Vocabulary.end` included, may come next."""


class Batcher(Protocol):
    """Does for many matchers of one engine, in one native call, what `Matcher` does for one."""

    def accept(self, matchers: Sequence[Any], tokens: list[int]) -> list[bool]:
        """Advance each matcher past its token, and return whether each was allowed."""

    def fill(self, matchers: Sequence[Any], words: Ints, rows: list[int]) -> None:
        """Write each matcher's mask into its row of `words`. Raises if any of them fails."""


Check = Callable[[str, bool], Future[str | None]]
"""Starts validating a reply, given its text and whether a stop string has cut it."""


def finished(violation: str | None) -> Future[str | None]:
    """Return the future of a check whose result is known already."""
    future: Future[str | None] = Future()
    future.set_result(violation)
    return future


@dataclass(frozen=True, kw_only=True, slots=True)
class Grammar:
    """A compiled constraint, which any number of replies may share."""

    engine: str
    new_matcher: Callable[[], Matcher]
    check: Check = lambda text, cut: finished(None)
    """Validates a finished reply without relying on the engine. `Guide.check` describes it."""
    warnings: tuple[str, ...] = ()
