"""One line about the server's load every ten seconds, while it has work."""

from __future__ import annotations

import asyncio
import logging
import operator
import time
from typing import Final

from fd_backends.server.metrics import Metrics

logger = logging.getLogger(__name__)

INTERVAL_SECONDS: Final = 10.0


async def log_load(metrics: Metrics) -> None:
    """Write the lines until it is cancelled. Each counts the tokens since the one before."""

    def totals() -> tuple[float, int, int, int]:
        tokens = metrics.num_prompt_tokens, metrics.num_cached_tokens, metrics.num_new_tokens
        return time.monotonic(), *tokens

    while True:
        before = totals()
        await asyncio.sleep(INTERVAL_SECONDS)
        seconds, prompt, cached, new = map(operator.sub, totals(), before)
        stats = metrics.stats
        if prompt or new or stats.num_running or stats.num_waiting:
            logger.info(
                "%.1f prompt and %.1f new tokens/s; %d running, %d waiting; cache %.1f%% in use; "
                "prefix hits: %d of %d prompt tokens",
                prompt / seconds,
                new / seconds,
                stats.num_running,
                stats.num_waiting,
                100 * (1 - stats.num_free_blocks / stats.num_blocks),
                cached,
                prompt,
            )
