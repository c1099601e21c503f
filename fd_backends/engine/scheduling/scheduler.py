"""Choosing each step's rows: running sequences first, in order of arrival, then waiting ones."""

from __future__ import annotations

from array import array
from collections import OrderedDict

from msgspec import Struct

from fd_backends.engine.options import EngineOptions
from fd_backends.engine.scheduling.block_pool import BlockPool
from fd_backends.engine.scheduling.prefix_cache import PrefixCache
from fd_backends.engine.scheduling.sequence import Sequence


class Chunk(Struct, gc=False):
    """The positions `start` to `end` of one sequence."""

    sequence: Sequence
    start: int
    end: int
    draws: bool
    admission: int


class Scheduler:
    """A step looks at no more than `max_num_seqs` sequences, however long the queue is."""

    def __init__(self, pool: BlockPool, options: EngineOptions) -> None:
        self.pool = pool
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.preemptions = 0
        assert options.max_num_seqs and options.max_num_batched_tokens
        self._seats, self._budget = options.max_num_seqs, options.max_num_batched_tokens
        self._block_size = options.block_size
        self._prefixes = (
            PrefixCache(pool, options.block_size) if options.enable_prefix_caching else None
        )

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.pool.release(sequence.blocks)
        sequence.blocks = array("i")

    def schedule(self) -> tuple[list[Chunk], list[Sequence]]:
        """Return the step's chunks, and the sequences that turn out to need no step at all."""
        chunks: list[Chunk] = []
        budget, preemptions = self._budget, self.preemptions
        size = self._block_size
        for sequence in list(self.running):  # This runs for every token, so it makes few calls.
            if budget == 0 or not sequence.blocks:  # It and all behind it have been preempted.
                break
            start, known = sequence.computed, sequence.length + sequence.pending
            end = known if known <= sequence.most_rows else sequence.most_rows
            if end - start > budget:
                end = start + budget
            if end <= start or ((guide := sequence.sampler.guide) and guide.busy):
                continue
            if end <= len(sequence.blocks) * size or self._grow(sequence, end):
                chunks.append(Chunk(sequence, start, end, end == known, sequence.admissions))
                sequence.computed = end
                budget -= end - start
        if self.preemptions > preemptions or not self.waiting:
            return chunks, []
        return chunks, self._admit(chunks, budget)

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self._block_size)

    def _grow(self, sequence: Sequence, end: int) -> bool:
        """Make room up to `end` by preempting the newest sequences; False if this is among them."""
        while len(sequence.blocks) < self._blocks_for(end):
            if self.pool.num_free:
                sequence.blocks.append(self.pool.allocate())
                continue
            newest = next(reversed(self.running))
            self.remove(newest)
            self.add(newest)
            self.waiting.move_to_end(newest, last=False)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _admit(self, chunks: list[Chunk], budget: int) -> list[Sequence]:
        seats = self._seats - len(self.running)
        if seats == 0 or budget == 0:
            return []
        admitted, done = [], []
        coming = self._prefixes.coming(self.running) if self._prefixes else {}
        for sequence, _ in zip(self.waiting, range(seats), strict=False):
            if budget == 0:
                break
            shared, start = self._prefixes.match(sequence) if self._prefixes else ([], 0)
            if sequence.max_tokens == 0 and (not sequence.scores or sequence.scores.complete):
                sequence.request._cached_tokens = start
                done.append(sequence)
            elif self._prefixes and self._prefixes.is_coming(sequence, shared, coming):
                continue  # It keeps its place and its seat.
            elif self._start(sequence, shared, start):
                admitted.append(sequence)
                sequence.computed = end = min(sequence.goal, start + budget)
                draws = end == sequence.length + sequence.pending
                chunks.append(Chunk(sequence, start, end, draws, sequence.admissions))
                budget -= end - start
                if self._prefixes:
                    coming |= self._prefixes.coming([sequence])
            else:
                break
        for sequence in admitted:
            del self.waiting[sequence]
        return done

    def _start(self, sequence: Sequence, shared: list[int], start: int) -> bool:
        """All its present tokens get blocks at once, so that a prefill never has to preempt."""
        missing = max(0, self._blocks_for(sequence.goal) - len(shared))
        if missing + sum(not self.pool.is_held(block) for block in shared) > self.pool.num_free:
            return False
        for block in shared:
            self.pool.hold(block)
        sequence.blocks = array("i", shared + [self.pool.allocate() for _ in range(missing)])
        sequence.written = len(shared) * self._block_size
        sequence.remembered = start // self._block_size
        sequence.admissions += 1
        if sequence.admissions == 1 and sequence.sampler.index == 0:
            sequence.request._cached_tokens = start
        self.running[sequence] = None
        return True

    def undo_draw(self, sequence: Sequence) -> None:
        """Have the sequence's last row run again, because its token was not drawn."""
        sequence.written = max(sequence.written, sequence.computed)
        sequence.computed -= 1

    def computed(self, chunks: list[Chunk]) -> None:
        """The chunks' step has ended."""
        if not self._prefixes:
            return
        size = self._block_size
        for chunk in [chunk for chunk in chunks if chunk.end // size > chunk.sequence.remembered]:
            if chunk.sequence.blocks and chunk.sequence.admissions == chunk.admission:
                self._prefixes.remember(chunk.sequence, chunk.end)
