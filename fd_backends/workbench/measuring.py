"""Measuring one runner: its whole steps and, if it is built on `Ops`, each op of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Final

from fd_backends.contract import Ops
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.kernels import kernels_of
from fd_backends.kernels.implementations import class_behind
from fd_backends.kernels.op_costs import Work
from fd_backends.workbench.ceilings import measure_ceilings
from fd_backends.workbench.recording import Call, RecordingOps
from fd_backends.workbench.results import Ceilings
from fd_backends.workbench.steps import Workload, prepare_steps
from fd_backends.workbench.timing import median_seconds
from fd_backends.workbench.trace import Span

_DELEGATES: Final = {"logits": "linear", "upload_step": "plan_attention"}
"""The core's own versions of these ops leave their work to another op."""

OpKey = tuple[str, str]
"""An op, and for `linear` its weight."""


@dataclass(frozen=True, kw_only=True, slots=True)
class MeasuredOp:
    """The time and work of all of a step's calls that have one `OpKey`."""

    shape: str
    calls: int
    kernel: str
    work: Work
    seconds: float


@dataclass(frozen=True, slots=True)
class MeasuredStep:
    """The time of one step and, if the runner is built on `Ops`, that of each op in it."""

    seconds: float
    ops: dict[OpKey, MeasuredOp] = field(default_factory=dict)
    spans: list[Span] = field(default_factory=list)


def measure_runner(
    started: Started, workload: Workload, rounds: int, on_step: Callable[[], None]
) -> tuple[dict[str, MeasuredStep], Ceilings | None]:
    """Time a runner's steps, and measure its device's ceilings if it is built on `Ops`."""
    runner, options = started.runner, started.options
    assert options.max_num_batched_tokens
    recorder = getattr(runner, "ops", None)
    assert options.block_size
    sizes = options.block_size, options.max_num_batched_tokens, started.vocab_size
    steps = {}
    for name, run in prepare_steps(runner, workload, *sizes):
        run()  # The first run may compile.
        [seconds] = median_seconds({name: run}, lambda: None, rounds).values()
        if isinstance(recorder, RecordingOps):
            steps[name] = _measure_ops(recorder, run, seconds, rounds)
        else:
            steps[name] = MeasuredStep(seconds, spans=[Span(name="step", start=0, seconds=seconds)])
        on_step()
    if not isinstance(recorder, RecordingOps):
        return steps, None
    return steps, measure_ceilings(recorder.ops, options.dtype, recorder.wait)


def _measure_ops(
    recorder: RecordingOps, run: Callable[[], None], step_seconds: float, rounds: int
) -> MeasuredStep:
    calls, groups = recorder.record(run), defaultdict[OpKey, list[Call]](list)
    for call in calls:
        groups[call.op, call.weight].append(call)
    replays = {key: partial(_replay, recorder.ops, group) for key, group in groups.items()}
    kernels = {key: _kernels_in(recorder.ops, key[0], replay) for key, replay in replays.items()}
    recorder.wait()
    times = median_seconds(replays, recorder.wait, rounds)
    ops = {
        key: MeasuredOp(
            shape=group[0].shape,
            calls=len(group),
            kernel=kernels[key],
            work=sum((call.work for call in group), Work()),
            seconds=times[key],
        )
        for key, group in groups.items()
    }
    spans = [
        Span(
            name=f"{call.op} ({call.weight})" if call.weight else call.op,
            start=call.started - calls[0].started,
            seconds=call.seconds,
            details={
                "kernel": kernels[call.op, call.weight],
                "shape": call.shape,
                "bytes": call.work.num_bytes,
                "flops": call.work.flops,
            },
        )
        for call in calls
    ]
    return MeasuredStep(step_seconds, ops, spans)


def _replay(ops: Ops, calls: list[Call]) -> None:
    for call in calls:
        getattr(ops, call.op)(*call.args)


def _kernels_in(ops: Ops, op: str, replay: Callable[[], None]) -> str:
    """The declared kernels that a replay runs, and the class that takes its other calls."""
    before = kernels_of(ops).usage()
    replay()
    changes = list(zip(before, kernels_of(ops).usage(), strict=True))
    ran = [now.name for then, now in changes if now.calls > then.calls]
    passed_over = [now.name for then, now in changes if now.fallbacks > then.fallbacks]
    if ran:
        return ", ".join(ran + ["its fallback"] * bool({*ran} & {*passed_over}))
    owner = class_behind(ops, op, skipping_kernels=True)
    if op in _DELEGATES and owner.startswith("fd_backends."):
        owner = class_behind(ops, _DELEGATES[op], skipping_kernels=True)
    owner = owner.rpartition(".")[2]
    return f"{owner}, outside the limits of {passed_over[0]}" if passed_over else owner
