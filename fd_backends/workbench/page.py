"""A profile as one HTML page that loads nothing else, with a roofline plot for each step."""

from __future__ import annotations

import math
from dataclasses import dataclass
from importlib import resources
from typing import Final

import jinja2

from fd_backends.workbench.results import COLUMNS, Ceilings, OpTiming, Profile

# The plot's area, in the units of its SVG.
_LEFT: Final = 62
_RIGHT: Final = 470
_TOP: Final = 14
_BOTTOM: Final = 330


@dataclass(frozen=True, slots=True)
class _LogAxis:
    """A plot's logarithmic axis over whole powers of ten, from the coordinate `start` to `end`."""

    low: int
    high: int
    start: float
    end: float

    @classmethod
    def around(cls, values: list[float], start: float, end: float) -> _LogAxis:
        """Make the shortest axis that holds all the values with a small margin."""
        low, high = math.log10(min(values)) - 0.1, math.log10(max(values)) + 0.1
        return cls(math.floor(low), math.ceil(high), start, end)

    def at(self, value: float) -> float:
        """Return the coordinate of a value."""
        share = (math.log10(value) - self.low) / (self.high - self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the coordinate and the label of each power of ten."""
        powers = range(self.low, self.high + 1)
        return [(self.at(10.0**power), f"{10.0**power:,.{max(0, -power)}f}") for power in powers]


@dataclass(frozen=True, slots=True)
class _Dot:
    """One op's mark on a roofline plot."""

    number: int
    """Of its row in the table."""
    timing: OpTiming
    x: float
    y: float
    radius: float
    portable_y: float | None


class _Roofline:
    """Lays out the roofline plot, which shows GFLOP/s over FLOPs per byte.

    All steps share its axes, so that they can be compared.
    """

    def __init__(self, profile: Profile, ceilings: Ceilings) -> None:
        timings = [timing for step in profile.steps for timing in step.ops if timing.flops]
        peak, slope = ceilings.flops_per_second / 1e9, ceilings.bytes_per_second / 1e9
        rates = [t.flops / 1e9 / s for t in timings for s in (t.seconds, t.portable_seconds) if s]
        self.ridge = peak / slope
        self.x = _LogAxis.around([self.ridge, *(t.flops / t.bytes for t in timings)], _LEFT, _RIGHT)
        self.y = _LogAxis.around([peak, *rates], _BOTTOM, _TOP)
        first = max(10.0**self.x.low, 10.0**self.y.low / slope)
        corners = (first, first * slope), (self.ridge, peak), (10.0**self.x.high, peak)
        self.roof = [(self.x.at(x), self.y.at(y)) for x, y in corners]

    def dots(self, timings: list[OpTiming]) -> list[_Dot]:
        """Place a step's ops on the plot, leaving out those that do no arithmetic."""
        return [
            _Dot(
                number,
                t,
                self.x.at(t.flops / t.bytes),
                self.y.at(t.flops / 1e9 / t.seconds),
                round(7 + 9 * math.sqrt(t.share_of_step), 1),
                t.portable_seconds and self.y.at(t.flops / 1e9 / t.portable_seconds),
            )
            for number, t in enumerate(timings, 1)
            if t.flops
        ]


def to_html(profile: Profile) -> str:
    """Render a profile as one HTML page."""
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(source).render(
        profile=profile,
        columns=COLUMNS,
        plot=profile.ceilings and _Roofline(profile, profile.ceilings),
    )
