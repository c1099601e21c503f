"""The portable ops' plan for recurrent states: which rows advance together, and in what order.

A sequence is cut into chunks, which end after 64 rows and at every row that writes a state. In each
round, the next chunk of every sequence advances at once. So the number of operators follows
neither the batch nor, but for one round in 64 rows, the length of a prompt.
"""

from __future__ import annotations

import itertools
from typing import Final, NamedTuple

import numpy as np

from fd_backends.contract import Floats, Ints, StateSlots, Tensor
from fd_backends.contract.ops import Upload

SPARE_SLOTS: Final = 2
"""They lie before the engine's. The first stays zero, and the second takes what nobody reads."""
# Sequences advance together if their longest chunks are within the same of these bounds, so that
# a decoding row is never padded to the length of a prompt's chunk.
_CHUNK_BOUNDS: Final = (1, 8, 64)


class Round(NamedTuple):
    """The next chunk of each of a group's first `size` sequences."""

    size: int
    slots: Tensor | None
    """[size]. Where their states go afterwards. None if no sequence keeps its state."""


class Group(NamedTuple):
    """Sequences whose chunks are padded to one length. Those with most chunks come first."""

    read: Tensor
    length: int
    rows: Tensor | None
    """The rows of each round's chunks, where T stands for padding. None for all rows in order."""
    rounds: list[Round]
    masks: list[Tensor]
    """[length, length] each: see `_masks`. There are none for a length of 1."""


def rows_to_read(slots: Ints) -> Ints:
    """Return where these slots lie in the states, with zeros for -1."""
    return np.where(slots < 0, 0, slots + SPARE_SLOTS).astype(np.int32)


def rows_to_write(slots: Ints) -> Ints:
    """Return where these slots lie in the states, with a spare slot for -1."""
    return np.where(slots < 0, 1, slots + SPARE_SLOTS).astype(np.int32)


def _masks(length: int) -> list[Floats]:
    """The diagonal, what lies below it, and that part cut up for inverting a triangular matrix.

    Cut n joins neighbouring blocks of 2 ** n rows on the diagonal.
    """
    row, column = np.indices((length, length))
    cuts = (((row ^ column) >> n == 1) & (row > column) for n in range((length - 1).bit_length()))
    return [mask.astype(np.float32) for mask in (row == column, row > column, *cuts)]


def _chunks(first: int, end: int, write: Ints) -> list[range]:
    ends = sorted({first, *(first + 1 + np.flatnonzero(write[first:end] >= 0)).tolist(), end})
    max_rows = _CHUNK_BOUNDS[-1]
    return [
        range(row, min(row + max_rows, stop))
        for start, stop in itertools.pairwise(ends)
        for row in range(start, stop, max_rows)
    ]


class StatePlan:
    """What the portable `causal_conv` and `gated_delta_rule` need for one step.

    A subclass's kernel may use `query_starts` and `slots`, the arguments of `plan_states`. Slot n
    is row `n + SPARE_SLOTS` of the states.
    """

    def __init__(self, upload: Upload, query_starts: Ints, slots: StateSlots) -> None:
        self.query_starts, self.slots = query_starts, slots
        self._upload = upload
        self._windows: dict[int, list[Tensor]] = {}
        decodes = bool((np.diff(query_starts) == 1).all())
        # In a decode step all rows write, so that a graph can serve any such step of its size.
        self._writing = np.flatnonzero(decodes | (slots.write >= 0))
        self.read, self.written = upload(
            [rows_to_read(slots.read), rows_to_write(slots.write[self._writing])]
        )
        self.groups: list[Group] = []
        self.places: Tensor | None = None
        """Where each row stands among the groups' padded rows. None if they are the same."""
        if decodes:
            self.groups = [Group(self.read, 1, None, [Round(len(slots.read), self.written)], [])]
        else:
            self._form_groups()

    def _form_groups(self) -> None:
        write, by_bound = self.slots.write, dict[int, list[tuple[int, list[range]]]]()
        bounds = itertools.pairwise(self.query_starts.tolist())
        for read, (first, end) in zip(self.slots.read, bounds, strict=True):
            if not (chunks := _chunks(first, end, write)):  # Padding has empty sequences.
                continue
            longest = max(map(len, chunks))
            bound = next(bound for bound in _CHUNK_BOUNDS if longest <= bound)
            by_bound.setdefault(bound, []).append((read, chunks))
        padded = [self._add_group(sequences) for sequences in by_bound.values()]
        places = np.argsort(np.concatenate(padded), kind="stable")[: len(write)]
        [self.places] = self._upload([places.astype(np.int32)])

    def _add_group(self, sequences: list[tuple[int, list[range]]]) -> Ints:
        """Plan one group, and return its padded rows."""
        reads, chunks = zip(*sorted(sequences, key=lambda one: -len(one[1])), strict=True)
        by_round = [[*filter(None, each)] for each in itertools.zip_longest(*chunks)]
        write, rounds = self.slots.write, []
        for each in by_round:
            slots = write[[chunk[-1] for chunk in each]]
            kept = self._upload([rows_to_write(slots)])[0] if (slots >= 0).any() else None
            rounds.append(Round(len(each), kept))
        starts, stops = np.array([(one.start, one.stop) for each in by_round for one in each]).T
        length = int((stops - starts).max())
        rows = starts[:, None] + np.arange(length)
        padded: Ints = np.where(rows < stops[:, None], rows, len(write)).astype(np.int32).ravel()
        read, uploaded, *masks = self._upload(
            [rows_to_read(np.array(reads)), padded, *(_masks(length) if length > 1 else ())]
        )
        self.groups.append(Group(read, length, uploaded, rounds, masks))
        return padded

    def windows(self, taps: int) -> list[Tensor]:
        """Return each tap's input for every row, and then the inputs that the written states keep.

        They index the rows of the sequences' states, followed by those of the step.
        """
        if taps not in self._windows:
            starts, kept = self.query_starts, taps - 1
            sequence = np.repeat(np.arange(len(starts) - 1), np.diff(starts))
            row = np.arange(starts[-1]) + np.arange(-kept, 1)[:, None]
            in_state = row - starts[sequence] + kept * (sequence + 1)
            at = np.where(row < starts[sequence], in_state, row + kept * (len(starts) - 1))
            indices = *at, at[1:, self._writing].T.ravel()
            self._windows[taps] = self._upload([one.astype(np.int32) for one in indices])
        return self._windows[taps]
