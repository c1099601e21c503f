"""`ShardedRunner`: a `ModelRunner` that makes each call on every rank."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Collection
from typing import Any, Final

import numpy as np

from fd_backends.contract import (
    Backend,
    EngineError,
    Floats,
    FreeMemory,
    Ints,
    LogitEdits,
    ModelInfo,
    ModelRunner,
    ModelSpec,
    RunnerOptions,
    SamplingPlan,
    StepBatch,
    StepResult,
    WeightUpdate,
)
from fd_backends.distributed.group import Group

# Runners on the same devices share processes, since a framework takes seconds to start.
_GROUPS: Final[weakref.WeakValueDictionary[object, Group]] = weakref.WeakValueDictionary()
_GROUPS_LOCK: Final = threading.Lock()
_NUMBERS: Final = itertools.count()


def create_runner(backend: Backend, options: RunnerOptions, ranks: int) -> ModelRunner[Any]:
    """Make the backend's own runner for one rank, or a `ShardedRunner` for several."""
    return backend.create_runner(options) if ranks == 1 else ShardedRunner(backend, options, ranks)


class ShardedRunner(ModelRunner[int]):
    """Runs a model with tensor parallelism, by making each call on every rank's runner.

    Every rank draws from the same summed logits. That they agree is checked at every step.
    """

    def __init__(self, backend: Backend, options: RunnerOptions, ranks: int) -> None:
        key = pickle.dumps(backend), options.device, ranks
        with _GROUPS_LOCK:
            if (group := _GROUPS.get(key)) is None or group.death():
                group = _GROUPS[key] = Group(ranks)
        self._group: Group | None = group
        self._number = next(_NUMBERS)
        stride = 0 if backend.ranks_share_device else 1
        chosen = [
            dataclasses.replace(options, rank=rank, device=options.device + stride * rank.index)
            for rank in group.ranks
        ]
        group.call([(self._number, "create", None, (backend, own), {}) for own in chosen])

    @property
    def failure(self) -> str | None:
        """Why the next call would fail, if that is known. Any thread may ask."""
        return self._group.death() if self._group else None

    def _open_group(self) -> Group:
        if self._group is None:
            raise EngineError("the runner is closed")
        return self._group

    def _all(self, method: str, *args: Any, step: int | None = None, **options: Any) -> list[Any]:
        return self._open_group().call([(self._number, method, step, args, options)])

    def on_each_rank(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(runner, rank, *args)` in each rank's process. All of it must pickle."""
        group = self._open_group()
        calls = [(function, rank, *args) for rank in group.ranks]
        return group.call([(self._number, "on_each_rank", None, call, {}) for call in calls])

    @property
    def architectures(self) -> Collection[str]:
        return list(self._all("architectures")[0])

    @property
    def quantizes(self) -> bool:  # type: ignore[override]
        """Whether the ranks' runners round weights."""
        return bool(self._all("quantizes")[0])

    @property
    def narrows_cache(self) -> bool:  # type: ignore[override]
        """Whether the ranks' runners take `ModelSpec.kv_cache_dtype`."""
        return bool(self._all("narrows_cache")[0])

    def check_before_download(self, spec: ModelSpec) -> None:
        self._all("check_before_download", dataclasses.replace(spec, on_progress=None))

    def load_model(self, spec: ModelSpec) -> ModelInfo:
        sent = dataclasses.replace(spec, on_progress=None)
        infos: list[ModelInfo] = self._open_group().call(
            [(self._number, "load_model", None, (sent,), {})], spec.on_progress
        )
        return dataclasses.replace(
            infos[0],
            block_bytes=sum(info.block_bytes for info in infos),
            state_bytes=sum(info.state_bytes for info in infos),
        )

    def free_memory(self) -> FreeMemory:
        """A block takes room on every device, so the fullest one decides."""
        frees: list[FreeMemory] = self._all("free_memory")
        least = min(frees, key=lambda free: free.num_bytes)
        count = 1 if least.shared_with_host else len(frees)
        total = least.total_bytes and count * least.total_bytes
        used = least.used_bytes and len(frees) * max(free.used_bytes or 0 for free in frees)
        return dataclasses.replace(
            least, num_bytes=count * least.num_bytes, total_bytes=total, used_bytes=used
        )

    def allocate_cache(self, num_blocks: int) -> None:
        self._all("allocate_cache", num_blocks)

    def allocate_states(self, num_slots: int) -> None:
        self._all("allocate_states", num_slots)

    def warm_up(self) -> None:
        self._all("warm_up")

    def forward(self, batch: StepBatch) -> int:
        self._all("forward", batch, step=(step := next(_NUMBERS)))
        return step

    def read_logits(self, step: int, edits: LogitEdits, rows: Ints) -> Floats:
        return np.array(self._all("read_logits", edits, rows, step=step)[0])

    def sample(self, step: int, plan: SamplingPlan) -> None:
        self._all("sample", plan, step=step)

    def collect(self, step: int) -> StepResult:
        results: list[StepResult] = self._all("collect", step=step)
        for index, result in enumerate(results):
            if self._group and not np.array_equal(result.token_ids, results[0].token_ids):
                raise self._group.fail(f"rank {index} drew other tokens than rank 0")
        return results[0]

    def check_weights(self, update: WeightUpdate) -> None:
        self._all("check_weights", update)

    def update_weights(self, update: WeightUpdate) -> None:
        self._all("update_weights", update)

    def release_cache(self) -> None:
        self._all("release_cache")

    def offload_weights(self, *, discard: bool) -> None:
        self._all("offload_weights", discard=discard)

    def restore_weights(self) -> None:
        self._all("restore_weights")

    def close(self) -> None:
        with contextlib.suppress(EngineError):
            self._all("close")
        self._group = None
