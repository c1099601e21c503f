"""`CaseInputs`: seeded tensors and weights on any `Ops`, from which an op's cases are made."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Floats, Ints, Ops, Tensor, Weight, WeightSource
from fd_backends.contract.ops import load_source
from fd_backends.kernels.limits import Limits, rounded_up

_DIFFERENT_ROWS: Final = 47  # A prime, so that a kernel which mixes up its tiles gets other values.


@functools.cache
def _noise_pool() -> Floats:
    return np.random.default_rng(0).standard_normal(10_007, np.float32)  # A prime: no rows repeat.


def noise(*shape: int) -> Floats:
    """Return standard normal values, which are the same at every call."""
    return np.resize(_noise_pool(), shape)


def ints(values: Any) -> Ints:
    """Return the values as an int32 array."""
    return np.array(values, np.int32)


@dataclass(frozen=True, slots=True)
class CaseInputs:
    """Makes the inputs of an op's cases, in the size that the caller has chosen.

    A self-test chooses one size inside its kernel's limits. The conformance suite tries several.
    """

    ops: Ops
    rows: int
    width: int
    """It may be odd, so an op that halves its input asks for twice this width."""
    limits: Limits
    """What bounds the other sizes, such as those of heads and blocks."""
    options: Collection[str] = ()
    """The opt-in options that the cases should set too."""
    rank: int = 0
    """The index of this rank, for the collectives, whose ranks must bring different values."""

    @classmethod
    def within(cls, ops: Ops, limits: Limits, options: Collection[str] = ()) -> CaseInputs:
        """Choose a few rows of about 256 values, inside the limits."""
        multiple = limits.width_multiple or 256
        width = int(np.lcm(multiple, 2)) * -(-256 // multiple)
        return cls(ops, limits.nearest_rows(3), width, limits, options)

    def outputs(self, usual: int) -> int:
        """Return a number of outputs for a product, near a usual one and inside the limits."""
        return rounded_up(usual, self.limits.output_multiple)

    def activations(
        self, first: int = 0, *, rows: int | None = None, width: int | None = None
    ) -> Tensor:
        """Return [rows, width] in the backend's type. Another `first` gives other values."""
        return self.embedded(range(first, first + (rows or self.rows)), width or self.width)

    def embedded(self, ids: Sequence[int] | Ints, width: int) -> Tensor:
        """Return a row of activations for each id. Only `embed` can make those from the host."""
        table = self.weight("embedding", _DIFFERENT_ROWS, width)
        return self.ops.embed(self.uploaded(ints(ids) % _DIFFERENT_ROWS), table)

    def uploaded(self, array: NDArray[Any]) -> Tensor:
        """Return an int32 or float32 array as a tensor of that type."""
        return self.ops.upload([array])[0]

    def parameter(self, values: Sequence[float]) -> Weight:
        """Load a vector of chosen values with `load_parameter`."""
        vector = np.array(values, np.float32)
        source = WeightSource(
            name="",
            role="parameter",
            shape=vector.shape,
            format="float32",
            chunks=[vector].__iter__,
        )
        return self.ops.load_parameter(source)

    def weight(self, role: Any, *shape: int, biased: bool = False) -> Weight:
        """Load a weight of standard normal values, in one of the roles of `WeightSource`."""
        source = WeightSource(
            name="",
            role=role,
            shape=shape,
            format="float32",
            chunks=lambda: iter(noise(*shape) if len(shape) == 3 else [noise(*shape)]),
            bias=noise(*shape[:-1]) if biased else None,
        )
        return load_source(self.ops, source)
