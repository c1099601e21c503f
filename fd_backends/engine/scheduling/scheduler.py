"""`Scheduler`: choosing each step's rows."""

from __future__ import annotations

import itertools
import queue
from collections.abc import Hashable
from typing import Literal

from fd_backends.contract import Buckets
from fd_backends.engine.cache.allocation import Allocation
from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.cache.prefix_cache import PrefixHit
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.results import FinishReason, SampleError
from fd_backends.engine.scheduling.buckets import RowBuckets
from fd_backends.engine.scheduling.fair_share import FairShare, WaitingQueue
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import Chunk


class Scheduler:
    """Decides which sequences run. It asks the `CacheManager` for their blocks.

    Running sequences come first, in order of arrival, and then the waiting ones that `FairShare`
    has given a place. A prefill that takes several steps leaves up to half of each to the short
    work behind it. A step's work depends on `max_num_seqs`, and not on the length of the queue.
    """

    def __init__(
        self, options: EngineOptions, cache: CacheManager, buckets: Buckets | None
    ) -> None:
        assert options.max_num_seqs and options.max_num_batched_tokens
        self.cache = cache
        self.num_preemptions = 0
        self.num_drafted_tokens = self.num_accepted_tokens = 0
        self.updated: dict[Sequence, None] = {}
        """The sequences that have something to report. The engine empties it after each step."""
        self.validating: set[Sequence] = set()
        """The finished sequences whose answers are being validated."""
        self._validated: queue.SimpleQueue[Sequence] = queue.SimpleQueue()
        self._max_rows = options.max_num_batched_tokens
        self.buckets = RowBuckets(buckets.tokens if buckets else (), self._max_rows)
        self._fair_share = FairShare(options.max_num_seqs, self._max_rows, cache)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}

    def reset(self) -> None:
        """Start again with no sequence and an empty cache."""
        self.cache.reset()
        self.waiting, self.running = WaitingQueue(), {}

    def add(self, sequence: Sequence) -> None:
        """Put a sequence at the end of the queue."""
        sequence.status = "waiting"
        self.waiting.add(sequence)

    def defer(self, sequence: Sequence, status: Literal["compiling", "held"]) -> None:
        """Note why a sequence cannot be added yet."""
        sequence.status = status

    @property
    def is_idle(self) -> bool:
        """Whether every sequence that was added has finished."""
        return not (self.running or self.waiting or self.validating)

    def schedule(self) -> list[Chunk]:
        """Choose the next step's chunks, and count their tokens as on the way."""
        chunks: list[Chunk] = []
        entering = self._make_way() if self.waiting else []
        budget, preemptions = self._max_rows, self.num_preemptions
        only_short = False
        for sequence in list(self.running):  # This runs for every token, so it makes few calls.
            if budget == 0:
                break
            if sequence.status != "running":  # It was preempted in this step.
                continue
            start, known = sequence.num_computed, sequence.length + sequence.num_pending
            end = known if known <= sequence.max_computed else sequence.max_computed
            if end - start > budget:
                if only_short:
                    continue
                end = start + budget - self._rows_behind(sequence, entering, budget // 2)
                only_short = True
            if end <= start or ((guide := sequence.sampling.guide) and guide.busy):
                continue
            allocation, source = sequence.allocation, sequence.pending_row
            if end <= allocation.num_slots or (end := self._grow(sequence, end)):
                chunks.append(Chunk(sequence, start, end, end == known, allocation, source))
                sequence.num_computed = end
                budget -= end - start
        if self.num_preemptions != preemptions:
            chunks = [chunk for chunk in chunks if chunk.sequence.status == "running"]
        elif entering and budget:
            self._admit(entering, chunks, budget, only_short)
        if self.buckets.sizes:
            self.buckets.fit(chunks)
        for row, sequence in enumerate([chunk.sequence for chunk in chunks if chunk.samples]):
            sequence.num_pending += 1
            sequence.pending_row = row
        return chunks

    def _make_way(self) -> list[Sequence]:
        """Return the waiting sequences that have a place, and preempt those that lose theirs."""
        entering, leaving = self._fair_share.choose(self.waiting, self.running)
        for sequence in leaving:
            self.put_back(sequence)
        self.num_preemptions += len(leaving)
        return entering

    def _rows_behind(self, prefilling: Sequence, entering: list[Sequence], most: int) -> int:
        """The rows, up to `most`, with which later sequences would reach their next token."""
        later = itertools.takewhile(lambda one: one is not prefilling, reversed(self.running))
        needs = [one.num_needed - one.num_computed for one in later][::-1]
        if self.cache.pool.num_free:
            needs += [one.num_needed for one in entering]
        rows = 0
        for need in needs:
            rows += need if rows + need <= most else 0
        return rows

    def _grow(self, sequence: Sequence, end: int) -> int:
        """Make room for rows up to `end`, and preempt sequences if there is none for even one.

        Return where the rows must end, or 0 if the sequence sits out or was itself preempted.
        """
        while (room := self.cache.allocate(sequence, end)) <= sequence.num_computed:
            if self.cache.frees_after_step(sequence):
                return 0
            surplus = self._fair_share.beyond_block_share(self.running)
            self.put_back(victim := surplus or next(reversed(self.running)))
            self.num_preemptions += 1
            if victim is sequence:
                return 0
        return room

    def put_back(self, sequence: Sequence) -> None:
        """Free a sequence's blocks, and make it the first to be admitted again."""
        self._release(sequence)
        sequence.status = "waiting"
        self.waiting.add(sequence, first=True)

    def _admit(
        self, entering: list[Sequence], chunks: list[Chunk], budget: int, only_short: bool
    ) -> None:
        """Start these sequences, as far as the step's budget of rows and the cache allow."""
        prefixes, answered = self.cache.prefixes, []
        coming = prefixes.coming(self.running) if prefixes else {}
        following: set[str] = set()  # The requests whose samples wait for a block of their prompt.
        stalled: set[Hashable] = set()  # The calls whose next sequence does not fit the cache.
        for sequence in entering:
            if budget == 0:
                break
            if (only_short and sequence.num_needed > budget) or sequence.call in stalled:
                continue
            if sequence.request_id in following:
                continue
            hit = self.cache.match(sequence)
            if sequence.is_answered(num_routed=hit.start):
                sequence.num_cached_tokens = hit.start
                self.cache.copy_routes(sequence, hit)
                answered.append(sequence)  # The prefix cache has given it all that it asks for.
            elif self.cache.waits(sequence, hit, coming):
                # It keeps its place. If it lacks only scores, the other samples may go on.
                if not sequence.prompt_scores:
                    following.add(sequence.request_id)
            elif chunk := self._start(sequence, hit, budget):
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
                if prefixes:
                    coming |= prefixes.coming([sequence])
            elif any(one.call == sequence.call for one in self.running):
                stalled.add(sequence.call)
            else:  # Nobody passes a call that has nothing running, or it might wait forever.
                break
        for sequence in answered:
            self.finish(sequence, "length")

    def _start(self, sequence: Sequence, hit: PrefixHit, budget: int) -> Chunk | None:
        """Move a sequence into the batch and return its first chunk, if the cache has room."""
        is_new = not sequence.allocation.tables
        if not self.cache.admit(sequence, hit):
            return None
        if is_new:
            sequence.num_cached_tokens = hit.start
        sequence.sampling.may_inherit_nan = hit.num_blocks > 0
        sequence.status = "running"
        self.waiting.discard(sequence)
        self.running[sequence] = None
        allocation = sequence.allocation
        end = min(sequence.num_needed, hit.start + budget, allocation.num_slots)
        sequence.num_computed, samples = end, end == sequence.length + sequence.num_pending
        return Chunk(sequence, hit.start, end, samples, allocation, sequence.pending_row)

    def undo_draw(self, sequence: Sequence) -> None:
        """Have the sequence's last row run again, because no token could be sampled from it."""
        self.cache.keep_written(sequence)
        sequence.num_computed -= 1
        sequence.num_pending -= 1

    def finish(
        self, sequence: Sequence, reason: FinishReason, error: SampleError | None = None
    ) -> None:
        """End a sequence in any state, unless it has ended, and free its blocks."""
        if sequence.status != "finished":
            sequence.finish(reason, error=error)
            self._release(sequence)
            self.updated[sequence] = None
        elif sequence.validation:
            sequence.conclude(instead=(reason, error))
            self.validating.discard(sequence)
            self.updated[sequence] = None

    def retire(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch whose last token has ended it."""
        self._release(sequence)
        self.updated[sequence] = None
        if sequence.validation:
            self.validating.add(sequence)
            validated = self._validated  # The callback must not keep the scheduler alive.
            sequence.validation.add_done_callback(lambda _: validated.put(sequence))

    def conclude_validated(self) -> None:
        """Report the end of each sequence whose validation is done."""
        while not self._validated.empty():
            if (sequence := self._validated.get()) in self.validating:
                self.validating.remove(sequence)
                sequence.conclude()
                self.updated[sequence] = None

    def fail_all(self, sequences: list[Sequence], error: SampleError) -> None:
        """After a step that may have stopped anywhere: end these sequences, and trust no block."""
        self.reset()
        self.updated.clear()
        for sequence in sequences:
            sequence.allocation = Allocation()
            self.finish(sequence, "error", error)
            self.updated[sequence] = None

    def _release(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        self.running.pop(sequence, None)
        self.cache.free(sequence)
