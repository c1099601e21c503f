"""The ops that a backend has and the workbench could not time, each with the reason."""

from __future__ import annotations

from collections.abc import Collection

from fd_backends.kernels.implementations import is_default, lacks
from fd_backends.kernels.op_table import OPS
from fd_backends.workbench.recording import RecordingOps


def unseen_ops(recorder: RecordingOps, timed: Collection[str]) -> dict[str, str]:
    """Return, for each op that computes and has no row in any step, why it has none."""
    ops = recorder.ops
    computing = (op for op, entry in OPS.items() if entry.cost or entry.limits)
    return {
        op: _reason(recorder, op, timed)
        for op in computing
        if op not in timed
        and not lacks(ops, op)
        and (op in recorder.called or not is_default(ops, op))
    }


def _reason(recorder: RecordingOps, op: str, timed: Collection[str]) -> str:
    if op in recorder.called:
        return "the steps call them, but they have no count of their work"
    if op in ("rope", "attention") and "rope_attention" in timed:
        return "they are part of rope_attention"
    if op == "make_graphs":
        return "graphs would hide the calls, so the steps run without them"
    if OPS[op].collective:
        return "they need several ranks"
    return "no call of them was seen in these steps of this model"
