"""Reusing the blocks, and the prompt scores, of prefixes that were computed before."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from fd_backends.engine.cache.block_pool import BlockPool
from fd_backends.engine.cache.size import CacheSize
from fd_backends.engine.scheduling.sequence import Sequence


class PrefixHit(NamedTuple):
    """What a waiting sequence can take from the prefix cache, until the next allocation."""

    start: int
    """The first row to compute."""
    num_blocks: int
    """The length of the prefix in blocks. Rows in it run without writing to the cache."""
    blocks: list[list[int]]
    """For each cache group, as many of the prefix's last blocks as its window needs."""
    reach: int = 0
    """With recurrent state, where it would start if it had a snapshot for every position."""


class PrefixCache:
    """Finds the cached blocks that a sequence can start from, and adds new ones.

    Each cache group's blocks are cached, and evicted, on their own. Prompt scores and routed
    experts lie with those of the first group.
    """

    def __init__(self, pool: BlockPool, size: CacheSize) -> None:
        self._pool, self._cache_size, self._size = pool, size, size.block_size
        self._suffixes = [b"%d" % group if group else b"" for group in range(len(size.windows))]

    def _find(self, sequence: Sequence, index: int, group: int) -> int | None:
        return self._pool.find(sequence.prefix_hash(index, self._size) + self._suffixes[group])

    def run_of_blocks(self, sequence: Sequence, indices: range, group: int = 0) -> list[int]:
        """The cached blocks for some entries of a sequence's table, up to the first gap."""
        blocks = []
        for index in indices:
            if (block := self._find(sequence, index, group)) is None:
                break
            blocks.append(block)
        return blocks

    def match(self, sequence: Sequence, last_row: int) -> PrefixHit:
        """Find the longest prefix for which every cache group has the blocks that it needs.

        Cached scores are copied into the sequence. Rows whose scores are missing run again, as do
        those from `last_row` on.
        """
        size, windows = self._size, self._cache_size.windows
        count = 0 if sequence.num_nan_blocks else sequence.length // size
        leading = self.run_of_blocks(sequence, range(count))
        if (scores := sequence.prompt_scores) and not scores.complete:
            for index, block in enumerate(leading):
                if (cached := self._pool.scores(block)) and cached.query.answers(scores.query):
                    scores.write(index * size, cached.scores)
            last_row = last_row if scores.complete else min(last_row, scores.filled - 1)
        if windows == (None,):
            return PrefixHit(min(len(leading) * size, last_row), len(leading), [leading])
        count = min(count, last_row // size + 1)  # Blocks far ahead of a window might not fit.
        if windows[0] is None:
            count = min(count, len(leading))
        elif sequence.routes:
            count = min(count, max(len(leading), sequence.routes.length // size))
        return self._longest_hit(sequence, count, last_row)

    def _longest_hit(self, sequence: Sequence, count: int, last_row: int) -> PrefixHit:
        """Cut a prefix of `count` blocks at a block that some group lacks, until none does."""
        while True:
            start, found = min(count * self._size, last_row), []
            for group, window in enumerate(self._cache_size.windows):
                first = self._cache_size.first_needed(window, min(start + 1, count * self._size))
                found.append(blocks := self.run_of_blocks(sequence, range(first, count), group))
                if first + len(blocks) < count:
                    count = first + len(blocks)
                    break
            else:
                return PrefixHit(start, count, found)

    def coming(self, running: Iterable[Sequence]) -> dict[bytes, Sequence]:
        """The prompt blocks that these sequences will add to the cache."""
        return {
            sequence.prefix_hash(index, self._size): sequence
            for sequence in running
            if not sequence.num_nan_blocks
            for index in range(
                sequence.allocation.num_committed_blocks,
                min(len(sequence.prompt), sequence.num_needed) // self._size,
            )
        }

    def is_coming(self, sequence: Sequence, hit: PrefixHit, coming: dict[bytes, Sequence]) -> bool:
        """Whether the first block that the sequence lacks is worth waiting for."""
        scores = sequence.prompt_scores if sequence.lacks_prompt_scores else None
        index = min(hit.num_blocks, scores.filled // self._size) if scores else hit.num_blocks
        if not coming or sequence.num_nan_blocks or index >= sequence.length // self._size:
            return False
        leader = coming.get(sequence.prefix_hash(index, self._size))
        if leader is None or scores is None:
            return leader is not None
        return bool(
            leader.prompt_scores
            and leader.prompt_scores.cacheable
            and leader.prompt_scores.query.answers(scores.query)
        )

    def parting(self, sequence: Sequence, coming: dict[bytes, Sequence]) -> tuple[Sequence, int]:
        """The sequence that will add the last of this one's coming blocks, and that block's end."""
        indices = reversed(range(sequence.length // self._size))
        last = next(at for at in indices if sequence.prefix_hash(at, self._size) in coming)
        return coming[sequence.prefix_hash(last, self._size)], (last + 1) * self._size

    def publish(self, sequence: Sequence, indices: range) -> None:
        """Offer some of a sequence's full blocks, and their prompt scores, to later sequences."""
        size, prompt_scores, allocation = self._size, sequence.prompt_scores, sequence.allocation
        for group, table in enumerate(allocation.tables):
            for index in range(max(indices.start, allocation.firsts[group]), indices.stop):
                scores = None
                if prompt_scores and group == 0:
                    scores = prompt_scores.for_block(index * size, (index + 1) * size)
                key = sequence.prefix_hash(index, size) + self._suffixes[group]
                self._pool.remember(table[index], key, scores)

    # Attention multiplies a masked value by zero, and zero times NaN is NaN. So a token that
    # overflows also spoils the positions before it, which other sequences may share.

    def withdraw(self, sequence: Sequence) -> None:
        """Take the blocks that a sequence wrote out of the cache, since its logits were NaN."""
        allocation = sequence.allocation
        for blocks in allocation.held(allocation.num_borrowed_blocks):
            for block in blocks:
                self._pool.forget(block)
        left_behind = range(allocation.num_borrowed_blocks, max(allocation.firsts, default=0))
        self.evict(sequence, left_behind)

    def evict(self, sequence: Sequence, indices: range) -> None:
        """Take some blocks of a sequence's tokens out of the cache, whoever wrote them."""
        for group in range(len(self._suffixes)):
            for index in indices:
                if (block := self._find(sequence, index, group)) is not None:
                    self._pool.forget(block)
