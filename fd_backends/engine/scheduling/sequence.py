"""`Sequence`: one sample's tokens and its place in the cache."""

from __future__ import annotations

import hashlib
from array import array
from typing import TYPE_CHECKING

from fd_backends.engine.outputs.completion import Reply
from fd_backends.engine.outputs.logprobs import PromptScores
from fd_backends.sampling.state import SamplingState

if TYPE_CHECKING:
    from fd_backends.engine.inputs.request import Request


class Sequence:
    def __init__(
        self,
        request: Request,
        sampler: SamplingState,
        reply: Reply,
        max_tokens: int,
        scores: PromptScores | None,
    ) -> None:
        self.request = request
        self.sampler = sampler
        self.reply = reply
        self.max_tokens = max_tokens
        self.scores = scores
        self.most_rows = len(sampler.prompt) + max_tokens - 1
        """The last token is never an input."""
        self.blocks = array("i")
        self.computed = 0
        """The next position to schedule."""
        self.written = 0
        """Rows before this position are in the cache already, and run again without writing."""
        self.remembered = 0
        """How many of its blocks the prefix cache has been offered."""
        self.admissions = 0
        self.pending = 0
        """Tokens that steps in flight are drawing for it."""
        self.pending_row = 0
        """Where the newest of them stands among its step's sampled rows."""
        self.length = len(sampler.prompt)
        """The tokens known to the host."""
        self._hashes: list[bytes] = []

    @property
    def goal(self) -> int:
        """The rows that must be computed before it can go on."""
        return min(self.length + self.pending, self.most_rows)

    def tokens(self, start: int, end: int) -> list[int]:
        prompt, output = self.sampler.prompt, self.sampler.output
        if start >= len(prompt):
            return output[start - len(prompt) : end - len(prompt)]
        return [*prompt[start:end], *output[: max(0, end - len(prompt))]]

    def prefix_hash(self, block: int, block_size: int) -> bytes:
        """Names all tokens up to the end of a full block. It is too wide to collide."""
        while (done := len(self._hashes)) <= block:
            tokens = array("i", self.tokens(done * block_size, (done + 1) * block_size))
            self._hashes.append(
                hashlib.blake2b(b"".join([*self._hashes[-1:], tokens]), digest_size=20).digest()
            )
        return self._hashes[block]
