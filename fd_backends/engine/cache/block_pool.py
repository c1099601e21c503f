"""Cache blocks: who holds them, and which prefixes the free ones still remember."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence

from fd_backends.engine.outputs.logprobs import BlockScores


class BlockPool:
    """Hands out cache blocks or state slots, and counts their holders, all in constant time.

    A block that was never used costs nothing in host memory. So with `spare_blocks`, old prefixes
    are evicted before more than that many blocks beyond the greatest need so far are touched.
    """

    def __init__(self, num_blocks: int, spare_blocks: int | None = None) -> None:
        self.num_blocks = num_blocks
        self.filled_by_drafter: set[int] = set()
        """The full blocks whose tokens a draft model has computed too, in its own cache."""
        self._spare = num_blocks if spare_blocks is None else spare_blocks
        self._holders: dict[int, int] = {}
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._touched = self._peak_held = 0
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}
        self._scores: dict[int, BlockScores] = {}

    @property
    def num_free(self) -> int:
        """How many blocks no sequence holds."""
        return self.num_blocks - len(self._holders)

    def is_held(self, block: int) -> bool:
        """Whether some sequence holds the block."""
        return block in self._holders

    def allocate(self) -> int:
        """Take a free block. If it must evict a prefix, it evicts the least recently used."""
        self._peak_held = max(self._peak_held, len(self._holders) + 1)
        if self._empty:
            block = self._empty.pop()
        elif self._touched < min(self.num_blocks, self._peak_held + self._spare):
            block = self._touched
            self._touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
            self._scores.pop(block, None)
        self._holders[block] = 1
        self.filled_by_drafter.discard(block)
        return block

    def hold(self, block: int) -> None:
        """Add a holder to a block that the prefix cache has found."""
        self._evictable.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        """Give up one sequence's hold on its blocks."""
        for block in reversed(blocks):  # A prefix's end is evicted before its start.
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._hashes:
                    self._evictable[block] = None
                else:
                    self._empty.append(block)

    def find(self, prefix_hash: bytes) -> int | None:
        """The block that ends this prefix, if one is cached."""
        return self._by_hash.get(prefix_hash)

    def scores(self, block: int) -> BlockScores | None:
        """The prompt scores that were cached with a block."""
        return self._scores.get(block)

    def forget(self, block: int) -> None:
        """Take a block out of the prefix cache. Those who hold it keep it."""
        if block in self._hashes:
            del self._by_hash[self._hashes.pop(block)]
            self._scores.pop(block, None)
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def remember(self, block: int, prefix_hash: bytes, scores: BlockScores | None) -> None:
        """Offer a full block to later sequences. If another has that prefix, it gets the scores."""
        block = self._by_hash.setdefault(prefix_hash, block)
        self._hashes[block] = prefix_hash
        known = self._scores.get(block)
        if scores and not (known and known.query.answers(scores.query)):
            self._scores[block] = scores
