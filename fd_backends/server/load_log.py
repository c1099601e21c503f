"""`LoadLog`: one line about the server's load every ten seconds, while it has work."""

from __future__ import annotations

import asyncio
import logging
import time
from typing import Final

from fd_backends.server.metrics import Metrics

logger = logging.getLogger(__name__)

INTERVAL_SECONDS: Final = 10.0


class LoadLog:
    """Counts the tokens since its last line. A prompt counts when its first token is drawn."""

    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._start_interval()

    def _start_interval(self) -> None:
        self._start = time.monotonic()
        self.prompt_tokens = self.cached_tokens = self.new_tokens = 0

    async def run(self) -> None:
        """Write the lines until it is cancelled."""
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            self._write()
            self._start_interval()

    def _write(self) -> None:
        stats, seconds = self._metrics.stats, time.monotonic() - self._start
        if not (self.prompt_tokens or self.new_tokens or stats.num_running or stats.num_waiting):
            return
        logger.info(
            "%.1f prompt and %.1f new tokens/s; %d running, %d waiting; cache %.1f%% in use; "
            "prefix hits: %d of %d prompt tokens",
            self.prompt_tokens / seconds,
            self.new_tokens / seconds,
            stats.num_running,
            stats.num_waiting,
            100 * (1 - stats.num_free_blocks / stats.num_blocks),
            self.cached_tokens,
            self.prompt_tokens,
        )
