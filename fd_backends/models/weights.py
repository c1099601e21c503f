"""How a layer declares its weights: their tensors in a checkpoint, and how ranks share them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from fd_backends.contract import Rank
from fd_backends.contract.weights import WeightRole


def piece_name(name: str, number: int) -> str:
    """The name of one piece of a weight whose tensors have different formats."""
    return f"{name}+{number}" if number else name


@dataclass(frozen=True, slots=True)
class Section:
    """A stretch of a tensor's axis that is shared out among the ranks by itself.

    A fused tensor has several: one for the queries, one for the keys, and so on.
    """

    count: int
    """How many units it has. No rank gets a part of a unit."""
    option: str
    """The config option that sets `count`, for the error if the ranks do not divide it."""
    unit: int = 1
    """The rows or columns in one unit, such as a head's size."""
    may_repeat: bool = False
    """Whether several ranks may hold the same unit, if there are more ranks than units."""

    @property
    def size(self) -> int:
        """Its length along the axis."""
        return self.count * self.unit

    def fits(self, ranks: int) -> bool:
        """Whether so many ranks can share it evenly."""
        return self.count % ranks == 0 or (self.may_repeat and ranks % self.count == 0)

    def count_per_rank(self, ranks: int) -> int:
        """How many units one rank holds."""
        return max(1, self.count // ranks)

    def share(self, rank: Rank) -> range:
        """The indices, counted from the section's start, that one rank holds."""
        first = rank.index * self.count // rank.size
        return range(first * self.unit, (first + self.count_per_rank(rank.size)) * self.unit)


@dataclass(frozen=True, slots=True)
class Location:
    """A place where a checkpoint may keep a declared tensor, such as within a fused one."""

    name: str
    """The stored tensor's name, within the layer that declares it."""
    shape: tuple[int, ...]
    """The stored tensor's shape."""
    index: int | None = None
    """Its place along the first axis, if the stored tensor is a stack, as of all experts."""
    first_row: int = 0
    """Where its rows begin, if other tensors' rows come before them."""
    transposed: bool = False
    """Whether the matrix is stored as [in, out], as Paddle does. Its rows are then columns."""
    transform: Callable[[NDArray[Any]], NDArray[Any]] | None = dataclasses.field(
        default=None, compare=False
    )
    """Makes the declared tensor from the stored one, or from its entry `index`, in float32.

    It runs in every load and update: after an adapter is merged, and before the ranks take their
    shares and the option `quantization` rounds them. A tensor that is stored quantized is refused.
    """
    keeps_type: bool = False
    """Whether `transform` only moves values. It then works in the stored type, which is kept."""
    row_step: int = 1
    """How far apart its rows lie, if they alternate with other tensors' rows."""
    dequantizes: bool = False
    """Whether `transform` takes a quantized tensor's values in float32, in place of a refusal."""

    def __post_init__(self) -> None:
        if self.transform and (self.first_row or self.transposed or self.row_step > 1):
            raise ValueError(f"{self.name}: a transform must itself choose rows and transpose")

    def within(self, module: str) -> Location:
        """The same place, named from outside the module that holds it."""
        return dataclasses.replace(self, name=f"{module}.{self.name}")


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """One module of a checkpoint: its tensor `weight` and, if it has one, its `bias`."""

    module: str
    """Its name within the layer that declares it, such as "self_attn.q_proj"."""
    shape: tuple[int, ...]
    shard_axis: int | None = None
    """The axis along which ranks share it. With None, every rank holds all of it."""
    sections: tuple[Section, ...] = ()
    """What lies along that axis, in order."""
    stored_at: tuple[Location, ...] = ()
    """The places where checkpoints keep it, if that is not only under the name `module.weight`."""
    bias_at: tuple[Location, ...] = ()
    """The same for its bias."""
    interleaved: bool = False
    """Whether the axis holds the first unit of every section, then the second of each, and so on.
    The ops get it one section after the other all the same."""

    def __post_init__(self) -> None:
        length = 0 if self.shard_axis is None else self.shape[self.shard_axis]
        if sum(section.size for section in self.sections) != length:
            raise ValueError(f"the sections of {self.module} must add up to its sharded axis")
        if self.interleaved and len({section.count for section in self.sections}) != 1:
            raise ValueError(f"the interleaved sections of {self.module} must have equal counts")

    @property
    def locations(self) -> tuple[Location, ...]:
        """Where a checkpoint may keep the weight. It must use exactly one of these."""
        return self.stored_at or (Location(f"{self.module}.weight", self.shape),)

    @property
    def bias_locations(self) -> tuple[Location, ...]:
        """Where a checkpoint may keep the bias."""
        return self.bias_at or (Location(f"{self.module}.bias", self.shape[:1]),)

    def within(self, module: str) -> TensorSpec:
        """The same tensor, named from outside the module that holds it."""
        return dataclasses.replace(
            self,
            module=f"{module}.{self.module}",
            stored_at=tuple(one.within(module) for one in self.stored_at),
            bias_at=tuple(one.within(module) for one in self.bias_at),
        )

    def parts(self, rank: Rank) -> list[tuple[range, ...]]:
        """What one rank holds of the tensor: for each section, its indices along every axis."""
        whole = tuple(map(range, self.shape))
        if (axis := self.shard_axis) is None:
            return [whole]
        return [(*whole[:axis], own, *whole[axis + 1 :]) for own in self._stretches(rank)]

    def _stretches(self, rank: Rank) -> Iterator[range]:
        start, period = 0, sum(section.unit for section in self.sections)
        for section in self.sections:
            own, unit = section.share(rank), section.unit
            if self.interleaved:
                firsts = (start + index // unit * period for index in own[::unit])
                yield from (range(first, first + unit) for first in firsts)
            else:
                yield range(start + own.start, start + own.stop)
            start += unit if self.interleaved else section.size


@dataclass(frozen=True, slots=True)
class WeightSpec:
    """One weight that the ops load: a rank's parts of some tensors, stacked row-wise."""

    name: str
    """What its layer calls it, such as "qkv". The ops see it as `WeightSource.name`."""
    role: WeightRole
    """As in `WeightSource`."""
    tensors: tuple[TensorSpec, ...]
    bias: bool = False
    num_experts: int = 0
    """For the role "experts", how many there are. `tensors` holds each one's in turn."""
    quantizable: bool = False
    """Whether its layer can use a quantized handle too: see `Device.is_quantized`."""
    is_head: bool = False
    """Whether it makes the logits."""
    head_rows: int = 0
    """For a "parameter" of `Ops.linear_per_head`: each so many rows are one head's matrix."""
    divisible: bool = False
    """Whether its layer can use it in pieces, if its tensors differ in format: see `piece_name`."""

    def __post_init__(self) -> None:
        if any(tensor.shard_axis and len(tensor.sections) > 1 for tensor in self.tensors):
            raise ValueError(f"{self.name}: only a tensor's rows can have several sections")
        if self.head_rows and any(tensor.shape[0] % self.head_rows for tensor in self.tensors):
            raise ValueError(f"{self.name}: head_rows={self.head_rows} must divide its rows")

    @property
    def is_summed(self) -> bool:
        """Whether ranks share its inputs, so that their results must be added up."""
        return self.tensors[0].shard_axis == 1

    def within(self, name: str, module: str) -> WeightSpec:
        """The same weight as a part of a larger layer, which has this name and this module."""
        tensors = tuple(one.within(module) for one in self.tensors)
        return dataclasses.replace(self, name=f"{name}.{self.name}", tensors=tensors)
