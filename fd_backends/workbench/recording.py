"""`RecordingOps`: stands between a runner and its `Ops`, and keeps a step's calls for replay."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, cast

import numpy as np

from fd_backends.contract import Ops, Weight
from fd_backends.kernels.implementations import is_default, lacks
from fd_backends.workbench.results import Work
from fd_backends.workbench.work import Source, WorkCounter

_ACTIVATIONS: Final = {
    "upload_step": 0, "embed": 0, "rope_angles": 0, "add_rms_norm": 2, "linear": 1, "rope": 1,
    "attention": 1, "rope_attention": 1, "gated_silu": 1, "take_rows": 0, "logits": 0,
    "edit_logits": 0, "draw": 0, "logprobs": 0, "scale_activations": 1, "select_experts": 1,
    "apply_experts": 1, "add_weighted": 2, "quantized_embed": 0, "quantized_linear": 1,
    "quantized_logits": 0, "apply_quantized_experts": 1,
}  # fmt: skip
"""The ops that are timed, and how many of their first arguments are a layer's activations."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Call:
    """One call of an op in a recorded step."""

    op: str
    weight: str
    """For `linear`, the weight's name within its layer."""
    shape: str
    args: tuple[Any, ...]
    work: Work
    started: float
    seconds: float
    """Until the device had finished it."""


class RecordingOps:
    """Wraps an `Ops` object, and records a step's calls so that each can be timed by itself."""

    def __init__(self, ops: Ops, dtype: str, *, fused_rope: bool | None = None) -> None:
        """`fused_rope` says whether `rope_attention` counts as one op. By default, if it is one."""
        self.ops = ops
        self.fused_rope = (
            not is_default(ops, "rope_attention") if fused_rope is None else fused_rope
        )
        self._counter = WorkCounter(dtype)
        self._sources: dict[int, Source] = {}
        self._calls: list[Call] | None = None
        self._activations: dict[tuple[str, str, int], Any] = {}
        [self._marker] = ops.upload([np.zeros(1, np.float32)])

    def __getattr__(self, name: str) -> Any:
        if name == "rope_attention" and not self.fused_rope:
            return functools.partial(Ops.rope_attention, cast(Ops, self))
        if name in ("load_weight", "load_router", "load_experts", "load_quantized") and not lacks(
            self.ops, name
        ):
            return self._load
        if name in _ACTIVATIONS and self._calls is not None:
            return functools.partial(self._record, name)
        return getattr(self.ops, name)

    def make_graphs(self, *args: Any) -> None:
        """Give the runner no graphs, since they would hide the calls."""

    def _load(self, source: Source) -> Weight:
        """Load a weight, and remember its source so that calls can be labelled with it."""
        weight = getattr(self.ops, source.loader)(source)
        self._sources[id(weight)] = source
        return weight

    def wait(self) -> None:
        """Block until the device has done all that it was asked. Ops take effect in order."""
        self.ops.download([self._marker])()

    def record(self, step: Callable[[], object]) -> list[Call]:
        """Run a step, waiting for the device after each op, and return its calls."""
        calls = self._calls = []
        try:
            step()
        finally:
            self._calls, self._activations = None, {}
        return calls

    def _record(self, op: str, *args: Any) -> Any:
        started = time.perf_counter()
        result = getattr(self.ops, op)(*args)
        self.wait()
        seconds = time.perf_counter() - started
        source = next((self._sources[id(arg)] for arg in args if id(arg) in self._sources), None)
        plain = op.replace("quantized_", "")  # Its twin on float weights, which does the same work.
        weight = source.name.rpartition(".")[2] if source and plain == "linear" else ""
        if source and plain == "apply_experts":
            work, shape = self._counter.experts(self.ops.download([args[1]])()[0], source)
        else:
            work, shape = self._counter.count(plain, args, source)
        # All layers are replayed on the first one's activations, since those of a whole prefill
        # would not fit in memory. Each keeps its own weights and cache, which set its speed.
        kept = tuple(
            self._activations.setdefault((op, f"{weight} {shape}", number), arg)
            if number < _ACTIVATIONS[op] and arg is not None
            else arg
            for number, arg in enumerate(args)
        )
        assert self._calls is not None
        self._calls.append(
            Call(
                op=op,
                weight=weight,
                shape=shape,
                args=kept,
                work=work,
                started=started,
                seconds=seconds,
            )
        )
        return result
