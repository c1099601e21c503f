"""`WeightOnlyKernel`: what one chip's `weight_only_linear` takes, as far as its source tells."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple


class ScaleConvention(NamedTuple):
    """What a kernel may mean by a scale."""

    factor: int = 1
    """How many steps between codes it stands for. With 127, it is a row's largest weight."""
    signed: bool = True
    """False if it must not be negative. Only whole rows can give their signs to the result."""


@dataclass(frozen=True, kw_only=True, slots=True)
class WeightOnlyKernel:
    """Describes one chip's `weight_only_linear`. Each of its modes is tried before it is used."""

    codes: tuple[str, ...] = ("int8", "int4")
    dtypes: tuple[str, ...] = ("bfloat16", "float16")
    group_sizes: tuple[int, ...]
    """Those that it takes, the largest first, with 0 for a whole row. Weights are rounded in the
    last one that works."""
    layout: Literal["plain", "cutlass"] = "plain"
    """A plain weight is signed codes in the order [out, in], with the low half of a byte first."""
    float32_scales: bool = False
    scale_conventions: tuple[ScaleConvention, ...] = (ScaleConvention(),)
    """The candidates, the likeliest first. The first that gives the right product is kept."""
    doubtful_in_graphs: tuple[str, ...] = ()
    """The codes whose product may miss Paddle's stream. A model with such weights keeps its graphs
    only if a trial capture of that product succeeds."""
    archs: tuple[int | None, ...] = (None,)
    """The candidates for the call's argument `arch`. With None, Paddle passes the card's own."""


class Mode(NamedTuple):
    """One way to call the kernel."""

    codes: str
    group_size: int
    """0 stands for a whole row."""
    scales: ScaleConvention
    arch: int | None

    def __str__(self) -> str:
        return f"{self.codes} in {f'groups of {self.group_size}' if self.group_size else 'rows'}"
