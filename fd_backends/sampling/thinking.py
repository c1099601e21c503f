"""Follows whether a reasoning model is thinking, through the marks that open and end its thinking.

A mark is one token of the model, or else a text that it may write with any tokens.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final, NamedTuple

import numpy as np

from fd_backends.contract import Ints

_NO_IDS: Final = np.empty(0, np.int32)


class Phase(Enum):
    """Whether a reasoning model is still thinking, or has gone on to its answer."""

    UNDECIDED = auto()
    """The reply's start decides: some models open their thinking themselves."""
    THINKING = auto()
    ANSWERING = auto()


class Thought(NamedTuple):
    """Says of a token that it is thinking, or part of a mark."""

    is_last: bool = False
    answer_bytes: int = 0
    """How many bytes of the last token follow the mark, and so start the answer."""


@dataclass(frozen=True, slots=True)
class Mark:
    """What a model writes to open or to end its thinking."""

    text: bytes
    token: int | None
    """Its id, if it is one added token. Its text then means nothing when written in pieces."""
    next_tokens: Sequence[int] = ()
    """For each number of its bytes that are written, the longest token that goes on with it."""
    overrunning: Sequence[Ints] = ()
    """For each such number, the tokens that would complete it and add more than white space."""

    @classmethod
    def in_pieces(cls, text: bytes, pieces: Sequence[bytes]) -> Mark | None:
        """Make a mark that takes several tokens. None if the vocabulary cannot spell it."""
        rests = [text[written:] for written in range(len(text))]
        inside = {piece: id_ for id_, piece in enumerate(pieces) if piece and piece in text}
        longest = [max(filter(rest.startswith, inside), key=len, default=b"") for rest in rests]
        written = 0
        while written < len(text):
            if not longest[written]:
                return None
            written += len(longest[written])
        candidates = [(id_, piece) for id_, piece in enumerate(pieces) if text[-1] in piece[:-1]]
        overrunning = [
            [
                id_
                for id_, piece in candidates
                if (text[:written] + piece).partition(text)[2].strip()
            ]
            for written in range(len(text))
        ]
        next_tokens = [inside.get(piece, inside[longest[0]]) for piece in longest]
        return cls(text, None, next_tokens, [np.array(ids, np.int32) for ids in overrunning])

    def written_in(self, text: bytes) -> int:
        """How many of the mark's first bytes stand at the end of a text."""
        sizes = range(min(len(text), len(self.text) - 1), 0, -1)
        return next((size for size in sizes if text.endswith(self.text[:size])), 0)


@dataclass(frozen=True, kw_only=True, slots=True)
class ThinkingMarks:
    """The marks that open and end a model's thinking. Each is None if the model lacks it."""

    start: Mark | None = None
    end: Mark | None = None
    pieces: Sequence[bytes] = field(default=(), repr=False)
    """The bytes of each token id."""

    def first_phase(
        self, prompt: Sequence[int], special: Container[int], enabled: bool | None
    ) -> Phase:
        """Return the phase in which a reply starts, from `enabled` or else from the prompt.

        A mark counts only in the prompt's last turn, which no other special token follows.
        """
        if enabled is not None:
            return Phase.THINKING if enabled else Phase.ANSWERING
        if self.end is None:
            return Phase.ANSWERING
        marks = [(self.end, Phase.ANSWERING), *[(self.start, Phase.THINKING)] * bool(self.start)]
        following, reach = b"", max(len(mark.text) for mark, _ in marks if mark)
        for token in reversed(prompt):
            following = self.pieces[token] + following[:reach]
            for mark, phase in marks:
                if mark and (mark.text in following if mark.token is None else token == mark.token):
                    return phase
            if token in special and not any(m and self.pieces[token] in m.text for m, _ in marks):
                break
        return Phase.UNDECIDED if self.start else Phase.ANSWERING


class ThinkingTracker:
    """Follows one reply through its thinking, and says which of its bytes belong to the answer."""

    def __init__(self, marks: ThinkingMarks, phase: Phase) -> None:
        self.phase = phase
        self.written = 0
        """How many bytes of the awaited mark the reply ends with."""
        self.is_unsure = False
        """Whether later tokens may still show the reply's end to be a mark, or to precede one."""
        self.skips_thinking = False
        """Whether `required_tokens` apply even without a grammar, to keep it from thinking."""
        self._marks = marks

    @property
    def _awaited(self) -> Mark | None:
        return self._marks.start if self.phase is Phase.UNDECIDED else self._marks.end

    def next_token(self, mark: Mark) -> int:
        """The token that starts one of the marks, or goes on with what the reply has of it."""
        written = self.written if mark is self._awaited else 0
        return mark.next_tokens[written] if mark.token is None else mark.token

    @property
    def overrunning_tokens(self) -> Ints:
        """The tokens that would end the thinking, and start on the answer too."""
        end = self._marks.end
        return end.overrunning[self.written] if end and end.token is None else _NO_IDS

    @property
    def required_tokens(self) -> Ints | None:
        """The only tokens that may come next in a guided reply's thinking, if not all may."""
        return None

    def advance(self, token: int) -> Thought | None:
        """Follow a token. Return None if it is part of the answer, or may still turn out to be."""
        mark = self._awaited
        assert mark is not None
        text = mark.text[: self.written] + self._marks.pieces[token]
        if self.phase is Phase.UNDECIDED:
            return self._decide(mark, token, text.lstrip())
        return self._think(mark, token, text)

    def _think(self, mark: Mark, token: int, text: bytes) -> Thought:
        if mark.token is None:
            _, found, rest = text.partition(mark.text)
            self.written = 0 if found else mark.written_in(text)
            self.is_unsure = self.written > 0
        else:
            found, rest = mark.text * (token == mark.token), b""
        if found:
            self.phase = Phase.ANSWERING
        return Thought(bool(found), len(rest))

    def _decide(self, start: Mark, token: int, text: bytes) -> Thought | None:
        """White space may come before the opening mark: GLM writes a newline, for example."""
        self.written, self.is_unsure = 0, False
        if text.startswith(start.text) if start.token is None else token == start.token:
            self.phase = Phase.THINKING
            assert self._marks.end  # The opening mark's last token may go on into that one.
            return self._think(self._marks.end, token, text[len(start.text) :])
        if not text or (start.token is None and start.text.startswith(text)):
            self.written, self.is_unsure = len(text), True
        else:
            self.phase = Phase.ANSWERING
        return None
