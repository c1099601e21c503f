"""`StateCache`: the slots that hold sequences' recurrent states, and snapshots of prefixes.

Running a row again would advance a state twice. So wherever the engine may go back, to a rejected
draft or to a row whose mask came late, the earlier state stays in a slot of its own.

A snapshot is the state before the last token of a block, under that block's hash. That row can then
run again, to draw from it or to score the token after the block. Where snapshots lie changes only
the speed, because a state has the same bits however it was reached.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Final, NamedTuple

import numpy as np

from fd_backends.contract import StateSlots
from fd_backends.engine.cache.allocation import HeldStates, Snapshot
from fd_backends.engine.cache.block_pool import BlockPool
from fd_backends.engine.cache.size import CacheSize
from fd_backends.engine.scheduling.sequence import Sequence

_GENERATION_PROMPT_TOKENS: Final = 32  # Enough to spell an empty thinking block byte by byte.


class Run(NamedTuple):
    """The positions `start` to `end` of one sequence, which one step computes."""

    sequence: Sequence
    held: HeldStates
    start: int
    end: int
    first_kept: int
    """The next run may start at any position from this one to `end`."""


class StateCache:
    """Hands out one runner's state slots, for the `CacheManager`.

    A sequence takes snapshots near its prompt's end, where it parts from a cached prefix, and at
    the newest block of its reply. It holds the first kind while it runs. All others are evicted
    when their slots are needed, least recently used first.
    """

    def __init__(self, size: CacheSize, *, takes_snapshots: bool) -> None:
        self.pool = BlockPool(size.num_states, size.spare_states)
        self._size, self._takes_snapshots = size.block_size, takes_snapshots
        self._coming: set[bytes | None] = set()
        """The keys of the snapshots that running sequences will take as they prefill."""

    def _key(self, sequence: Sequence, position: int) -> bytes:
        return sequence.prefix_hash(position // self._size, self._size)

    def _positions(self, after: int, last: int) -> range:
        """The positions above `after` and up to `last` where a snapshot can lie, latest first."""
        return range((last + 1) // self._size * self._size - 1, after, -self._size)

    def latest(self, sequence: Sequence, last: int) -> int:
        """The latest position, up to `last`, that a sequence can start from."""
        positions = self._positions(0, last) if self._takes_snapshots else ()
        found = (at for at in positions if self.pool.find(self._key(sequence, at)) is not None)
        return next(found, 0)

    def is_coming(self, sequence: Sequence, start: int, last: int) -> bool:
        """Whether another sequence is about to take a snapshot between these positions."""
        return any(self._key(sequence, at) in self._coming for at in self._positions(start, last))

    def _prompt_positions(self, sequence: Sequence) -> set[int]:
        """Where the same prompt, and a chat's next turn, will want to start.

        The first lies as early as it can if at most two blocks are to run again, so it mostly
        serves the next turn too. That turn drops the thinking that the generation prompt opens.
        """
        last_end = len(sequence.prompt) - self._size
        ends = last_end, min(last_end, _start_of_thinking(sequence))
        return {at for end in ends for at in self._positions(0, end - 1)[:1]}

    def _is_known(self, sequence: Sequence, position: int) -> bool:
        if sequence.num_nan_blocks:  # It is about to replace the snapshots of its prefix.
            return False
        key = self._key(sequence, position)
        return key in self._coming or self.pool.find(key) is not None

    def _plan_snapshot(self, sequence: Sequence, held: HeldStates, at: int, *, kept: bool) -> None:
        key = None if sequence.num_nan_blocks else self._key(sequence, at)
        held.snapshots[at] = Snapshot(self.pool.allocate(), key, kept)
        if key:
            self._coming.add(key)

    def admit(self, sequence: Sequence, start: int, num_own: int) -> HeldStates | None:
        """Give a sequence the snapshot at `start` and its own slots. None if too few are free."""
        pool = self.pool
        of_prompt = self._prompt_positions(sequence) if self._takes_snapshots else set()
        missing = [at for at in of_prompt if at > start and not self._is_known(sequence, at)]
        found = pool.find(self._key(sequence, start)) if start else None
        if num_own + len(missing) + (found is not None and not pool.is_held(found)) > pool.num_free:
            return None
        held = HeldStates(num_own)
        if found is not None:
            pool.hold(found)
            held.at[start] = found
            if start in of_prompt:
                pool.hold(found)
                held.kept.append(found)
        self.reserve(held, num_own)
        for at in missing:
            self._plan_snapshot(sequence, held, at, kept=True)
        return held

    def snapshot_near(self, sequence: Sequence, held: HeldStates, last: int) -> None:
        """Have a sequence take a snapshot just before `last`, where another prompt parts from it.

        It does not if one lies within two blocks, if it is past that place, or if no slot is free.
        """
        near, done = self._positions(0, last)[:2], max(held.at, default=0)
        if (
            self._takes_snapshots
            and len(near) == 2
            and near[0] > done
            and self.pool.num_free
            and not any(at in held.snapshots or self._is_known(sequence, at) for at in near)
        ):
            self._plan_snapshot(sequence, held, near[0], kept=False)

    def reserve(self, held: HeldStates, count: int) -> bool:
        """Give a sequence slots for so many states at once, or none if too few are free."""
        if (missing := count - len(held.own)) > self.pool.num_free:
            return False
        held.own += [self.pool.allocate() for _ in range(missing)]
        return True

    def place(self, runs: Iterable[Run]) -> StateSlots:
        """Choose the slots that a step reads and writes. Each run has reserved what it keeps."""
        pool, read, write = self.pool, list[int](), list[int]()
        done: list[int] = []  # No other run may get these, since this step still reads some.
        for sequence, held, start, end, first_kept in runs:
            states, first_row = held.at, len(write) - start - 1
            read.append(states[start] if start else -1)
            write += [-1] * (end - start)
            done += [states.pop(at) for at in [*states] if not first_kept <= at <= start]
            if self._takes_snapshots and end >= len(sequence.prompt):
                self._follow_reply(sequence, held, start, end)
            for at, snapshot in held.snapshots.items():
                if start < at <= end:
                    write[first_row + at] = snapshot.slot
            unused = [slot for slot in held.own if slot not in states.values()]
            for at in range(max(first_kept, start + 1), end + 1):
                if write[first_row + at] < 0:
                    write[first_row + at] = unused.pop()
                states[at] = write[first_row + at]
                pool.hold(states[at])
            if len(held.own) > held.num_own:
                done += _take_surplus(held)
        pool.release(done)
        return StateSlots(read=np.array(read, np.int32), write=np.array(write, np.int32))

    def _follow_reply(self, sequence: Sequence, held: HeldStates, start: int, end: int) -> None:
        """Nobody knows where a reply will end, so each block's snapshot replaces the one before."""
        after = max(start, len(sequence.prompt) - 1, sequence.length - 1 - self._size)
        for at in self._positions(after, end):
            if at not in held.snapshots and self.pool.num_free:
                held.snapshots[at] = Snapshot(self.pool.allocate(), None, kept=False)

    def roll_back(self, held: HeldStates, position: int) -> None:
        """Keep only the latest state up to a position, and give back the slots of drafts."""
        latest = max((at for at in held.at if at <= position), default=0)
        self.pool.release([held.at.pop(at) for at in [*held.at] if at != latest])
        self.pool.release(_take_surplus(held))

    def publish(self, sequence: Sequence, held: HeldStates, end: int) -> None:
        """Offer the snapshots of the blocks that are full at `end` to later sequences."""
        for at in sorted(at for at in held.snapshots if at < end):
            (slot, announced, kept), key = held.snapshots.pop(at), self._key(sequence, at)
            self._coming.discard(announced)
            if self.pool.find(key) is None:
                self.pool.remember(slot, key, None)
                replaced = [old for old in held.published if old >= len(sequence.prompt)]
                self._forget(map(held.published.pop, replaced))
                held.published[at] = key
            if kept:
                held.kept.append(slot)
            else:
                self.pool.release([slot])

    def withdraw(self, held: HeldStates) -> None:
        """Take a sequence's snapshots out of the cache, since its logits were NaN."""
        self._forget(held.published.values())

    def evict(self, sequence: Sequence, end: int) -> None:
        """Take the snapshots of a sequence's tokens before `end` out of the cache."""
        self._forget(self._key(sequence, at) for at in self._positions(0, end - 1))

    def _forget(self, keys: Iterable[bytes]) -> None:
        for key in keys:
            if (slot := self.pool.find(key)) is not None:
                self.pool.forget(slot)

    def free(self, held: HeldStates) -> None:
        """Take back all slots of a sequence. Its snapshots stay cached until they are evicted."""
        self._coming.difference_update(one.key for one in held.snapshots.values())
        unfinished = [one.slot for one in held.snapshots.values()]
        self.pool.release([*held.own, *held.at.values(), *unfinished, *held.kept])


def _start_of_thinking(sequence: Sequence) -> int:
    """Where the prompt's last tokens open the model's thinking, or else the prompt's length."""
    prompt, marks = sequence.prompt, sequence.sampling.settings.thinking_marks
    if marks.start:
        following = b""
        for at in reversed(range(len(prompt))[-_GENERATION_PROMPT_TOKENS:]):
            following = marks.pieces[prompt[at]] + following
            if marks.start.text in following:
                return at
    return len(prompt)


def _take_surplus(held: HeldStates) -> list[int]:
    """Remove the slots that a sequence got for drafts and no longer needs, and return them."""
    unused = [slot for slot in held.own if slot not in held.at.values()]
    surplus = unused[: len(held.own) - held.num_own]
    held.own = [slot for slot in held.own if slot not in surplus]
    return surplus


def states_to_keep(sequence: Sequence, end: int) -> int:
    """With drafts up to `end`, a sequence keeps each state from that before its last token on."""
    return max(1, end - (sequence.length - 1) + 1)
