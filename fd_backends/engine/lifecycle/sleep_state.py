"""`SleepState`: where the weights and the cache are, through sleep, wake-up and weight updates."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import Final, Literal

from fd_backends.contract import Feature, WeightUpdate
from fd_backends.engine.lifecycle.cache_sizing import allocate_cache
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.engine.lora.base import BaseCheckpoint
from fd_backends.plugins.selection import require_feature
from fd_backends.support import checks

SLEEP_TAGS: Final = ("weights", "kv_cache")
_IDLE_SECONDS: Final = 1.0
_IDLE_SECONDS_WITH_PREFIXES: Final = 600.0  # A chat's next turn should still find its prefix.


class SleepState:
    """Moves the weights and the cache on and off the device. No request may run meanwhile."""

    def __init__(self, started: Started) -> None:
        self.weight_version = "0"
        assert started.base
        self.base = started.base
        """The checkpoint that an adapter is merged into."""
        self._started = started
        self._runner, self._draft = started.runner, started.draft_runner
        self._runners = [self._runner] if self._draft is None else [self._runner, self._draft]
        self._draft_is_on_host = False
        self._versions = versions = {"0"}
        self._unused_numbers = (n for n in map(str, itertools.count()) if n not in versions)
        self._weights: Literal["device", "host", "gone"] = "device"
        self._has_cache = True
        self._asleep: set[str] = set()
        """The tags that `wake_up` has yet to name."""

    @property
    def missing(self) -> str | None:
        """Why the device cannot run a step, if it cannot, and what would mend that."""
        if self._asleep:
            return "the engine is asleep; call wake_up"
        if self._weights == "gone":
            return "sleep discarded the weights; call update_weights"
        if not self._has_cache:
            return "the cache did not fit the device again; free some memory, and call wake_up"
        return None

    @property
    def idle_seconds(self) -> float | None:
        """After how long without work a new cache would free memory. None if it never would."""
        started = self._started
        grows = started.cache.size.spare_blocks is not None
        if not grows or Feature.WEIGHT_UPDATE not in started.backend.capabilities.features:
            return None
        return (
            _IDLE_SECONDS_WITH_PREFIXES if started.options.enable_prefix_caching else _IDLE_SECONDS
        )

    def require_support(self, call: str) -> None:
        """Refuse the call unless the backend declares weight updates."""
        require_feature(self._started.backend, Feature.WEIGHT_UPDATE, call)

    @contextlib.contextmanager
    def cache_released(self) -> Iterator[None]:
        """Free the cache for the block, and make a new one afterwards unless the engine sleeps."""
        try:
            self._has_cache = False
            for runner in self._runners:
                runner.release_cache()
            yield
        finally:
            self._restore()

    def update_weights(
        self, update: WeightUpdate, version: str | None, base: BaseCheckpoint
    ) -> None:
        """Put new weights on the device. They need the cache's room, beside the old ones."""
        with self.cache_released():
            self._runner.update_weights(update)
            self._weights, self.base = "device", base
            self.weight_version = version or next(self._unused_numbers)
            self._versions.add(self.weight_version)

    def sleep(self, level: int, tags: Collection[str]) -> None:
        """Free the cache and, from level 1 on, the weights, until `wake_up` names these tags."""
        with self.cache_released():
            self._asleep.update(tags if level else ["kv_cache"])
            if level and self._weights != "gone":
                self._runner.offload_weights(discard=level == 2)
                self._weights = "gone" if level == 2 else "host"
            if level and self._draft:  # No update would bring its weights back, so they are kept.
                self._draft.offload_weights(discard=False)
                self._draft_is_on_host = True

    def wake_up(self, tags: Collection[str] | None) -> None:
        """Bring back what the tags name, or everything."""
        self._asleep.difference_update(checked_tags(tags))
        self._restore()

    def _restore(self) -> None:
        if self._weights == "host" and "weights" not in self._asleep:
            self._runner.restore_weights()
            self._weights = "device"
        if self._draft and self._draft_is_on_host and "weights" not in self._asleep:
            self._draft.restore_weights()
            self._draft_is_on_host = False
        if self._weights == "device" and not (self._has_cache or self._asleep):
            try:
                allocate_cache(self._started.cache, self._runner, self._draft)
            except Exception:
                for runner in self._runners:
                    runner.release_cache()  # Or the next try would need room for two.
                raise
            self._has_cache = True


def checked_tags(tags: Collection[str] | None) -> Collection[str]:
    """The tags that a user has given to `sleep` or `wake_up`. None stands for all of them."""
    return [
        checks.one_of("tags", tag, SLEEP_TAGS) for tag in checks.items("tags", tags, 2)
    ] or SLEEP_TAGS
