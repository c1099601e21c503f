"""Measuring runners side by side: their whole steps and, if they are built on `Ops`, each op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from fd_backends.contract import Ops, Tensor
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.kernels import kernels_of
from fd_backends.kernels.implementations import class_behind
from fd_backends.kernels.op_costs import Work
from fd_backends.workbench.ceilings import Probes, UntimeableError
from fd_backends.workbench.recording import Call, RecordingOps, results_of
from fd_backends.workbench.results import Ceilings
from fd_backends.workbench.steps import Workload, prepare_steps
from fd_backends.workbench.timing import Calls, Stopwatch, Trial, take_turns
from fd_backends.workbench.trace import Span
from fd_backends.workbench.unseen import unseen_ops

_DELEGATES: Final = {"logits": "linear", "upload_step": "plan_attention"}
"""The core's own versions of these ops leave their work to another op."""

OpKey = tuple[str, str]
"""An op, and for `linear` its weight."""
WHOLE_STEP: Final = ("the whole step", "")


@dataclass(frozen=True, kw_only=True, slots=True)
class RecordedOp:
    """The work of all of a step's calls that have one `OpKey`."""

    shape: str
    calls: int
    kernel: str
    work: Work


@dataclass(slots=True)
class MeasuredStep:
    """One step on one runner. It has no ops if they could not be timed."""

    ops: dict[OpKey, RecordedOp] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)
    seconds: dict[OpKey, list[float]] = field(default_factory=dict)
    """The time in each round, of each op and of `WHOLE_STEP`."""


@dataclass(slots=True)
class Measured:
    """All that was measured on one runner. It holds nothing of the device."""

    steps: dict[str, MeasuredStep] = field(default_factory=dict)
    ceilings: Ceilings | None = None
    unseen: dict[str, str] = field(default_factory=dict)
    caveats: list[str] = field(default_factory=list)


class Side:
    """One of the two runners that are compared, while it is being measured."""

    def __init__(self, started: Started, workload: Workload, *, integers: bool) -> None:
        runner, options = started.runner, started.options
        self.measured = Measured()
        self._ops: tuple[RecordingOps, Probes] | None = None
        """None if only whole steps can be timed."""
        if isinstance(recorder := getattr(runner, "ops", None), RecordingOps):
            self._probe(recorder, options.dtype, integers)
        else:
            self.measured.caveats.append(
                "The backend is not built on Ops, so only whole steps can be timed."
            )
        assert options.block_size and options.max_num_batched_tokens
        sizes = options.block_size, options.max_num_batched_tokens, started.vocab_size
        self.steps = dict(
            prepare_steps(runner, workload, *sizes, has_states=bool(options.num_state_slots))
        )

    def _probe(self, recorder: RecordingOps, dtype: str, integers: bool) -> None:
        probes, stopwatch = Probes(recorder.ops, dtype, recorder.stopwatch), recorder.stopwatch
        say = self.measured.caveats.append
        try:
            self.measured.ceilings = probes.measure(integers=integers)
        except UntimeableError as error:
            say(f"Only whole steps can be timed: {error}.")
            return
        self._ops = recorder, probes
        if stopwatch.downloads:
            cause = (
                "returned before the device had finished"
                if stopwatch.barrier_failed
                else "is missing"
            )
            say(
                f"The backend's `wait_for_device` {cause}, so the workbench waits by downloading "
                "from each result. That cost is subtracted, but makes short times less certain."
            )
        if not probes.evicts_all:
            say(
                "`linear` is too slow, or memory too short, to empty the caches. Some weights may "
                "be warm, and the bandwidth of memory may be overstated."
            )

    def trials(self, name: str) -> dict[OpKey, Trial]:
        """Record a step, and return a trial of the whole of it and of each of its ops."""
        run, step = self.steps[name], self.measured.steps.setdefault(name, MeasuredStep())
        run()  # The first run may compile.
        trials = {WHOLE_STEP: Trial(Stopwatch(None), [lambda: run() or ()])}
        if self._ops is None or not (calls := self._ops[0].record(run)):
            step.spans = [Span(name="step", start=0, seconds=trials[WHOLE_STEP].rough_seconds)]
            return trials
        (recorder, probes), groups = self._ops, defaultdict[OpKey, list[Call]](list)
        for call in calls:
            groups[call.op, call.weight].append(call)
        for key, group in groups.items():
            replay = [partial(_replay, recorder.ops, call) for call in group]
            work = sum((call.work for call in group), Work())
            kernel = _kernels_in(recorder, key[0], replay)
            step.ops[key] = RecordedOp(
                shape=group[0].shape, calls=len(group), kernel=kernel, work=work
            )
            trials[key] = Trial(
                recorder.stopwatch, replay, probes.evict if work.cold_bytes else None
            )
        step.spans = [
            _span(call, calls[0].started, step.ops[call.op, call.weight].kernel) for call in calls
        ]
        return trials

    def finish(self) -> Measured:
        """Return the measurements, with the ops that none of the steps showed."""
        if self._ops:
            timed = {op for step in self.measured.steps.values() for op, _ in step.ops}
            self.measured.unseen = unseen_ops(self._ops[0], timed)
        return self.measured


def measure(sides: Sequence[Side], rounds: int, on_step: Callable[[], None]) -> list[Measured]:
    """Time each step on all sides, which take turns."""
    for name in sides[0].steps:
        times = take_turns([side.trials(name) for side in sides], rounds)
        for side, seconds in zip(sides, times, strict=True):
            side.measured.steps[name].seconds = seconds
            on_step()
    return [side.finish() for side in sides]


def _replay(ops: Ops, call: Call) -> Sequence[Tensor]:
    return results_of(call.op, getattr(ops, call.op)(*call.args))


def _span(call: Call, first_start: float, kernel: str) -> Span:
    return Span(
        name=f"{call.op} ({call.weight})" if call.weight else call.op,
        start=call.started - first_start,
        seconds=call.seconds,
        details={
            "kernel": kernel,
            "shape": call.shape,
            "bytes": call.work.num_bytes,
            "flops": call.work.flops,
        },
    )


def _kernels_in(recorder: RecordingOps, op: str, replay: Calls) -> str:
    """The declared kernels that a replay runs, and the class that takes its other calls."""
    ops = recorder.ops
    before = {one.name: one for one in kernels_of(ops).usage_so_far()}
    recorder.stopwatch.seconds(replay)
    changes = [(before[now.name], now) for now in kernels_of(ops).usage_so_far()]
    ran = [now.name for then, now in changes if now.calls > then.calls]
    passed_over = [now.name for then, now in changes if now.fallbacks > then.fallbacks]
    if ran:
        return ", ".join(ran + ["its fallback"] * bool({*ran} & {*passed_over}))
    owner = class_behind(ops, op, skipping_kernels=True)
    if op in _DELEGATES and owner.startswith("fd_backends."):
        owner = class_behind(ops, _DELEGATES[op], skipping_kernels=True)
    owner = owner.rpartition(".")[2]
    return f"{owner}, outside the limits of {passed_over[0]}" if passed_over else owner
