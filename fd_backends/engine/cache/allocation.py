"""`Allocation`: what a sequence holds of the cache, from its admission until it leaves."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple


class Snapshot(NamedTuple):
    """A slot that takes a sequence's state at some position, and then enters the prefix cache."""

    slot: int
    key: bytes | None
    """Its key, if other sequences may wait for it."""
    kept: bool
    """Whether the sequence then goes on holding it."""


@dataclass(slots=True, eq=False)
class HeldStates:
    """One sequence's slots for recurrent state. Each mention of a slot is a hold on it."""

    num_own: int
    """How many slots it works in while it has no drafts."""
    own: list[int] = field(default_factory=list)
    at: dict[int, int] = field(default_factory=dict)
    """For each position that its next rows may start at, the slot with the state before them."""
    snapshots: dict[int, Snapshot] = field(default_factory=dict)
    """By position, those that are not in the prefix cache yet."""
    kept: list[int] = field(default_factory=list)
    """The snapshots of its prompt, which must outlast its reply."""
    published: dict[int, bytes] = field(default_factory=dict)
    """By position, the keys of the snapshots that it has added to the prefix cache."""


@dataclass(slots=True, eq=False)
class Allocation:
    """One sequence's block tables. Only the `CacheManager` changes them.

    Each admission makes a new one, by which a step in flight can tell that its blocks are gone.
    """

    tables: list[array[int]] = field(default_factory=list)
    """One for each cache group, and none before the first admission."""
    firsts: list[int] = field(default_factory=list)
    """For each table, its first entry that is still held. Those before it repeat that block."""
    num_slots: int = 0
    """The positions that every table reaches."""
    num_written: int = 0
    """Positions before this one are in the cache already, and run again without writing."""
    num_borrowed_blocks: int = 0
    """How many of each table's first entries came from the prefix cache."""
    num_committed_blocks: int = 0
    """How many of each table's first entries are known to be full."""
    num_drafter_computed: int = 0
    """The positions that a draft model has computed, in its own copy of these blocks."""
    states: HeldStates | None = None
    """Only for a model with recurrent state."""
    drafter_states: HeldStates | None = None
    """Likewise for a draft model, from its first guess on."""

    def held(self, start: int = 0) -> list[array[int]]:
        """The blocks that it holds in each table, from the entry `start` on."""
        pairs = zip(self.tables, self.firsts, strict=True)
        return [table[max(start, first) :] for table, first in pairs]

    def count_held(self, start: int = 0) -> int:
        """How many blocks `held` would return."""
        count = 0
        for table, first in zip(self.tables, self.firsts, strict=True):
            count += max(0, len(table) - max(start, first))
        return count
