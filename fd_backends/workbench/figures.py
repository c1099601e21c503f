"""From the two sides' times to the figures of each op, refusing those that cannot be right."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Sequence
from typing import Final

from fd_backends.kernels.op_costs import Work
from fd_backends.workbench.measuring import WHOLE_STEP, Measured, MeasuredStep, OpKey, RecordedOp
from fd_backends.workbench.results import Ceilings, OpTiming, StepTiming

_MAX_OVER_CEILING: Final = 1.5
"""An op may have a luckier shape than the probes had. One that is faster still is not believed."""
_MAX_OVER_CACHE_CEILING: Final = 4
"""Caches have levels, of which the probes may have missed the fastest."""


def best_ceilings(found: Sequence[Ceilings], own: Measured, portable: Measured) -> Ceilings | None:
    """Combine the sides' ceilings, and raise each to what a believable op has reached."""
    if not found:
        return None
    rates = zip(*map(dataclasses.astuple, found), strict=True)
    probed = best = Ceilings(*(max(filter(None, one), default=None) for one in rates))  # type: ignore[arg-type]
    believable = Ceilings(
        _MAX_OVER_CEILING * probed.bytes_per_second,
        _MAX_OVER_CEILING * probed.flops_per_second,
        _MAX_OVER_CACHE_CEILING * probed.cache_bytes_per_second,
        _MAX_OVER_CEILING * (probed.integer_ops_per_second or 0),
    )
    for name, step in own.steps.items():
        for key, op in _rows(step, portable.steps[name]).items():
            seconds = statistics.median(step.seconds[key])
            if 0 < believable.min_seconds(op.work) <= seconds:
                best = best.raised_to(op.work, seconds)
    return best


def compare(
    name: str, step: MeasuredStep, portable: MeasuredStep, ceilings: Ceilings | None
) -> StepTiming:
    """Put one step's figures together."""
    rows = _rows(step, portable)
    total = sum(max(0, statistics.median(step.seconds[key])) for key in rows)
    timings = [
        _timing(key, op, step.seconds[key], portable.seconds.get(key), total, ceilings)
        for key, op in rows.items()
    ]
    whole = step.seconds[WHOLE_STEP]
    return StepTiming(
        name=name,
        seconds=statistics.median(whole),
        seconds_range=(min(whole), max(whole)),
        portable_seconds=statistics.median(portable.seconds[WHOLE_STEP]),
        ops=sorted(timings, key=lambda timing: -timing.seconds),
    )


def _rows(step: MeasuredStep, portable: MeasuredStep) -> dict[OpKey, RecordedOp]:
    """The step's ops, or else the whole of it, whose work the portable ops have shown."""
    work = sum((op.work for op in portable.ops.values()), Work())
    return step.ops or {WHOLE_STEP: RecordedOp(shape="", calls=1, kernel="", work=work)}


def _timing(
    key: OpKey,
    op: RecordedOp,
    times: Sequence[float],
    portable_times: Sequence[float] | None,
    total: float,
    ceilings: Ceilings | None,
) -> OpTiming:
    seconds, work = max(0, statistics.median(times)), op.work
    if portable_times and min(portable_times) <= 0:
        portable_times = None
    timing = OpTiming(
        op=key[0],
        weight=key[1],
        shape=op.shape,
        calls=op.calls,
        kernel=op.kernel,
        seconds=seconds,
        seconds_range=(max(0, min(times)), max(0, *times)),
        portable_seconds=statistics.median(portable_times) if portable_times else None,
        bytes=work.num_bytes,
        flops=work.flops,
        share_of_step=seconds / (total or 1),
    )
    if min(times) <= 0:
        return dataclasses.replace(timing, refused="it is too short to tell from the wait for it")
    least = ceilings.min_seconds(work) if ceilings else 0
    if ceilings and least > seconds * (1 + 1e-9):
        cause = f"it seems {least / seconds:.1f} times as fast as the {ceilings.bound(work)} allows"
        return dataclasses.replace(timing, refused=cause)
    ratios = [theirs / own for own, theirs in zip(times, portable_times or (), strict=False)]
    speedup = statistics.median(ratios) if ratios else None
    # The portable op counts as faster only if it was so in every round.
    best = min(least or seconds, seconds * speedup if speedup and max(ratios) < 1 else seconds)
    return dataclasses.replace(
        timing,
        seconds_per_call=seconds / op.calls,
        bytes_per_second=work.num_bytes / seconds,
        flops_per_second=work.flops / seconds,
        speedup=speedup,
        speedup_range=(min(ratios), max(ratios)) if len(ratios) > 1 else None,
        bound=ceilings.bound(work) if ceilings else None,
        share_of_ceiling=min(1, least / seconds) if ceilings else None,
        gain=max(0, seconds - best) / total,
    )
