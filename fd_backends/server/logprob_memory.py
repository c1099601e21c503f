"""Bounds the memory that requests for many top logprobs take together."""

from __future__ import annotations

import asyncio
from typing import Final

USUAL_TOP_LOGPROBS: Final = 20
"""OpenAI's limit. Requests within it are not counted, and never wait."""
SAMPLED_LOGPROB_BYTES: Final = 200  # Each is a few Python objects, until its reply is sent.
PROMPT_LOGPROB_BYTES: Final = 16  # Each is an id and a value, in up to two arrays.
_MOST_BYTES: Final = 2 << 30
_FREE_BYTES: Final = 256 << 10


class LogprobMemory:
    """Makes such requests take turns when they would exceed it. Use it only on the event loop."""

    def __init__(self) -> None:
        self._in_use = 0
        self._freed = asyncio.Event()

    async def take(self, size: int) -> None:
        """Wait until so many bytes are free, and count them as in use. A few never wait."""
        while size > _FREE_BYTES and self._in_use and self._in_use + size > _MOST_BYTES:
            await self._freed.wait()
        self._in_use += size

    def give_back(self, size: int) -> None:
        """Undo `take`."""
        self._in_use -= size
        if size:
            self._freed.set()
            self._freed.clear()
