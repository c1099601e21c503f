"""`Controls`: pausing an engine, updating its weights, and putting it to sleep."""

from __future__ import annotations

from collections.abc import Collection, Generator
from typing import Literal, TypeAlias, TypeVar

from fd_backends.engine.execution.executor import Executor
from fd_backends.engine.lifecycle.sleep_state import SleepState, checked_tags
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.engine.lifecycle.updates import Weights, checked_version, open_update
from fd_backends.engine.registry import RequestRegistry
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.support import checks
from fd_backends.support.interrupts import interrupts_deferred

_T = TypeVar("_T")

PauseMode = Literal["wait", "abort"]
"""What `pause` does with the requests that have started."""
Control: TypeAlias = Generator[None, None, _T]
"""A command that yields whenever it needs a step of the engine, and then returns its result.

So it never steps the engine itself: the loop that steps it anyway advances the command between
steps. Nothing happens before the first advance, and closing the generator gives the command up.
"""


class Controls:
    """Makes an engine's control commands. `Engine`'s methods of the same names document them.

    Each first lets the started requests end, so one version of the weights makes all of a result.
    """

    def __init__(
        self, started: Started, requests: RequestRegistry, scheduler: Scheduler, executor: Executor
    ) -> None:
        self.sleep_state = SleepState(started)
        self._started = started
        self._requests, self._scheduler, self._executor = requests, scheduler, executor
        self._paused = False

    @property
    def hold_reason(self) -> str | None:
        """Why new requests are held, and what to call to release them. None if they are not."""
        paused = "the engine is paused; call resume" if self._paused else None
        return self.sleep_state.missing or paused

    def pause(self, mode: PauseMode = "wait") -> Control[None]:
        """Hold new requests, and end or abort the others."""
        checks.one_of("mode", mode, ("wait", "abort"))
        self._paused = True
        if mode == "abort":
            self._requests.abort_started()
        yield  # At least one step, so that every request that has ended is also reported.
        while not self._scheduler.is_idle:
            yield

    def resume(self) -> Control[None]:
        """Undo `pause`."""
        self._paused = False
        yield from ()

    def update_weights(self, weights: Weights, version: str | int | None) -> Control[str]:
        """Check an update that needs no download, and apply it. Return the new version."""
        started, state = self._started, self.sleep_state
        state.require_support("update_weights")
        version = checked_version(version)
        opened = open_update(weights, started.options, state.base, started.vocab_size)
        with opened as (update, base):
            with interrupts_deferred():
                started.runner.check_weights(update)
            yield from self.reset_prefix_cache()
            with interrupts_deferred():
                state.update_weights(update, version, base)
        return state.weight_version

    def reset_prefix_cache(self) -> Control[bool]:
        """Let the started requests end, and forget what the cache holds."""
        was_paused = self._paused
        try:
            yield from self.pause()
        finally:
            self._paused = was_paused
        self._forget_cache()
        return True

    def sleep(self, level: int, tags: Collection[str] | None = None) -> Control[None]:
        """Free the cache and, from level 1 on, the weights."""
        self.sleep_state.require_support("sleep")
        level, tags = checks.integer("level", level, 0, 2), checked_tags(tags)
        yield from self.reset_prefix_cache()
        self.sleep_state.sleep(level, tags)

    def wake_up(self, tags: Collection[str] | None) -> Control[None]:
        """Undo `sleep`."""
        self.sleep_state.require_support("wake_up")
        self.sleep_state.wake_up(tags)
        yield from ()

    def release_idle_memory(self) -> None:
        """Give the pages of a cache in host memory back to the system, if no request is left.

        It swaps the cache for a new one, whose pages cost nothing until they are used.
        """
        if not self._requests:
            self._forget_cache()
            with self.sleep_state.cache_released():
                pass

    def _forget_cache(self) -> None:
        self._executor.reset()
        self._scheduler.reset()
