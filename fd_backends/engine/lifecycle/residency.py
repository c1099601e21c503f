"""`Control`: pausing an engine, freeing its device's memory, and replacing its weights."""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Final, Literal

from fd_backends.contract import Feature
from fd_backends.engine.lifecycle.updates import Weights, open_update
from fd_backends.plugins.selection import require_feature
from fd_backends.support import checks

if TYPE_CHECKING:
    from fd_backends.engine.engine import Engine

PauseMode = Literal["wait", "abort"]
Step = Callable[[], object]
"""Runs one step of the engine, and hands its outputs to whoever waits for them."""

_TAGS: Final = ("weights", "kv_cache")
_REST_SECONDS: Final = 1.0
_PREFIX_SECONDS: Final = 600.0  # A chat's next turn should still find its prefix.


class Control:
    """A request that has started ends before any of this, so one version makes all of a result.

    Later requests are held. Calls must not overlap with each other or with a step.
    """

    def __init__(self, engine: Engine) -> None:
        self.weight_version = "0"
        self.paused = False
        self._engine = weakref.proxy(engine)  # A cycle would keep a dropped engine's weights.
        self._started = engine._started
        self._versions = versions = {"0"}
        self._unused_numbers = (n for n in map(str, itertools.count()) if n not in versions)
        self._weights: Literal["device", "host", "gone"] = "device"
        self._has_cache = True
        self._asleep: set[str] = set()

    @property
    def hold_reason(self) -> str | None:
        """Why new requests are held, if they are."""
        if self._asleep:
            return "the engine is asleep; call wake_up"
        if self._weights == "gone":
            return "sleep discarded the weights; call update_weights"
        if not self._has_cache:
            return "the cache did not fit the device again; free some memory, and call wake_up"
        return "the engine is paused; call resume" if self.paused else None

    def pause(self, step: Step, mode: PauseMode = "wait") -> None:
        checks.one_of("mode", mode, ("wait", "abort"))
        self.paused = True
        for request in self._engine._started_requests() if mode == "abort" else ():
            self._engine.abort(request.request_id)
        step()  # At least one, so that every request that has ended is also reported.
        while self._engine._has_started_requests():
            step()

    def resume(self) -> None:
        self.paused = False

    def _check_feature(self, call: str) -> None:
        self._engine._check_open()
        require_feature(self._started.backend, Feature.WEIGHT_UPDATE, call)

    @contextlib.contextmanager
    def _without_cache(self, step: Step) -> Iterator[None]:
        paused = self.paused
        try:
            self.pause(step)
            self._engine._forget_cache()
            self._has_cache = False
            self._started.runner.release_cache()
            yield
        finally:
            self.paused = paused
            self._restore()

    def _restore(self) -> None:
        runner = self._started.runner
        if self._weights == "host" and "weights" not in self._asleep:
            runner.restore_weights()
            self._weights = "device"
        if self._weights == "device" and not (self._has_cache or self._asleep):
            try:
                runner.allocate_cache(self._started.num_blocks)
                runner.warm_up()
            except Exception:
                runner.release_cache()  # Or the next try would need room for two.
                raise
            self._has_cache = True

    @property
    def seconds_until_rest(self) -> float | None:
        """How long an engine should be idle before `rest`; None if that would free nothing."""
        started = self._started
        grows = started.spare_blocks is not None
        if not grows or Feature.WEIGHT_UPDATE not in started.backend.capabilities.features:
            return None
        return _PREFIX_SECONDS if started.options.enable_prefix_caching else _REST_SECONDS

    def rest(self) -> None:
        """Swap a cache in host memory for a new one, whose pages cost nothing until their use."""
        if not self._engine.has_unfinished_requests():
            with self._without_cache(step=lambda: None):
                pass

    def update_weights(self, step: Step, weights: Weights, version: str | None = None) -> str:
        self._check_feature("update_weights")
        if version is not None:
            checks.text("version", version)
        with open_update(weights, self._started.options) as update:
            self._started.runner.check_weights(update)
            with self._without_cache(step):  # The new weights need its room, beside the old.
                self._started.runner.update_weights(update)
                self._weights = "device"
                self.weight_version = version or next(self._unused_numbers)
                self._versions.add(self.weight_version)
        return self.weight_version

    def sleep(self, step: Step, level: int = 1, tags: Collection[str] = _TAGS) -> None:
        """`tags` are those that `wake_up` must name. The cache is freed in any case."""
        self._check_feature("sleep")
        checks.integer("level", level, 0, 2)
        with self._without_cache(step):
            self._asleep.update(tags if level else ["kv_cache"])
            if level and self._weights != "gone":
                self._started.runner.offload_weights(discard=level == 2)
                self._weights = "gone" if level == 2 else "host"

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        self._check_feature("wake_up")
        woken = [checks.one_of("tags", tag, _TAGS) for tag in checks.items("tags", tags, 2)]
        self._asleep.difference_update(woken or _TAGS)
        self._restore()
