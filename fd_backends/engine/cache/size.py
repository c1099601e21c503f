"""`CacheSize`: how large the cache is, and how much of it a sequence needs."""

from __future__ import annotations

import bisect
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheSize:
    """The cache's blocks, and the windows of the cache groups that draw on them.

    A block here holds the layers of one group. The option `num_blocks` and the engine's statistics
    count blocks of all layers, each of which is one of these for every group.
    """

    block_size: int
    num_blocks: int
    windows: tuple[int | None, ...] = (None,)
    """Each group's sliding window. Groups without one come first."""
    reserved_blocks: int = 0
    """No one sequence may take these, so that a small request fits beside the longest legal one."""
    spare_blocks: int | None = None
    """In host memory, how many blocks unused prefixes may touch beyond the greatest need so far."""
    num_states: int = 0
    """The slots for recurrent state, in each runner whose model has one."""
    spare_states: int | None = None
    """As `spare_blocks`, for snapshots."""

    @property
    def max_blocks_per_sequence(self) -> int:
        """The most blocks that one sequence may hold."""
        return self.num_blocks - self.reserved_blocks

    def blocks_for(self, positions: int) -> int:
        """How many entries a table needs for so many positions."""
        return -(-positions // self.block_size)

    def first_needed(self, window: int | None, computed: int) -> int:
        """The first entry of a table that is kept once so many positions have been computed.

        The last of those positions can still run again. If the result is not 0, that block is full.
        """
        return max(0, computed // self.block_size - self.blocks_for(window)) if window else 0

    def max_positions(self, max_model_len: int) -> int:
        """The most positions that one sequence can compute, a block at a time if it has to."""

        def need(blocks: int) -> int:
            return sum(min(blocks, self.blocks_for(w) + 1) if w else blocks for w in self.windows)

        lengths = range(1, max(self.num_blocks, self.blocks_for(max_model_len)) + 1)
        fitting = bisect.bisect_right(lengths, self.max_blocks_per_sequence, key=need)
        return fitting * self.block_size
