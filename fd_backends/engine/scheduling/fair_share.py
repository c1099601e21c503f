"""Sharing the batch and the cache between calls, so that a large one cannot keep a small one out.

A call is one HTTP request, or one call of `LLM` or `AsyncLLM`, with all its prompts and samples.
Its share is an eighth of the places and of the cache. It may use more while no other call needs it.
"""

from __future__ import annotations

import heapq
from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Iterator, Mapping
from itertools import islice
from typing import Final

from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.scheduling.sequence import Sequence

_SHARES: Final = 8  # With smaller shares, the samples of a prompt would seldom run together.


class WaitingQueue:
    """The waiting sequences, by call and in order of arrival."""

    def __init__(self) -> None:
        self._calls: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        """Put a sequence behind those of its call, or with `first`, before all others."""
        members = self._calls.setdefault(sequence.call, OrderedDict())
        self._length += sequence not in members
        members[sequence] = None
        if first:
            members.move_to_end(sequence, last=False)
            self._calls.move_to_end(sequence.call, last=False)

    def discard(self, sequence: Sequence) -> None:
        """Take a sequence out of the queue, if it is there."""
        if (members := self._calls.get(sequence.call)) and sequence in members:
            del members[sequence]
            self._length -= 1
            if not members:
                del self._calls[sequence.call]

    def count(self, call: Hashable) -> int:
        """How many sequences of a call wait."""
        return len(self._calls.get(call, ()))

    def in_turn(self, places: Mapping[Hashable, int], share: int) -> Iterator[tuple[int, Sequence]]:
        """Yield the sequences in the order in which they get places, if calls hold `places` now.

        Each comes with the number of whole shares that its call holds before it. The lowest goes
        first, and then the oldest call. The queue is read only as far as the caller goes.
        """
        later: list[tuple[int, int, Iterator[Sequence], int]] = []
        for order, (call, waiting) in enumerate(self._calls.items()):
            members, held = iter(waiting), places.get(call, 0)
            if held < share:
                yield from ((0, sequence) for sequence in islice(members, share - held))
                held = share
            heapq.heappush(later, (held // share, order, members, share - held % share))
        while later:
            shares, order, members, count = heapq.heappop(later)
            if turn := list(islice(members, count)):
                yield from ((shares, sequence) for sequence in turn)
                heapq.heappush(later, (shares + 1, order, members, share))


class FairShare:
    """Chooses which waiting sequences get a place, and which running ones must make way."""

    def __init__(self, max_seqs: int, max_rows: int, cache: CacheManager) -> None:
        self._max_seqs, self._max_rows, self._cache = max_seqs, max_rows, cache
        self._place_share = max(1, max_seqs // _SHARES)
        self._block_share = max(1, cache.size.num_blocks // _SHARES)

    def choose(
        self, waiting: WaitingQueue, running: Collection[Sequence]
    ) -> tuple[list[Sequence], list[Sequence]]:
        """Return the sequences to admit, in order, and those to preempt for them."""
        staying = dict.fromkeys(running)
        entering = self._give_places(waiting, staying)
        entering = self._give_blocks(self._short_first(entering, waiting), staying)
        if len(staying) == len(running):
            return entering, []
        return entering, [one for one in running if one not in staying][::-1]

    def beyond_block_share(self, running: Collection[Sequence]) -> Sequence | None:
        """The newest sequence of the call that is furthest beyond its share of the cache, if any.

        A call always keeps one sequence, so the oldest of all is never chosen, and finishes.
        """
        places = Counter([one.call for one in running])
        for call, blocks in _blocks_by_call(running).most_common():
            if blocks > self._block_share and places[call] > 1:
                return [one for one in running if one.call == call][-1]
        return None

    def _give_places(self, waiting: WaitingQueue, staying: dict[Sequence, None]) -> list[Sequence]:
        """Hand out the free places, and then those of calls that hold more shares."""
        places = Counter([one.call for one in staying])
        entering: list[Sequence] = []
        for shares, sequence in waiting.in_turn(dict(places), self._place_share):
            if len(staying) + len(entering) == self._max_seqs:
                largest = max(places, key=places.__getitem__, default=None)
                if (places[largest] - 1) // self._place_share <= shares:
                    break
                del staying[next(one for one in reversed(staying) if one.call == largest)]
                places[largest] -= 1
            entering.append(sequence)
        return entering

    def _short_first(self, entering: list[Sequence], waiting: WaitingQueue) -> list[Sequence]:
        """Let short prompts of smaller calls pass a list of prompts, with up to half of a step."""
        if not entering:
            return entering
        rows, first_size = self._max_rows // 2, waiting.count(entering[0].call)
        passing: dict[Sequence, None] = {}
        for one in sorted(entering, key=lambda one: waiting.count(one.call)):
            if waiting.count(one.call) < first_size and one.num_needed <= rows:
                passing[one] = None
                rows -= one.num_needed
        return [*passing, *(one for one in entering if one not in passing)]

    def _give_blocks(
        self, entering: list[Sequence], staying: dict[Sequence, None]
    ) -> list[Sequence]:
        """Take blocks from calls beyond their share, for the sequences that stay within theirs."""
        needs = [self._cache.blocks_to_admit(one) for one in entering]
        free_blocks = self._cache.pool.num_free
        if sum(needs) <= free_blocks:
            return entering
        blocks, giving_way = _blocks_by_call(staying), set[Hashable]()
        for sequence, need in zip(entering, needs, strict=True):
            blocks[sequence.call] += need
            while need > free_blocks and blocks[sequence.call] <= self._block_share:
                if (victim := self.beyond_block_share(staying)) is None:
                    return [one for one in entering if one.call not in giving_way]
                del staying[victim]
                giving_way.add(victim.call)
                free_blocks += _own_blocks(victim)
            if need <= free_blocks:
                free_blocks -= need
        return [one for one in entering if one.call not in giving_way]


def _own_blocks(sequence: Sequence) -> int:
    return sequence.allocation.count_held(sequence.allocation.num_borrowed_blocks)


def _blocks_by_call(running: Collection[Sequence]) -> Counter[Hashable]:
    blocks: Counter[Hashable] = Counter()
    for sequence in running:
        blocks[sequence.call] += _own_blocks(sequence)
    return blocks
