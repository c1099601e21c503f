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
_MAX_LABEL_SHIFT: Final = 160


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
        digits = (1, 2, 5) if self.high < 3e4 * self.low else (1,)
        return [
            (self.at(value), f"{value:,.{max(0, -power)}f}")
            for power, digit in itertools.product(range(low, high + 1), digits)
            if self.low <= (value := digit * 10.0**power) <= self.high
        ]


class _Box(NamedTuple):
    """The room that a label takes in the plot."""

    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: _Box) -> bool:
        """Tell whether the two boxes share any area."""
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom


@dataclass(slots=True)
class _Roof:
    """One ceiling, as a line with a label along it."""

    label: str
    start: tuple[float, float]
    end: tuple[float, float]
    dashed: bool
    label_below: bool = False
    """True for the lower of two lines that run close together."""
    label_at: float = 0.5
    """The middle of the label, as a share of the line's length."""

    @property
    def angle(self) -> float:
        """Its slope on the page, in degrees."""
        (x1, y1), (x2, y2) = self.start, self.end
        return round(math.degrees(math.atan2(y2 - y1, x2 - x1)), 1)

    def point(self, share: float) -> tuple[float, float]:
        """Return the point at a share of the line's length."""
        (x1, y1), (x2, y2) = self.start, self.end
        return round(x1 + share * (x2 - x1), 1), round(y1 + share * (y2 - y1), 1)

    def line_boxes(self) -> list[_Box]:
        """Cover the line with small boxes, which labels then avoid."""
        points = (self.point(step / 100) for step in range(101))
        return [_Box(x - 5, y - 2, x + 5, y + 2) for x, y in points]

    def label_boxes(self, middle: float) -> list[_Box]:
        """Cover the label with small boxes, if it stood at that share of the line's length."""
        half = len(self.label) * _LETTER_WIDTH / 2 / max(1, math.dist(self.start, self.end))
        points = (self.point(middle + half * step / 8) for step in range(-8, 9))
        top = 6 if self.label_below else -6 - _LINE_HEIGHT
        return [_Box(x - 6, y + top, x + 6, y + top + _LINE_HEIGHT) for x, y in points]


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
    """None if the portable op lies outside the plot."""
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
        times = ((t, seconds) for t in shown for seconds in t.seconds_range)
        rates = [min(peaks.values()) / 4, top, *(t.flops / 1e9 / seconds for t, seconds in times)]
        self.x = _LogAxis(min(across) / 3, max(across) * 6, _LEFT, _RIGHT)
        self.y = _LogAxis(min(rates) / 2.5, max(rates) * 2, _BOTTOM, _TOP)
        self.roofs = [self._slope("memory", memory, top), self._slope("caches", cache, top)]
        self.roofs[0].label_below = self.roofs[1].dashed = True
        for number, (name, peak) in enumerate(peaks.items()):
            label, y = f"{name}: {figure(peak)} {'GOP/s' if number else 'GFLOP/s'}", self.y.at(peak)
            ends = (self.x.at(peak / cache), y), (_RIGHT, y)
            self.roofs.append(_Roof(label, *ends, dashed=bool(number), label_below=peak < top))
        self.dots = [*map(self._dot, shown)]
        self._place_labels()

    def _slope(self, name: str, rate: float, top: float) -> _Roof:
        first = max(self.x.low, self.y.low / rate)
        start = self.x.at(first), self.y.at(first * rate)
        end = self.x.at(top / rate), self.y.at(top)
        return _Roof(f"{name}: {figure(rate)} GB/s", start, end, dashed=False)

    def _dot(self, timing: OpTiming) -> _Dot:
        def y(seconds: float) -> float:
            return self.y.at(timing.flops / 1e9 / seconds)

        portable_y = y(timing.portable_seconds) if timing.portable_seconds else None
        return _Dot(
            timing,
            self.x.at(timing.flops / timing.bytes),
            y(timing.seconds),
            round(4.5 + 11 * math.sqrt(timing.share_of_step), 1),
            (y(timing.seconds_range[1]), y(timing.seconds_range[0])),
            portable_y if portable_y and _TOP < portable_y < _BOTTOM else None,
        )

    def _place_labels(self) -> None:
        """Put each roof's label where least is in its way, and each dot's in the nearest gap."""
        taken: list[_Box] = []
        for dot in self.dots:
            x, y, radius = dot.x, dot.y, dot.radius
            taken.append(_Box(x - radius, y - radius, x + radius, y + radius))
            taken.append(_Box(x - 2, dot.y_range[1], x + 2, dot.y_range[0]))
            if dot.portable_y:
                taken.append(_Box(x - 4, dot.portable_y - 4, x + 4, dot.portable_y + 4))
        for roof in self.roofs:
            clashes = {
                share: sum(
                    box.left < _LEFT or box.right > _RIGHT or any(map(box.overlaps, taken))
                    for box in roof.label_boxes(share)
                )
                for share in (0.5, 0.6, 0.4, 0.7, 0.3, 0.8, 0.2, 0.87, 0.13)
            }
            roof.label_at = min(clashes, key=clashes.__getitem__)
            taken += roof.label_boxes(roof.label_at)
        taken += [box for roof in self.roofs for box in roof.line_boxes()]
        for dot in sorted(self.dots, key=lambda dot: dot.y):
            places = [*_places_beside(dot)]
            near = [box for box in taken if abs(box.top - dot.y) < 2 * _MAX_LABEL_SHIFT]
            free = (box for box in places if not any(map(box.overlaps, near)))
            nearest = next(free, places[0])
            clear = (
                box for box in itertools.chain([nearest], free) if not self._misleads(dot, box)
            )
            box = next(clear, nearest)
            taken.append(box)
            dot.label_x, dot.label_y = _anchor(dot, box)

    def _misleads(self, dot: _Dot, label: _Box) -> bool:
        """Whether the line from a dot to its label would touch another dot."""
        x, y = _anchor(dot, label)
        points = [
            (dot.x + (x - dot.x) * at / 20, dot.y + (y - dot.y) * at / 20) for at in range(21)
        ]
        outside = [point for point in points if math.dist(point, (dot.x, dot.y)) > dot.radius + 2]
        return any(
            math.dist(point, (other.x, other.y)) < other.radius + 2
            for other in self.dots
            if other is not dot
            for point in outside
        )


def _anchor(dot: _Dot, label: _Box) -> tuple[float, float]:
    """The middle of the label's side that faces the dot."""
    x = label.left if label.left > dot.x else label.right
    return round(x, 1), round((label.top + label.bottom) / 2, 1)


def _places_beside(dot: _Dot) -> Iterator[_Box]:
    """The places for a dot's label that lie inside the plot, the nearest first."""
    width = len(dot.timing.label) * _LETTER_WIDTH
    offsets = itertools.product(
        (12, 26, 50, 90), range(-_MAX_LABEL_SHIFT, _MAX_LABEL_SHIFT + 1, 5), (1, -1)
    )
    for gap, down, side in sorted(
        offsets, key=lambda one: math.hypot(one[0], one[1] - 2) - 8 * one[2]
    ):
        near, middle = dot.x + side * (dot.radius + gap), dot.y + down
        left, right = sorted((near, near + side * width))
        box = _Box(left, middle - _LINE_HEIGHT / 2, right, middle + _LINE_HEIGHT / 2)
        if box.left > _LEFT and box.right < _RIGHT and box.top > _TOP and box.bottom < _BOTTOM:
            yield box
