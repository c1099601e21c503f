"""`CacheManager`: the one owner of the cache's blocks and state slots."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

from fd_backends.contract import ExpertLayers, StateSlots
from fd_backends.engine.cache.allocation import Allocation, HeldStates
from fd_backends.engine.cache.block_pool import BlockPool
from fd_backends.engine.cache.prefix_cache import PrefixCache, PrefixHit
from fd_backends.engine.cache.size import CacheSize
from fd_backends.engine.cache.states import Run, StateCache, states_to_keep
from fd_backends.engine.outputs.routed_experts import CachedRoutes
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import Chunk


class CacheManager:
    """Gives sequences their blocks and state slots, and takes them back. It never decides who runs.

    A sequence goes through `match` and `admit`, then `allocate` before and `commit` after each of
    its steps, with `roll_back` for rejected drafts, and at last `free`.

    A group with a sliding window gives up its oldest blocks in `commit`. Their entries then repeat
    the oldest block that is left, which is always full. So a kernel that reads behind its window
    and masks the result meets finite values of the same sequence, and never another's NaN.
    """

    def __init__(
        self,
        size: CacheSize,
        *,
        max_rows: int,
        caches_prefixes: bool,
        experts: ExpertLayers | None = None,
        has_states: bool = False,
        drafter_has_states: bool = False,
    ) -> None:
        self.size = size
        self._have_states = has_states, drafter_has_states
        self._caches_prefixes, self._experts = caches_prefixes, experts
        self._windowed = [(group, window) for group, window in enumerate(size.windows) if window]
        self._lookahead = max_rows + max((window for _, window in self._windowed), default=0)
        self.reset()

    def reset(self) -> None:
        """Start again with an empty cache. Earlier allocations must not be used any more."""
        size = self.size
        self.pool = BlockPool(size.num_blocks, size.spare_blocks)
        self.prefixes = PrefixCache(self.pool, size) if self._caches_prefixes else None
        self.routes = self._experts and CachedRoutes(
            self._experts, size.num_blocks, size.block_size
        )
        self.states, self.drafter_states = (
            StateCache(size, takes_snapshots=self._caches_prefixes) if has_states else None
            for has_states in self._have_states
        )

    def match(self, sequence: Sequence) -> PrefixHit:
        """Find where a waiting sequence could start. It gets the prompt scores that are cached."""
        if not self.prefixes:
            return PrefixHit(0, 0, [[] for _ in self.size.windows])
        hit = self.prefixes.match(sequence, sequence.length - 1)
        if not self.states or sequence.is_answered(num_routed=hit.start):
            return hit
        reach = hit.start
        while (start := self.states.latest(sequence, hit.start)) < hit.start:
            hit = self.prefixes.match(sequence, start)  # An earlier window may be gone.
        return hit._replace(reach=reach)

    def waits(self, sequence: Sequence, hit: PrefixHit, coming: dict[bytes, Sequence]) -> bool:
        """Whether a sequence should wait for a block or a snapshot that another is computing.

        That other one is asked for a snapshot where the two prompts part.
        """
        if not (self.prefixes and self.prefixes.is_coming(sequence, hit, coming)):
            return bool(self.states and self.states.is_coming(sequence, hit.start, hit.reach))
        if self.states:
            leader, end = self.prefixes.parting(sequence, coming)
            assert leader.allocation.states
            self.states.snapshot_near(leader, leader.allocation.states, end - 1)
        return True

    def copy_routes(self, sequence: Sequence, hit: PrefixHit) -> None:
        """Give a sequence that asks for them the routed experts of the rows that it will skip."""
        if sequence.routes and sequence.routes.length < hit.start:
            assert self.prefixes and self.routes
            blocks = self.prefixes.run_of_blocks(sequence, range(hit.num_blocks))
            sequence.routes.extend(0, self.routes.read(blocks, hit.start))

    def blocks_to_admit(self, sequence: Sequence) -> int:
        """How many blocks a waiting sequence would get without a prefix hit."""
        return sum(self._first_lengths(sequence, 0, 0))

    def _first_lengths(self, sequence: Sequence, start: int, skipped: int) -> list[int]:
        """The length of each table at admission, if they hold all but `skipped` entries.

        All present tokens get their blocks at once, so that a prefill seldom has to preempt. Under
        a window, that takes only the blocks of one step and of the window.
        """
        size, windowed = self.size, len(self._windowed)
        whole, num_full = size.blocks_for(sequence.num_needed), len(size.windows) - windowed
        if not windowed:
            return [whole] * num_full
        fitting = (size.max_blocks_per_sequence - num_full * whole + skipped) // windowed
        sliding = min(whole, size.blocks_for(start + self._lookahead), fitting)
        return [whole] * num_full + [sliding] * windowed

    def admit(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Give a waiting sequence its prefix and its first blocks, or none if too few are free."""
        pool, block_size = self.pool, self.size.block_size
        firsts = [hit.num_blocks - len(blocks) for blocks in hit.blocks]
        lengths = self._first_lengths(sequence, hit.start, sum(firsts))
        missing = [max(0, length - hit.num_blocks) for length in lengths]
        borrowed = [block for blocks in hit.blocks for block in blocks]
        if sum(missing) + sum(not pool.is_held(block) for block in borrowed) > pool.num_free:
            return False
        states = None
        if self.states:
            num_own = 2 if sequence.sampling.guide else 1  # After a late mask, a row runs again.
            if (states := self.states.admit(sequence, hit.start, num_own)) is None:
                return False
            self.states.snapshot_near(sequence, states, hit.reach)
        self.copy_routes(sequence, hit)  # Before an allocation evicts what lies behind a window.
        for block in borrowed:
            pool.hold(block)
        tables = [
            array("i", blocks[:1] * first + blocks + [pool.allocate() for _ in range(count)])
            for blocks, first, count in zip(hit.blocks, firsts, missing, strict=True)
        ]
        sequence.allocation = Allocation(
            tables=tables,
            firsts=firsts,
            num_slots=min(map(len, tables)) * block_size,
            num_written=hit.num_blocks * block_size,
            num_borrowed_blocks=hit.num_blocks,
            num_committed_blocks=hit.start // block_size,
            states=states,
        )
        return True

    def allocate(self, sequence: Sequence, end: int) -> int:
        """Make room up to the position `end`, or as far as the free blocks go. Return how far."""
        allocation, pool, size = sequence.allocation, self.pool, self.size
        room = pool.num_free
        if self._windowed:  # Otherwise the limit on a request's length sees to this.
            room = min(room, size.max_blocks_per_sequence - allocation.count_held())
        while allocation.num_slots < end:
            length = allocation.num_slots // size.block_size
            short = [table for table in allocation.tables if len(table) == length]
            if (room := room - len(short)) < 0:
                return allocation.num_slots
            for table in short:
                table.append(pool.allocate())
            allocation.num_slots += size.block_size
        return end

    def allocate_draft(self, sequence: Sequence, end: int) -> bool:
        """Make room for drafted rows up to `end`, if there is any. Each keeps its own state."""
        held = sequence.allocation.states
        if self.states and held and not self.states.reserve(held, states_to_keep(sequence, end)):
            return False
        return self.allocate(sequence, end) == end

    def place_states(self, chunks: list[Chunk]) -> StateSlots | None:
        """Choose the state slots that a step reads and writes, if the model has any."""
        if not self.states:
            return None
        runs = []
        for chunk in chunks:
            sequence, held, end = chunk.sequence, chunk.allocation.states, chunk.end
            assert held
            may_repeat = chunk.drafts or (chunk.samples and sequence.sampling.guide)
            first_kept = end - 1 if may_repeat else end
            runs.append(Run(sequence, held, chunk.start, end + len(chunk.drafts), first_kept))
        return self.states.place(runs)

    def frees_after_step(self, sequence: Sequence) -> bool:
        """Whether the step in flight will move the sequence's window past blocks that it holds."""
        firsts, computed = sequence.allocation.firsts, sequence.num_computed
        return any(self.size.first_needed(w, computed) > firsts[at] for at, w in self._windowed)

    def commit(self, chunks: Iterable[Chunk]) -> None:
        """Offer the blocks that chunks have filled as prefixes, and free those behind a window."""
        if not (self.prefixes or self._windowed):
            return
        size = self.size.block_size
        for chunk in [c for c in chunks if c.end // size > c.allocation.num_committed_blocks]:
            if chunk.sequence.status == "running" and chunk.sequence.allocation is chunk.allocation:
                self._publish(chunk.sequence, chunk.end)
                if self._windowed:
                    self._slide(chunk.allocation, chunk.end)

    def _publish(self, sequence: Sequence, end: int) -> None:
        allocation, full = sequence.allocation, end // self.size.block_size
        if self.prefixes:
            if sequence.num_nan_blocks:
                if end < min(sequence.length, sequence.max_computed):
                    return
                # Without them it has met no NaN, so they were the cause.
                self.prefixes.evict(sequence, range(sequence.num_nan_blocks))
                if self.states:
                    self.states.evict(sequence, sequence.num_nan_blocks * self.size.block_size)
                sequence.num_nan_blocks = 0
            self.prefixes.publish(sequence, range(allocation.num_committed_blocks, full))
            if self.states and allocation.states:
                self.states.publish(sequence, allocation.states, end)
        allocation.num_committed_blocks = full

    def _slide(self, allocation: Allocation, end: int) -> None:
        for group, window in self._windowed:
            table, first = allocation.tables[group], self.size.first_needed(window, end)
            if first > allocation.firsts[group]:
                # Reversed, so that the blocks which lie furthest behind are evicted first.
                self.pool.release(table[allocation.firsts[group] : first][::-1])
                table[:first] = table[first : first + 1] * first
                allocation.firsts[group] = first

    def roll_back(self, sequence: Sequence) -> None:
        """Give back the blocks and states that only rejected drafts have needed."""
        allocation, needed = sequence.allocation, self.size.blocks_for(sequence.length)
        for table in allocation.tables:
            self.pool.release(table[needed:])
            del table[needed:]
        allocation.num_slots = min(allocation.num_slots, needed * self.size.block_size)
        allocation.num_drafter_computed = min(allocation.num_drafter_computed, sequence.length - 1)
        for states, held in self._held_states(allocation):
            states.roll_back(held, sequence.length - 1)

    def _held_states(self, allocation: Allocation) -> list[tuple[StateCache, HeldStates]]:
        if not (allocation.states or allocation.drafter_states):
            return []
        pairs = (self.states, allocation.states), (self.drafter_states, allocation.drafter_states)
        return [(states, held) for states, held in pairs if states and held]

    def keep_written(self, sequence: Sequence) -> None:
        """Have the rows that were scheduled so far write nothing if they run again."""
        allocation = sequence.allocation
        allocation.num_written = max(allocation.num_written, sequence.num_computed)

    def free(self, sequence: Sequence) -> None:
        """Take back all that a sequence holds. Its prefixes stay cached until room is needed."""
        allocation = sequence.allocation
        for blocks in allocation.held():
            self.pool.release(blocks)
        allocation.tables = [array("i") for _ in allocation.tables]
        allocation.num_slots = 0
        for states, held in self._held_states(allocation):
            states.free(held)
        allocation.states = allocation.drafter_states = None

    def handle_nan(self, sequence: Sequence) -> bool:
        """Uncache what a sequence with NaN logits wrote. Return whether it deserves another try.

        It does if it has borrowed blocks, which another sequence may have spoiled. It then gets no
        prefix hit, and if that helps, those blocks leave the cache too.
        """
        if not self.prefixes:
            return False
        self.prefixes.withdraw(sequence)
        allocation = sequence.allocation
        for states, held in self._held_states(allocation):
            states.withdraw(held)
        sequence.num_nan_blocks, allocation.num_borrowed_blocks = allocation.num_borrowed_blocks, 0
        return sequence.num_nan_blocks > 0
