"""Reusing the blocks, and the prompt scores, of prefixes that were computed before."""

from __future__ import annotations

from collections.abc import Iterable

from fd_backends.engine.cache.block_pool import BlockPool
from fd_backends.engine.scheduling.sequence import Sequence


class PrefixCache:
    """Finds the cached blocks that a sequence can start from, and adds new ones."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        self._pool = pool
        self._size = block_size

    def match(self, sequence: Sequence) -> tuple[list[int], int]:
        """Return the cached blocks that the sequence starts with, and the first row to compute.

        Cached scores are copied into the sequence. Rows whose scores are missing run again, as does
        the row that draws, without writing to the cache.
        """
        blocks: list[int] = []
        scores = sequence.prompt_scores
        for index in range(0 if sequence.suspects else sequence.length // self._size):
            if (block := self._pool.find(sequence.prefix_hash(index, self._size))) is None:
                break
            blocks.append(block)
            cached = self._pool.scores(block)
            if scores and cached and cached.query.answers(scores.query) and not scores.complete:
                scores.write(index * self._size, cached.scores)
        start = min(len(blocks) * self._size, sequence.length - 1)
        return blocks, min(start, scores.filled - 1) if scores and not scores.complete else start

    def coming(self, running: Iterable[Sequence]) -> dict[bytes, Sequence]:
        """The prompt blocks that these sequences will add to the cache."""
        return {
            sequence.prefix_hash(index, self._size): sequence
            for sequence in running
            if not sequence.suspects
            for index in range(
                sequence.num_published_blocks,
                min(len(sequence.prompt), sequence.num_needed) // self._size,
            )
        }

    def is_coming(
        self, sequence: Sequence, matched: list[int], coming: dict[bytes, Sequence]
    ) -> bool:
        """Whether the first block that the sequence lacks is worth waiting for."""
        scores = (
            sequence.prompt_scores
            if sequence.prompt_scores and not sequence.prompt_scores.complete
            else None
        )
        index = min(len(matched), scores.filled // self._size) if scores else len(matched)
        if not coming or sequence.suspects or index >= sequence.length // self._size:
            return False
        leader = coming.get(sequence.prefix_hash(index, self._size))
        if leader is None or scores is None:
            return leader is not None
        return bool(
            leader.prompt_scores
            and leader.prompt_scores.cacheable
            and leader.prompt_scores.query.answers(scores.query)
        )

    def publish(self, sequence: Sequence, indices: range) -> None:
        """Offer some of a sequence's full blocks, and their prompt scores, to later sequences."""
        size, prompt_scores = self._size, sequence.prompt_scores
        for index in indices:
            scores = (
                prompt_scores.for_block(index * size, (index + 1) * size) if prompt_scores else None
            )
            self._pool.remember(sequence.blocks[index], sequence.prefix_hash(index, size), scores)

    # Attention multiplies a masked value by zero, and zero times NaN is NaN. So a token that
    # overflows also spoils the positions before it, which other sequences may share.

    def withdraw(self, sequence: Sequence) -> None:
        """Take the blocks that a sequence wrote out of the cache, since its logits were NaN."""
        for block in sequence.blocks[sequence.num_borrowed_blocks :]:
            self._pool.forget(block)

    def borrowed_keys(self, sequence: Sequence) -> list[bytes]:
        """The keys of the blocks that a sequence took from the cache."""
        return [sequence.prefix_hash(at, self._size) for at in range(sequence.num_borrowed_blocks)]

    def evict(self, keys: Iterable[bytes]) -> None:
        """Take the blocks with these keys out of the cache."""
        for key in keys:
            if (block := self._pool.find(key)) is not None:
                self._pool.forget(block)
