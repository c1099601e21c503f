"""What the workbench measured, and the conclusions that follow from it."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Final

from fd_backends.kernels.op_costs import Work

FORMAT_VERSION: Final = 1


def figure(value: float | None) -> str:
    """Write a figure with three significant digits, or as a whole number if it has more."""
    if not value:
        return "-"
    return f"{value:,.{max(0, 2 - math.floor(math.log10(float(f'{value:.3g}'))))}f}"


@dataclass(frozen=True, slots=True)
class Ceilings:
    """The best rates that were measured on the device."""

    bytes_per_second: float
    """From memory, which is where a step finds its weights and the keys of earlier steps."""
    flops_per_second: float
    cache_bytes_per_second: float
    """For activations, which the op before has just written."""
    integer_ops_per_second: float | None = None
    """Of products that round their input to 8 bits. None if the backend has no such product."""

    def _min_seconds(self, work: Work) -> dict[str, float]:
        """By ceiling, the least time that it allows. An integer product may also use floats."""
        name, peak = "FLOP/s", self.flops_per_second
        if work.in_integers and (self.integer_ops_per_second or 0) > peak:
            name, peak = "integer OP/s", self.integer_ops_per_second or 0
        return {
            "bandwidth": work.cold_bytes / self.bytes_per_second,
            "cache bandwidth": work.num_bytes / self.cache_bytes_per_second,
            name: work.flops / peak,
        }

    def min_seconds(self, work: Work) -> float:
        """Return the roofline's bound on the time that some work takes."""
        return max(self._min_seconds(work).values())

    def bound(self, work: Work) -> str:
        """Return which of the ceilings sets that bound."""
        times = self._min_seconds(work)
        name = max(times, key=times.__getitem__)
        # Where the caches were measured no faster than memory, weights still come from memory.
        is_mostly_cold = 2 * work.cold_bytes > work.num_bytes
        return "bandwidth" if name == "cache bandwidth" and is_mostly_cold else name

    def raised_to(self, work: Work, seconds: float) -> Ceilings:
        """Return the lowest ceilings, from these on, that allow the work to take that time."""
        flops, integers = self.flops_per_second, self.integer_ops_per_second
        if work.in_integers and integers:
            integers = max(integers, work.flops / seconds)
        else:
            flops = max(flops, work.flops / seconds)
        return Ceilings(
            max(self.bytes_per_second, work.cold_bytes / seconds),
            flops,
            max(self.cache_bytes_per_second, work.num_bytes / seconds),
            integers,
        )

    def __str__(self) -> str:
        integers = self.integer_ops_per_second
        return (
            f"{figure(self.bytes_per_second / 1e9)} GB/s from memory, "
            f"{figure(self.cache_bytes_per_second / 1e9)} GB/s from the caches, "
            f"{figure(self.flops_per_second / 1e9)} GFLOP/s"
        ) + (
            f", and {figure(integers / 1e9)} GOP/s in 8-bit integers"
            if integers
            else ", and none in integers, since the backend does not declare int8_activations"
        )


@dataclass(frozen=True, kw_only=True, slots=True)
class OpTiming:
    """The figures for all of one step's calls of an op.

    `linear` has one for each of a layer's weights. A time is the median of the rounds, and a range
    is their lowest and highest.
    """

    op: str
    weight: str
    shape: str
    calls: int
    kernel: str
    """The declared kernels that ran, or else the class whose method did."""
    seconds: float
    seconds_range: tuple[float, float]
    portable_seconds: float | None
    bytes: int
    flops: int
    share_of_step: float
    refused: str = ""
    """Why its time cannot be right, if so. None of the figures below is then given."""
    seconds_per_call: float | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    speedup: float | None = None
    """The portable op's time over this one's."""
    speedup_range: tuple[float, float] | None = None
    bound: str | None = None
    share_of_ceiling: float | None = None
    gain: float = 0
    """The share of the step that would go if the op reached its ceiling or the portable op."""

    @property
    def label(self) -> str:
        """The op's name, with that of its weight if it has one."""
        return f"{self.op} ({self.weight})" if self.weight else self.op

    def cells(self) -> dict[str, str]:
        """Return the op's row of the table, by the headings in `COLUMNS`."""
        spread, reached = self.speedup_range, self.share_of_ceiling
        cells = (
            self.label,
            self.shape,
            str(self.calls),
            "refused" if self.refused else figure(1e6 * (self.seconds_per_call or 0)),
            "-" if self.refused else f"{self.share_of_step:.1%}",
            figure((self.bytes_per_second or 0) / 1e9),
            figure((self.flops_per_second or 0) / 1e9),
            "-" if self.speedup is None else f"{self.speedup:.2f}x",
            "-" if spread is None else f"{spread[0]:.2f}-{spread[1]:.2f}",
            "-" if reached is None else f"{reached:.0%}",
            self.bound or "-",
            self.kernel,
        )
        return dict(zip(COLUMNS, cells, strict=True))


COLUMNS: Final = (
    *("Op", "Shape", "Calls", "µs a call", "Of the step", "GB/s", "GFLOP/s"),
    *("Over portable", "Spread", "Of the ceiling", "Ceiling", "Kernel"),
)
TEXT_COLUMNS: Final = ("Op", "Shape", "Ceiling", "Kernel")


@dataclass(frozen=True, kw_only=True, slots=True)
class StepTiming:
    """The figures for one kind of step, with its slowest op first."""

    name: str
    seconds: float
    """The whole step, with the host's work between its ops."""
    seconds_range: tuple[float, float]
    portable_seconds: float
    ops: list[OpTiming]

    def summary(self) -> str:
        """Describe the step's time in a sentence or two."""
        low, high = (figure(1000 * seconds) for seconds in self.seconds_range)
        text = f"The step takes {figure(1000 * self.seconds)} ms"
        text += f" ({low} to {high})" * (low != high)
        text += f", and {figure(1000 * self.portable_seconds)} ms on the portable ops."
        if len(self.ops) > 1 and not any(op.refused for op in self.ops):
            total = figure(1000 * sum(op.seconds for op in self.ops))
            text += f" Timed one by one, its ops add up to {total} ms."
        return text


@dataclass(frozen=True, kw_only=True, slots=True)
class Gain:
    """How much shorter a step could be if one op were as fast as the device allows."""

    op: str
    step: str
    share_of_step: float


@dataclass(frozen=True, kw_only=True, slots=True)
class Profile:
    """The results of one run of the workbench."""

    backend: str
    device: str
    emulated: bool
    dtype: str
    model: str
    portable: str
    """The ops that it is compared with, and where they ran."""
    ceilings: Ceilings | None
    """None if no op can be timed on the device."""
    quantization: str | None = None
    has_ops: bool
    steps: list[StepTiming]
    unseen: dict[str, str] = field(default_factory=dict)
    """The backend's ops that have no row, each with the reason."""
    caveats: list[str] = field(default_factory=list)
    """What kept the workbench from its usual method."""

    @property
    def title(self) -> str:
        """A heading that names the model, the backend, the device and the dtype."""
        mode = f", {self.quantization}" if self.quantization else ""
        return f"{self.model} on {self.backend} ({self.device}), {self.dtype}{mode}"

    def most_to_gain(self) -> Gain:
        """Find the op and the step in which a better kernel would save the largest share.

        One kernel serves all of an op's weights, so their gains count together.
        """
        gains: Counter[tuple[str, str]] = Counter()
        for step in self.steps:
            for timing in step.ops:
                gains[timing.op, step.name] += timing.gain  # type: ignore[assignment]
        [((op, step_name), share)] = gains.most_common(1)
        return Gain(op=op, step=step_name, share_of_step=share)

    def notes(self) -> list[str]:
        """Return what a reader must know to understand the figures."""
        notes = [f"The portable ops are {self.portable}."]
        if self.ceilings:
            notes.append(f"The measured ceilings are {self.ceilings}.")
        notes += self.caveats
        for step in self.steps:
            notes += [
                f'The figures of {one.label} in "{step.name}" are refused: {one.refused}.'
                for one in step.ops
                if one.refused
            ]
        for reason in dict.fromkeys(self.unseen.values()):
            ops = ", ".join(op for op, own in self.unseen.items() if own == reason)
            notes.append(f"Not timed, as {reason}: {ops}.")
        if self.emulated:
            notes.append("The device is emulated: these figures say nothing about the chip.")
        return notes

    def advice(self) -> str:
        """Say which op is most worth speeding up, and how much that could gain."""
        gain = self.most_to_gain()
        if not gain.share_of_step:
            return "Most to gain: unknown. No op was measured to be slower than it need be."
        return (
            f"Most to gain: {gain.op}. At the device's ceiling, or at the portable ops' speed if "
            f'that is higher, "{gain.step}" would take {gain.share_of_step:.0%} less time.'
        )

    def as_json(self) -> dict[str, Any]:
        """Return the profile as plain values, in the format of `bench --ops --report`."""
        return {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self),
            "most_to_gain": dataclasses.asdict(self.most_to_gain()),
        }
