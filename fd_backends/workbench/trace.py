"""A step's calls in the Trace Event Format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True, slots=True)
class Span:
    """One call, timed until the device had finished it."""

    name: str
    start: float
    """In seconds since its step began."""
    seconds: float
    details: Mapping[str, object] = field(default_factory=dict)


def to_trace(title: str, steps: Mapping[str, Sequence[Span]]) -> str:
    """Return the steps' calls as the JSON text of a trace.

    Each step gets a track of its own, and all start at time 0.
    """
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
    ]
    for track, (name, spans) in enumerate(steps.items(), 2):
        place = {"pid": 1, "tid": track}
        events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": name}})
        events += [
            {
                "ph": "X",
                **place,
                "name": span.name,
                "ts": round(1e6 * span.start, 3),
                "dur": round(1e6 * span.seconds, 3),
                "args": span.details,
            }
            for span in spans
        ]
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms"})
