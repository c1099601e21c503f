"""`WeightReloader`: vLLM's ways to replace the weights and to sleep, on the core's."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fd_backends.contract import ModelError, UnsupportedError
from fd_backends.engine.lifecycle.sleep_state import SLEEP_TAGS, SleepState
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.engine.lifecycle.updates import Weights, downloaded, open_update
from fd_backends.support.host_tensors import Tensors


class WeightReloader:
    """Stands where vLLM has its model runner, which trainers ask to `reload_weights`."""

    def __init__(self, model: str, started: Started) -> None:
        self._model, self._started = model, started
        self._state = SleepState(started)
        self.has_lost_cache = False
        """Set when an update empties the cache behind vLLM's back. Its reader resets it."""

    @property
    def missing(self) -> str | None:
        """Why no step can run, if none can."""
        return self._state.missing

    def reload_weights(
        self,
        weights_iterator: Tensors | None = None,
        weights_path: str | None = None,
        is_checkpoint_format: bool = True,
    ) -> None:
        """Replace every weight with named tensors or a checkpoint: by default, the first one."""
        if not is_checkpoint_format:
            raise UnsupportedError("is_checkpoint_format=False: the weights are not in vLLM's form")
        if weights_iterator is not None and weights_path is not None:
            raise ModelError("give either weights_iterator or weights_path")
        if weights_iterator is None:
            revision = self._started.options.revision
            self.update(downloaded(weights_path or self._model, self._model, revision))
        else:
            self.update(weights_iterator)

    def update(self, weights: Weights, version: Any = None) -> str:
        """Check an update and apply it, as `LLM.update_weights` does."""
        started, state = self._started, self._state
        state.require_support("reload_weights")
        with open_update(weights, started.options, state.base, started.vocab_size) as opened:
            update, base = opened
            started.runner.check_weights(update)
            self.has_lost_cache |= state.missing is None
            state.update_weights(update, version, base)
        return state.weight_version

    def sleep(self, level: int) -> None:
        """Free the cache and, from level 1 on, the weights. vLLM has forgotten its blocks."""
        self._state.require_support("sleep")
        self._state.sleep(level, SLEEP_TAGS)
        self.has_lost_cache = False

    def wake_up(self, tags: Collection[str] | None) -> None:
        """Undo `sleep`."""
        self._state.wake_up(tags)
