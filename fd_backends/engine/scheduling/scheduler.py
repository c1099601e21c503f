"""Choosing each step's rows, and updating the sequences from the step's output."""

from __future__ import annotations

import itertools
import queue
from array import array
from collections.abc import Collection, Hashable
from typing import Literal

from fd_backends.contract import ExpertLayers
from fd_backends.engine.cache.block_pool import BlockPool
from fd_backends.engine.cache.prefix_cache import PrefixCache
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.results import FinishReason, SampleError
from fd_backends.engine.outputs.routed_experts import CachedRoutes
from fd_backends.engine.scheduling.fair_share import FairShare, WaitingQueue
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import Chunk, StepOutput, Verification
from fd_backends.sampling.hook_calls import HookError


class Scheduler:
    """Decides which sequences run, and is the only one that changes a sequence.

    Running sequences come first, in order of arrival, and then the waiting ones that `FairShare`
    has given a place. A prefill that takes several steps leaves up to half of each to the short
    work behind it. A step's work depends on `max_num_seqs`, and not on the length of the queue.
    """

    def __init__(
        self,
        options: EngineOptions,
        num_blocks: int,
        spare_blocks: int | None,
        experts: ExpertLayers | None = None,
    ) -> None:
        assert options.block_size and options.max_num_seqs and options.max_num_batched_tokens
        self.num_preemptions = 0
        self.num_drafted_tokens = self.num_accepted_tokens = 0
        self.updated: dict[Sequence, None] = {}
        """The sequences that have something to report. The engine empties it after each step."""
        self.validating: set[Sequence] = set()
        """The finished sequences whose answers are being validated."""
        self._validated: queue.SimpleQueue[Sequence] = queue.SimpleQueue()
        self._options = options
        self._max_seqs, self._max_rows = options.max_num_seqs, options.max_num_batched_tokens
        self._block_size = options.block_size
        self._pool_sizes = num_blocks, spare_blocks
        self._experts = experts
        self._fair_share = FairShare(self._max_seqs, self._max_rows, num_blocks, self._block_size)
        self.reset()

    def reset(self) -> None:
        """Start again with no sequence and an empty cache."""
        self.pool = BlockPool(*self._pool_sizes)
        self.waiting = WaitingQueue()
        self.running: dict[Sequence, None] = {}
        caches_prefixes = self._options.enable_prefix_caching
        self._prefixes = PrefixCache(self.pool, self._block_size) if caches_prefixes else None
        self._cached_routes = self._experts and CachedRoutes(
            self._experts, self.pool.num_blocks, self._block_size
        )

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

    # Before a step

    def schedule(self) -> list[Chunk]:
        """Choose the next step's chunks, and count their tokens as on the way."""
        chunks: list[Chunk] = []
        entering = self._make_way() if self.waiting else []
        budget, preemptions = self._max_rows, self.num_preemptions
        size, only_short = self._block_size, False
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
            if end <= len(sequence.blocks) * size or self._grow(sequence, end):
                admission, source = sequence.num_admissions, sequence.pending_row
                chunks.append(Chunk(sequence, start, end, end == known, admission, source))
                sequence.num_computed = end
                budget -= end - start
        if self.num_preemptions != preemptions:
            chunks = [chunk for chunk in chunks if chunk.sequence.status == "running"]
        elif entering and budget:
            self._admit(entering, chunks, budget, only_short)
        for row, sequence in enumerate([chunk.sequence for chunk in chunks if chunk.samples]):
            sequence.num_pending += 1
            sequence.pending_row = row
        return chunks

    def _make_way(self) -> list[Sequence]:
        """Return the waiting sequences that have a place, and preempt those that lose theirs."""
        entering, leaving = self._fair_share.choose(self.waiting, self.running, self.pool.num_free)
        for sequence in leaving:
            self._put_back(sequence)
        self.num_preemptions += len(leaving)
        return entering

    def _rows_behind(self, prefilling: Sequence, entering: list[Sequence], most: int) -> int:
        """The rows, up to `most`, with which later sequences would reach their next token."""
        later = itertools.takewhile(lambda one: one is not prefilling, reversed(self.running))
        needs = [one.num_needed - one.num_computed for one in later][::-1]
        if self.pool.num_free:
            needs += [one.num_needed for one in entering]
        rows = 0
        for need in needs:
            rows += need if rows + need <= most else 0
        return rows

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self._block_size)

    def _grow(self, sequence: Sequence, end: int) -> bool:
        """Make room up to `end` by preempting sequences; False if this one is among them."""
        while len(sequence.blocks) < self._blocks_for(end):
            if self.pool.num_free:
                sequence.blocks.append(self.pool.allocate())
                continue
            surplus = self._fair_share.beyond_block_share(self.running)
            self._put_back(victim := surplus or next(reversed(self.running)))
            self.num_preemptions += 1
            if victim is sequence:
                return False
        return True

    def _put_back(self, sequence: Sequence) -> None:
        """Free a sequence's blocks, and make it the first to be admitted again."""
        self._release(sequence)
        sequence.status = "waiting"
        self.waiting.add(sequence, first=True)

    def _admit(
        self, entering: list[Sequence], chunks: list[Chunk], budget: int, only_short: bool
    ) -> None:
        """Start these sequences, as far as the step's budget of rows and the cache allow."""
        prefixes, answered = self._prefixes, []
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
            shared, start = prefixes.match(sequence) if prefixes else ([], 0)
            if sequence.is_answered(num_routed=start):
                sequence.num_cached_tokens = start
                self._take_cached_routes(sequence, shared, start)
                answered.append(sequence)  # The prefix cache has given it all that it asks for.
            elif prefixes and prefixes.is_coming(sequence, shared, coming):
                # It keeps its place. If it lacks only scores, the other samples may go on.
                if not sequence.prompt_scores:
                    following.add(sequence.request_id)
            elif self._start(sequence, shared, start):
                self.waiting.discard(sequence)
                sequence.num_computed = end = min(sequence.num_needed, start + budget)
                samples = end == sequence.length + sequence.num_pending
                admission, source = sequence.num_admissions, sequence.pending_row
                chunks.append(Chunk(sequence, start, end, samples, admission, source))
                budget -= end - start
                if prefixes:
                    coming |= prefixes.coming([sequence])
            elif any(one.call == sequence.call for one in self.running):
                stalled.add(sequence.call)
            else:  # Nobody passes a call that has nothing running, or it might wait forever.
                break
        for sequence in answered:
            self.finish(sequence, "length")

    def _start(self, sequence: Sequence, shared: list[int], start: int) -> bool:
        """All its present tokens get blocks at once, so that a prefill never has to preempt."""
        missing = max(0, self._blocks_for(sequence.num_needed) - len(shared))
        if missing + sum(not self.pool.is_held(block) for block in shared) > self.pool.num_free:
            return False
        for block in shared:
            self.pool.hold(block)
        sequence.blocks = array("i", shared + [self.pool.allocate() for _ in range(missing)])
        sequence.num_written = len(shared) * self._block_size
        sequence.num_published_blocks = start // self._block_size
        sequence.num_borrowed_blocks = len(shared)
        sequence.sampling.distrusts_logits = bool(shared)
        self._take_cached_routes(sequence, shared, start)
        sequence.num_admissions += 1
        if sequence.num_admissions == 1:
            sequence.num_cached_tokens = start
        sequence.status = "running"
        self.running[sequence] = None
        return True

    def _take_cached_routes(self, sequence: Sequence, shared: list[int], start: int) -> None:
        if sequence.routes and self._cached_routes:
            sequence.routes.extend(0, self._cached_routes.read(shared, start))

    def make_room(self, sequence: Sequence, num_drafts: int) -> bool:
        """Give a scheduled sequence the blocks for its drafts, if that preempts nobody."""
        while len(sequence.blocks) < self._blocks_for(sequence.length + num_drafts):
            if not self.pool.num_free:
                return False
            sequence.blocks.append(self.pool.allocate())
        return True

    def undo_draw(self, sequence: Sequence) -> None:
        """Have the sequence's last row run again, because no token could be sampled from it."""
        sequence.num_written = max(sequence.num_written, sequence.num_computed)
        sequence.num_computed -= 1
        sequence.num_pending -= 1

    # After a step

    def update(self, output: StepOutput) -> Collection[Sequence]:
        """Apply a step's output to its sequences. Tokens and scores reach them nowhere else.

        Return the sequences that start again. Later steps in flight must ignore their rows.
        """
        restarted = self._handle_failures(output)
        scored = [entry for entry in output.prompt_scores if entry[0] not in restarted]
        for sequence, first_token, scores in scored:
            assert sequence.prompt_scores is not None
            if not isinstance(scores, SampleError):
                sequence.prompt_scores.write(first_token, scores)
        routed = self._record_routes(output, restarted) if self._cached_routes else []
        has_drafts = bool(output.verifications)
        self._publish_blocks(
            [c for c in output.chunks if not c.drafts] if has_drafts else output.chunks
        )
        for sequence in [entry[0] for entry in scored] + routed:
            if sequence.is_answered():
                self.finish(sequence, "length")

        logprobs, updated = output.logprobs, self.updated
        for row, (owner, token) in enumerate(zip(output.sampled, output.token_ids, strict=True)):
            if owner is None or owner.status == "finished" or owner in restarted:
                continue
            owner.num_pending -= 1
            owner.append_token(token, logprobs.get(row))
            if owner.status == "finished":  # type: ignore[comparison-overlap]
                self._release(owner)
                self._await_validation(owner)
                updated[owner] = None
            elif owner.streams:
                updated[owner] = None
        for verification in output.verifications:
            if verification.chunk.sequence.status == "running":
                self._verify(verification, output)
        return restarted

    def _verify(self, verification: Verification, output: StepOutput) -> None:
        """Take the tokens of a chunk with drafts, and give back all that its other rows hold."""
        chunk, sequence = verification.chunk, verification.chunk.sequence
        sequence.num_pending -= 1
        length = sequence.length
        if verification.has_mask:
            self._take_verified_tokens(verification, output)
        taken = sequence.tokens(length, sequence.length)
        accepted = sum(token == draft for token, draft in zip(taken, chunk.drafts, strict=False))
        for counter in (self, sequence):
            counter.num_drafted_tokens += len(chunk.drafts)
            counter.num_accepted_tokens += accepted
        if not taken:  # A draft that overflows spoils the rows before it, so they run again alone.
            sequence.undrafted_length = length
        sequence.num_computed = sequence.length - 1
        if sequence.status == "finished":
            self._release(sequence)
            self._await_validation(sequence)
        else:
            needed = self._blocks_for(sequence.length)
            self.pool.release(sequence.blocks[needed:])
            del sequence.blocks[needed:]
        if sequence.status == "finished" or (taken and sequence.streams):
            self.updated[sequence] = None

    def _take_verified_tokens(self, verification: Verification, output: StepOutput) -> None:
        """Treat each row as a plain step would, for as long as it had the input of that step.

        A row whose draw has failed is left to a plain step, which handles the failure.
        """
        chunk, sequence = verification.chunk, verification.chunk.sequence
        for number in range(len(chunk.drafts) + 1):
            if (row := verification.first_sampled_row + number) in output.failed_rows:
                return
            try:
                if number and sequence.sampling.ask_processors():
                    return  # This row was sampled without their edits. The next step applies them.
            except HookError as error:
                sequence.finish("error", error=SampleError("hook_failed", str(error)))
                return
            chunk.end = sequence.length
            self._publish_blocks([chunk])
            if sequence.routes and output.routed_experts is not None:
                ids = output.routed_experts[verification.first_row + number, None]
                sequence.routes.extend(chunk.end - 1, ids)
            sequence.append_token(token := output.token_ids[row], output.logprobs.get(row))
            if sequence.status == "finished" or chunk.drafts[number : number + 1] != (token,):
                return

    def _record_routes(self, output: StepOutput, restarted: Collection[Sequence]) -> list[Sequence]:
        """Keep the experts that the step's rows went to. Return the sequences that ask for them."""
        assert self._cached_routes and output.slots is not None
        if (ids := output.routed_experts) is not None:
            self._cached_routes.write(output.slots, ids)
        asking, row = [], 0
        for chunk in output.chunks:
            sequence, first, row = chunk.sequence, row, row + chunk.end - chunk.start
            row += len(chunk.drafts)
            if sequence.routes is None or sequence.status == "finished" or sequence in restarted:
                continue
            if ids is None:
                problem = "the backend left routed_experts out of a step's result"
                self.finish(sequence, "error", SampleError("step_failed", problem))
            elif not chunk.drafts:
                sequence.routes.extend(chunk.start, ids[first:row])
                asking.append(sequence)
        return asking

    def _handle_failures(self, output: StepOutput) -> set[Sequence]:
        """End the sequences whose rows have failed, and return those that get another try.

        NaN may have come from a cached block that another sequence spoiled. So a sequence that had
        borrowed blocks runs again without any, and fails only if it gets NaN by itself.
        """
        failures = {output.sampled[row]: error for row, error in output.failed_rows.items()}
        failures |= {one: e for one, _, e in output.prompt_scores if isinstance(e, SampleError)}
        restarted = set()
        for sequence, error in failures.items():
            if sequence is None or sequence.status == "finished":
                continue
            if self._prefixes and error.code == "logits_not_finite":
                self._prefixes.withdraw(sequence)
                if sequence.num_borrowed_blocks:
                    sequence.suspects = self._prefixes.borrowed_keys(sequence)
                    sequence.num_borrowed_blocks = sequence.num_pending = 0
                    sequence.num_cached_tokens *= bool(sequence.output)
                    if sequence.routes and not sequence.output:
                        sequence.routes.clear()
                    self._put_back(sequence)
                    restarted.add(sequence)
                    continue
            self.finish(sequence, "error", error)
        return restarted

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

    def _await_validation(self, sequence: Sequence) -> None:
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
            del sequence.blocks[:]
            self.finish(sequence, "error", error)
            self.updated[sequence] = None

    def _release(self, sequence: Sequence) -> None:
        self.waiting.discard(sequence)
        self.running.pop(sequence, None)
        self.pool.release(sequence.blocks)
        sequence.blocks = array("i")

    def _publish_blocks(self, chunks: list[Chunk]) -> None:
        """Offer the blocks that the chunks have filled to the prefix cache."""
        if not self._prefixes:
            return
        size = self._block_size
        for chunk in [c for c in chunks if c.end // size > c.sequence.num_published_blocks]:
            sequence = chunk.sequence
            if sequence.status == "running" and sequence.num_admissions == chunk.admission:
                if sequence.suspects:
                    if chunk.end < min(sequence.length, sequence.max_computed):
                        continue
                    self._prefixes.evict(sequence.suspects)  # Without them, it has met no NaN.
                    sequence.suspects = None
                full = chunk.end // size
                self._prefixes.publish(sequence, range(sequence.num_published_blocks, full))
                sequence.num_published_blocks = full
