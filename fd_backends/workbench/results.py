"""What the workbench measured, and the conclusions that follow from it."""

from __future__ import annotations

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, Final, Literal

from fd_backends.kernels.op_costs import Work

FORMAT_VERSION: Final = 1


@dataclass(frozen=True, slots=True)
class Ceilings:
    """The best rates that were measured on the device."""

    bytes_per_second: float
    flops_per_second: float

    def min_seconds(self, work: Work) -> float:
        """Return the roofline's bound on the time that some work takes."""
        return max(work.num_bytes / self.bytes_per_second, work.flops / self.flops_per_second)

    def bound(self, work: Work) -> Literal["bandwidth", "FLOP/s"]:
        """Return which of the two ceilings sets that bound."""
        moving = work.num_bytes / self.bytes_per_second
        return "bandwidth" if moving >= work.flops / self.flops_per_second else "FLOP/s"


@dataclass(frozen=True, kw_only=True, slots=True)
class OpTiming:
    """The figures for all of one step's calls of an op.

    `linear` has one for each of a layer's weights.
    """

    op: str
    weight: str
    shape: str
    calls: int
    kernel: str
    """The declared kernels that ran, or else the class whose method did."""
    seconds: float
    portable_seconds: float | None
    bytes: int
    flops: int
    share_of_step: float
    speedup: float | None
    """The portable op's time over this one's."""
    bound: str | None
    share_of_ceiling: float | None
    gain: float
    """The share of the step that would go if the op reached its ceiling or the portable op."""

    @property
    def label(self) -> str:
        """The op's name, with that of its weight if it has one."""
        return f"{self.op} ({self.weight})" if self.weight else self.op

    def cells(self) -> list[str]:
        """Return the op's row of the table whose headings are `COLUMNS`."""
        reached = self.share_of_ceiling
        return [
            self.label,
            self.shape,
            f"{1000 * self.seconds:.3f}",
            f"{self.share_of_step:.1%}",
            "-" if self.speedup is None else f"{self.speedup:.2f}x",
            "-" if reached is None else f"{reached:.0%} of {self.bound}",
            self.kernel,
        ]


COLUMNS: Final = ("Op", "Shape", "ms", "Of the step", "Over portable", "Of the ceiling", "Kernel")


@dataclass(frozen=True, kw_only=True, slots=True)
class StepTiming:
    """The figures for one kind of step, with its slowest op first."""

    name: str
    seconds: float
    """The whole step, with the host's work between its ops."""
    portable_seconds: float
    ops: list[OpTiming]

    def summary(self) -> str:
        """Describe the step's time in a sentence or two."""
        return (
            f"The step takes {1000 * self.seconds:.2f} ms, and {1000 * self.portable_seconds:.2f} "
            "ms on the portable ops. Timed one by one, its parts add up to "
            f"{1000 * sum(op.seconds for op in self.ops):.2f} ms."
        )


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
    """None if the device can be reached only through a `ModelRunner`."""
    quantization: str | None = None
    has_ops: bool
    steps: list[StepTiming]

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
        if ceilings := self.ceilings:
            notes.append(
                f"The measured ceilings are {ceilings.bytes_per_second / 1e9:,.1f} GB/s and "
                f"{ceilings.flops_per_second / 1e9:,.1f} GFLOP/s. An op whose data stays in the "
                "processor's caches can exceed the first."
            )
        if not self.has_ops:
            notes.append("The backend is not built on Ops, so only whole steps can be timed.")
        if self.emulated:
            notes.append("The device is emulated: these figures say nothing about the chip.")
        return notes

    def advice(self) -> str:
        """Say which op is most worth speeding up, and how much that could gain."""
        gain = self.most_to_gain()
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
