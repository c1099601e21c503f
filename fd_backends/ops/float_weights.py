"""`FloatWeight`: how the portable ops keep a weight that is not quantized."""

from __future__ import annotations

from typing import NamedTuple

from fd_backends.contract import Tensor
from fd_backends.kernels import WeightFacts


class FloatWeight(NamedTuple):
    """A loaded weight and its bias, on the device."""

    values: Tensor
    bias: Tensor | None

    @property
    def facts(self) -> WeightFacts:
        """What a kernel's limits are compared with."""
        return WeightFacts(shape=tuple(self.values.shape), biased=self.bias is not None)
