"""`Allocation`: the blocks that a sequence holds from its admission until it leaves the batch."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field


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
