"""`RecordingOps`: stands between a runner and its `Ops`, and keeps a step's calls for replay."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import BatchLayout, Ops, PureFunction, Tensor, Weight
from fd_backends.contract.ops import load_source
from fd_backends.kernels.implementations import is_default, lacks
from fd_backends.kernels.op_costs import FinishedCall, Source, Work
from fd_backends.kernels.op_table import OPS, tensors_in
from fd_backends.workbench.timing import Stopwatch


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


def results_of(op: str, result: Any) -> list[Tensor]:
    """List the tensors that a call of an op gave."""
    if op == "upload_step":  # Its plan is no tensor.
        return tensors_in(result[0])
    return tensors_in([*result] if op == "logprobs" else result)


class RecordingOps:
    """Wraps an `Ops` object, and records a step's calls so that each can be timed by itself."""

    def __init__(self, ops: Ops, dtype: str, *, fused_rope: bool | None = None) -> None:
        """`fused_rope` says whether `rope_attention` counts as one op. By default, if it is one."""
        self.ops = ops
        self.fused_rope = (
            not is_default(ops, "rope_attention") if fused_rope is None else fused_rope
        )
        self._value_bytes = np.dtype(dtype).itemsize
        self._layout: BatchLayout | None = None
        self._counting_seconds = 0.0
        """The time spent on working out costs, which a trace leaves out."""
        self._sources: dict[int, Source] = {}
        self._calls: list[Call] | None = None
        self._activations: dict[Hashable, Any] = {}
        self.stopwatch = Stopwatch(ops)
        self.called: set[str] = set()
        """Every op that a recorded step has called, whether or not it can be timed."""

    def __getattr__(self, name: str) -> Any:
        if name == "rope_attention" and not self.fused_rope:
            return functools.partial(Ops.rope_attention, cast(Ops, self))
        if name.startswith("load_") and name in OPS and not lacks(self.ops, name):
            return self._load
        if name in OPS and (OPS[name].cost or OPS[name].limits) and not lacks(self.ops, name):
            return functools.partial(self._record, name)
        return getattr(self.ops, name)

    def make_graphs(self, *args: Any) -> None:
        """Give the runner no graphs, since they would hide the calls."""

    def compile(self, function: PureFunction) -> PureFunction:
        """Leave the function as it is, since a compiled one would hide the calls too."""
        return function

    def _load(self, source: Source) -> Weight:
        """Load a weight, and remember its source so that calls can be labelled with it."""
        weight = load_source(self.ops, source)
        self._sources[id(weight)] = source
        return weight

    def record(self, step: Callable[[], object]) -> list[Call]:
        """Run a step, waiting for the device after each op, and return its calls."""
        calls = self._calls = []
        try:
            step()
        finally:
            self._calls, self._activations = None, {}
        return calls

    def _host(self, tensor: Tensor) -> NDArray[Any]:
        return self.ops.download([tensor])()[0]

    def _record(self, op: str, *args: Any) -> Any:
        if self._calls is None:  # Asked here, since a layer may look its ops up only once.
            return getattr(self.ops, op)(*args)
        self.called.add(op)
        started = time.perf_counter()
        result = getattr(self.ops, op)(*args)
        if not OPS[op].cost:
            return result
        self.stopwatch.wait(results_of(op, result))
        ended, entry = time.perf_counter(), OPS[op]
        if op == "upload_step":
            self._layout = args[1]
        assert entry.cost and self._layout and self._calls is not None
        source = next((self._sources[id(arg)] for arg in args if id(arg) in self._sources), None)
        tensors = tensors_in(args[: entry.inputs])
        work, shape = entry.cost(
            FinishedCall(
                args=args,
                inputs=tensors,
                results=tensors_in(result),
                weight=source,
                layout=self._layout,
                value_bytes=self._value_bytes,
                host=self._host,
            )
        )
        weight = source.name.rpartition(".")[2] if source and op.endswith("linear") else ""
        # Calls of one shape are replayed on the first one's activations, since those of a
        # whole prefill would not fit in memory. Each keeps its own weights and cache, which set its
        # speed.
        key = op, weight, shape, tuple(self._host(x).shape for x in tensors)
        inputs = self._activations.setdefault(key, args[: entry.inputs])
        self._calls.append(
            Call(
                op=op,
                weight=weight,
                shape=shape,
                args=(*inputs, *args[entry.inputs :]),
                work=work,
                started=started - self._counting_seconds,
                seconds=ended - started,
            )
        )
        self._counting_seconds += time.perf_counter() - ended
        return result
