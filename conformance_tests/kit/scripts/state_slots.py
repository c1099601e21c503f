"""`StateBook`: the slots in which a script's steps read and leave their recurrent states."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from conformance_tests.kit.scripts.script import Part, Script, Seq, ints
from fd_backends.contract import StateSlots

_Place = tuple[Seq, int]
"""A sequence's state before some position."""


def _reads(script: Script) -> Counter[_Place]:
    """How many parts start from each state. In a shared prefix, that may be another sequence's."""
    reads, done = Counter[_Place](), defaultdict[Seq, set[int]](set)
    for step in script:
        for part in step:
            owner = part.seq
            while part.start not in done[owner] and owner.shares:
                owner = owner.shares
            reads[owner, part.start] += 1
        for part in step:
            done[part.seq].update(range(part.start + 1, part.end + 1))
    return reads


def slots_needed(script: Script) -> int:
    """Enough slots for a script, and for other steps that are as wide as its widest."""
    book, most = StateBook(script, 2 * sum(map(len, script))), 0
    for step in script:
        book.slots(step)
        most = max(most, book.num_in_use)
    return most + 2 * max(map(len, script), default=16)


class StateBook:
    """Writes the state at each part's end, and wherever a later part of the script starts.

    So a part that goes back is a rejected draft, and one in a shared prefix reads a snapshot. The
    first and last slots go out first, since a stray write lands there. A freed slot goes out next,
    with what it holds. Most parts write the slot that they read, and some move to another.
    """

    def __init__(self, script: Script, num_slots: int) -> None:
        self._reads = _reads(script)
        shuffled = np.random.default_rng(2).permutation(range(1, num_slots - 1)).tolist()
        self._free: list[int] = [*shuffled, num_slots - 1, 0]
        self._slots: dict[_Place, int] = {}

    @property
    def num_in_use(self) -> int:
        """How many slots hold a state that may be read."""
        return len(self._slots)

    def _source(self, part: Part) -> _Place:
        owner = part.seq
        while (owner, part.start) not in self._slots and owner.shares:
            owner = owner.shares
        return owner, part.start

    def _new_slot(self) -> int:
        if self._free:
            return self._free.pop()
        return self._slots.pop(next(at for at in self._slots if self._reads[at] <= 0))

    def slots(self, parts: Sequence[Part]) -> StateSlots:
        """The slots of the next step, which is made of these parts."""
        sources = [self._source(part) for part in parts]
        read = [self._slots.get(source, -1) for source in sources]
        self._reads.subtract(sources)
        spent = [self._slots.pop(at) for at in dict.fromkeys(sources) if self._is_spent(at)]
        write: list[int] = []
        for part, own in zip(parts, read, strict=True):
            in_place = own in spent and read.count(own) == 1 and part.end % 5 != 0
            for position in range(part.start + 1, part.end + 1):
                place = part.seq, position
                if position < part.end and self._reads[place] <= 0:
                    write.append(-1)
                    continue
                write.append(spent.pop(spent.index(own)) if in_place else self._new_slot())
                spent += [self._slots.pop(place)] if place in self._slots else []
                self._slots[place], in_place = write[-1], False
        ends = [(part.seq, part.end) for part in parts if part.end == part.seq.length]
        self._free += spent + [self._slots.pop(at) for at in ends if self._is_spent(at)]
        return StateSlots(read=ints(read), write=ints(write))

    def _is_spent(self, place: _Place) -> bool:
        return place in self._slots and self._reads[place] <= 0
