"""Recurrent state: what a layer keeps of a sequence in place of keys and values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from fd_backends.contract.arrays import Ints

States: TypeAlias = Any
"""What `Ops.allocate_states` returned."""


@dataclass(frozen=True, kw_only=True, slots=True)
class StateSlots:
    """Where a step's sequences find their recurrent state, and where they leave it.

    A slot holds the state of one sequence at one position, over all layers. Every row advances its
    sequence's state, whether or not that is then written.

    A sequence may write the slot that it reads, and several may read one slot. No slot is written
    twice in a step, or written by one sequence and read by another. A slot that nothing has written
    may hold anything, NaN included.
    """

    read: Ints
    """[S]. The slot with the state before the sequence's first row. With -1, that is all zeros."""
    write: Ints
    """[T]. The slot that takes the state after this row, or -1. It may be any row of a sequence."""


StateStager: TypeAlias = Callable[[Ints, StateSlots], Any]
"""`Ops.plan_states` for the steps of a graph: see `Ops.make_state_stager`."""


@dataclass(frozen=True, kw_only=True, slots=True)
class DeltaRuleOptions:
    """The settings of one layer's gated delta rule.

    A `qkv` row holds the query heads, then as many key heads, then the value heads.
    """

    num_key_heads: int
    num_value_heads: int
    """Value head h reads query and key head `h // (num_value_heads // num_key_heads)`."""
    key_dim: int
    value_dim: int
    a_log: Any
    """The logarithm of each value head's rate of decay, as a vector from `load_parameter`."""
    dt_bias: Any
    """Such a vector too, which is added to each value head's time step."""
    eps: float = 1e-6
    """Added to the sum of squares of each query and key head."""

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """The shape of one slot: a matrix [key_dim, value_dim] for each value head."""
        return self.num_value_heads, self.key_dim, self.value_dim
