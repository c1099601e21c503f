"""`DrafterCache`: how far a draft model has computed each sequence, and where its states lie."""

from __future__ import annotations

from collections.abc import Iterable

from fd_backends.contract import StateSlots
from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.cache.states import Run, StateCache, states_to_keep
from fd_backends.engine.scheduling.sequence import Sequence


class DrafterCache:
    """A draft model's view of the `CacheManager`, which rolls back and frees for both models.

    It has one cache group, like the model beside it, and uses the same block table. State slots
    are its own, since it computes a sequence at other times.
    """

    def __init__(self, manager: CacheManager) -> None:
        self._manager, self._block_size = manager, manager.size.block_size

    @property
    def _states(self) -> StateCache | None:
        return self._manager.drafter_states

    def match(self, sequence: Sequence) -> int:
        """The first position that a draft model must compute, after blocks that others filled.

        What has left the window is skipped, which can only make its guesses worse.
        """
        allocation, size = sequence.allocation, self._block_size
        done = max(allocation.num_drafter_computed, allocation.firsts[0] * size)
        for index in range(done // size, sequence.length // size):
            if allocation.tables[0][index] not in self._manager.pool.filled_by_drafter:
                break
            done = (index + 1) * size
        allocation.num_drafter_computed = done
        return done

    def start(self, sequence: Sequence, last: int) -> int:
        """The latest position, up to `last`, from which a draft model can go on."""
        if not self._states:
            return last
        if held := sequence.allocation.drafter_states:
            return max((at for at in held.at if at <= last), default=0)
        return self._states.latest(sequence, min(last, sequence.length - 1))

    def allocate(self, sequence: Sequence, start: int, end: int) -> bool:
        """Give a draft model the state slots for some rows, if it needs any. False if it cannot.

        It keeps a state for each position that verification may send it back to.
        """
        allocation, states = sequence.allocation, self._states
        if not states:
            return True
        if not allocation.drafter_states:
            if start != self.start(sequence, start):  # The snapshot was just evicted.
                return False
            allocation.drafter_states = states.admit(sequence, start, 1)
        held = allocation.drafter_states
        return held is not None and states.reserve(held, states_to_keep(sequence, end))

    def place_states(self, parts: Iterable[tuple[Sequence, int, int]]) -> StateSlots | None:
        """Choose the state slots of a step, from its sequences with their starts and ends."""
        if not self._states:
            return None
        runs = []
        for sequence, start, end in parts:
            held = sequence.allocation.drafter_states
            assert held
            runs.append(Run(sequence, held, start, end, min(end, sequence.length - 1)))
        return self._states.place(runs)

    def commit(self, sequence: Sequence, end: int) -> None:
        """Note that a draft model has computed up to `end`, and let others share what is full."""
        allocation, filled = sequence.allocation, self._manager.pool.filled_by_drafter
        allocation.num_drafter_computed = end
        full = min(end, sequence.length) // self._block_size
        if self._states and (held := allocation.drafter_states):
            self._states.publish(sequence, held, full * self._block_size)
        for index in reversed(range(allocation.firsts[0], full)):
            if (block := allocation.tables[0][index]) in filled:
                break
            filled.add(block)
