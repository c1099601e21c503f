"""Follows a reply in harmony, gpt-oss's format, up to where its answer starts.

Such a reply is several messages. Each has a header that names its channel, and only the message on
the channel `final` is the answer. All before that counts as thinking, so a grammar starts there.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

import numpy as np

from fd_backends.contract import Ints
from fd_backends.sampling.thinking import Mark, Phase, ThinkingMarks, ThinkingTracker, Thought

_MAX_HEADER: Final = 256  # In bytes. No more is kept of a header that never ends.


@dataclass(frozen=True, kw_only=True, slots=True)
class Channels:
    """The headers of a model that writes harmony, and the tokens that they are made of."""

    to_thinking: Sequence[Mark]
    """The header of a thinking message: as a reply's first, and with the end of the one before."""
    to_answer: Sequence[Mark]
    """The same for the answer."""
    start: int
    channel: int
    message: int
    end: int

    def place_of(self, prompt: Sequence[int], pieces: Sequence[bytes]) -> Phase:
        """Say where a prompt ends: before a reply's first header, in thinking, or elsewhere."""
        marks = (self.start, self.end)
        at = next((at for at in reversed(range(len(prompt))) if prompt[at] in marks), len(prompt))
        text = b"".join(pieces[token] for token in prompt[at : at + _MAX_HEADER])
        role = pieces[self.start] + b"assistant"
        if text == role:
            return Phase.UNDECIDED
        is_thinking = text.startswith(role + self.to_thinking[0].text)
        return Phase.THINKING if is_thinking else Phase.ANSWERING


class ChannelTracker(ThinkingTracker):
    """Follows the messages of one reply. Its phase is THINKING until the answer's header ends.

    With `Phase.THINKING` the reply starts inside a thinking message, and otherwise at a header.
    With `Phase.ANSWERING` that header must be the answer's.
    """

    def __init__(self, marks: ThinkingMarks, channels: Channels, phase: Phase) -> None:
        super().__init__(marks, Phase.THINKING)
        self.skips_thinking = phase is Phase.ANSWERING
        self._channels = channels
        self._headers = [*channels.to_answer, *channels.to_thinking]
        self._header: bytes | None = None if phase is Phase.THINKING else b""
        """What the reply has of its present header. None inside a message's text."""

    def next_token(self, mark: Mark) -> int:
        """The token that leads on to the answer soonest."""
        if self._header is None:
            return self._channels.end
        return next(iter(self._next_in(self._headers)), self._channels.message)

    @property
    def overrunning_tokens(self) -> Ints:
        """Inside a message, the tokens of a header, since the message must end first."""
        own = self._channels.start, self._channels.channel, self._channels.message
        return np.array(own if self._header is None else (), np.int32)

    @property
    def required_tokens(self) -> Ints | None:
        """Within a header, the tokens that keep it the answer's or the thinking's."""
        if self._header is None:
            return None
        headers = self._channels.to_answer if self.skips_thinking else self._headers
        return np.unique(np.array(self._next_in(headers) or [self._channels.message], np.int32))

    def _next_in(self, headers: Sequence[Mark]) -> list[int]:
        if not (written := self._header):  # No message has yet to be ended.
            return [self._channels.channel]
        begun = (one for one in headers if one.text[:-1].startswith(written))
        return [one.next_tokens[len(written)] for one in begun]

    def advance(self, token: int) -> Thought:
        """Follow a token, which is always thinking or a part of a header."""
        channels, piece = self._channels, self._marks.pieces[token]
        if self._header is None:
            self._header = piece if token in (channels.end, channels.channel) else None
        elif token != channels.message:
            self._header = (self._header + piece)[:_MAX_HEADER]
        else:
            if channels.to_answer[0].text.removesuffix(piece) in self._header:
                self.phase = Phase.ANSWERING
            self._header = None
        return Thought(is_last=self.phase is Phase.ANSWERING)
