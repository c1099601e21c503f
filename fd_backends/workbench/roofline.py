"""The layout of one step's roofline plot: its axes, its roofs, and a labelled dot for each op."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Final, NamedTuple

from fd_backends.workbench.results import Ceilings, OpTiming, figure

# All lengths are in the units of the plot's SVG.
_WIDTH: Final = 1200
_HEIGHT: Final = 660
_LEFT: Final = 84
_RIGHT: Final = _WIDTH - 24
_TOP: Final = 16
_BOTTOM: Final = _HEIGHT - 60
_LETTER_WIDTH: Final = 8.2  # A little more than the mean, in the page's font of 14 units.
_LINE_HEIGHT: Final = 19


@dataclass(frozen=True, slots=True)
class _LogAxis:
    """A logarithmic axis from `low` to `high`, which lie at the coordinates `start` and `end`."""

    low: float
    high: float
    start: float
    end: float

    def at(self, value: float) -> float:
        """Return the coordinate of a value."""
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    def ticks(self) -> list[tuple[float, str]]:
        """Return the coordinate and the label of each round value."""
        low, high = math.floor(math.log10(self.low)), math.ceil(math.log10(self.high))
        digits = (1, 2, 5) if high - low <= 5 else (1,)
        return [
            (self.at(value), f"{value:,.{max(0, -power)}f}")
            for power, digit in itertools.product(range(low, high + 1), digits)
            if self.low <= (value := digit * 10.0**power) <= self.high
        ]


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: _Box) -> bool:
        """Tell whether the two boxes share any area."""
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom


class _Roof(NamedTuple):
    """One ceiling, as a line with its label in the middle."""

    label: str
    x1: float
    y1: float
    x2: float
    y2: float
    dashed: bool

    @property
    def angle(self) -> float:
        """Its slope on the page, in degrees."""
        return round(math.degrees(math.atan2(self.y2 - self.y1, self.x2 - self.x1)), 1)

    @property
    def middle(self) -> tuple[float, float]:
        """Where its label stands."""
        return round((self.x1 + self.x2) / 2, 1), round((self.y1 + self.y2) / 2, 1)

    def boxes(self) -> Iterator[_Box]:
        """Cover the line and its label with small boxes, which other labels then avoid."""
        length = math.hypot(self.x2 - self.x1, self.y2 - self.y1)
        for along in range(0, round(length), 10):
            x = self.x1 + (self.x2 - self.x1) * along / length
            y = self.y1 + (self.y2 - self.y1) * along / length
            is_labelled = abs(along - length / 2) < len(self.label) * _LETTER_WIDTH / 2
            yield _Box(x - 5, y - (26 if is_labelled else 2), x + 5, y + 2)


@dataclass(slots=True)
class _Dot:
    """One op's mark."""

    timing: OpTiming
    x: float
    y: float
    radius: float
    y_range: tuple[float, float]
    """Its slowest round and its fastest."""
    portable_y: float | None
    label_x: float = 0
    """Where the label begins or ends: the side that faces the dot."""
    label_y: float = 0


class Roofline:
    """Lays out GFLOP/s over FLOPs per byte, for the ops of a step that do arithmetic."""

    width: Final = _WIDTH
    height: Final = _HEIGHT

    def __init__(self, timings: Sequence[OpTiming], ceilings: Ceilings) -> None:
        shown = [one for one in timings if one.flops_per_second]
        peaks = {"floats": ceilings.flops_per_second / 1e9}
        if ceilings.integer_ops_per_second:
            peaks["8-bit integers"] = ceilings.integer_ops_per_second / 1e9
        memory, cache = ceilings.bytes_per_second / 1e9, ceilings.cache_bytes_per_second / 1e9
        top = max(peaks.values())
        across = [min(peaks.values()) / cache, top / memory, *(t.flops / t.bytes for t in shown)]
        times = ((t, s) for t in shown for s in (*t.seconds_range, t.portable_seconds) if s)
        rates = [min(peaks.values()) / 4, top, *(t.flops / 1e9 / seconds for t, seconds in times)]
        self.x = _LogAxis(min(across) / 3, max(across) * 4, _LEFT, _RIGHT)
        self.y = _LogAxis(min(rates) / 1.6, max(rates) * 1.8, _BOTTOM, _TOP)
        self.roofs = [self._slope("memory", memory, top, dashed=False)]
        if cache > 1.5 * memory:  # Otherwise the two labels would collide.
            self.roofs.append(self._slope("caches", cache, top, dashed=True))
        close = len(peaks) > 1 and abs(self.y.at(top) - self.y.at(min(peaks.values()))) < 24
        for number, (name, peak) in enumerate(peaks.items()):
            label = f"{name}: {figure(peak)} {'GOP/s' if number else 'GFLOP/s'}"
            if close:  # One label serves both lines.
                both = (f"{kind}: {figure(rate)}" for kind, rate in peaks.items())
                label = f"{', '.join(both)} GFLOP/s" if peak == top else ""
            y = self.y.at(peak)
            self.roofs.append(_Roof(label, self.x.at(peak / cache), y, _RIGHT, y, bool(number)))
        self.dots = [*map(self._dot, shown)]
        self._place_labels()

    def _slope(self, name: str, rate: float, top: float, *, dashed: bool) -> _Roof:
        first = max(self.x.low, self.y.low / rate)
        start, end = (
            (self.x.at(first), self.y.at(first * rate)),
            (self.x.at(top / rate), self.y.at(top)),
        )
        return _Roof(f"{name}: {figure(rate)} GB/s", *start, *end, dashed)

    def _dot(self, timing: OpTiming) -> _Dot:
        def y(seconds: float) -> float:
            return self.y.at(timing.flops / 1e9 / seconds)

        return _Dot(
            timing,
            self.x.at(timing.flops / timing.bytes),
            y(timing.seconds),
            round(4.5 + 11 * math.sqrt(timing.share_of_step), 1),
            (y(timing.seconds_range[1]), y(timing.seconds_range[0])),
            y(timing.portable_seconds) if timing.portable_seconds else None,
        )

    def _place_labels(self) -> None:
        """Give each label the nearest free place beside its dot, from the highest dot down."""
        taken = [box for roof in self.roofs for box in roof.boxes()]
        for dot in self.dots:
            taken.append(
                _Box(dot.x - dot.radius, dot.y - dot.radius, dot.x + dot.radius, dot.y + dot.radius)
            )
            if dot.portable_y:
                taken.append(_Box(dot.x - 4, dot.portable_y - 4, dot.x + 4, dot.portable_y + 4))
        for dot in sorted(self.dots, key=lambda dot: dot.y):
            places = [*_places_beside(dot)]
            free = (box for box in places if not any(map(box.overlaps, taken)))
            taken.append(box := next(free, places[0]))
            dot.label_x = round(box.left if box.left > dot.x else box.right, 1)
            dot.label_y = round((box.top + box.bottom) / 2, 1)


def _places_beside(dot: _Dot) -> Iterator[_Box]:
    """The places for a dot's label that lie inside the plot, the nearest first."""
    width = len(dot.timing.label) * _LETTER_WIDTH
    offsets = itertools.product((12, 26, 50, 90), range(-160, 161, 5), (1, -1))
    for gap, down, side in sorted(
        offsets, key=lambda one: math.hypot(one[0], one[1] - 2) - 8 * one[2]
    ):
        near, middle = dot.x + side * (dot.radius + gap), dot.y + down
        left, right = sorted((near, near + side * width))
        box = _Box(left, middle - _LINE_HEIGHT / 2, right, middle + _LINE_HEIGHT / 2)
        if box.left > _LEFT and box.right < _RIGHT and box.top > _TOP and box.bottom < _BOTTOM:
            yield box
