"""Runners that mishandle recurrent state in the ways that engines have shipped."""

from dataclasses import replace

import numpy as np

from fd_backends.contract import StateSlots
from fd_backends.runner import OpsRunner
from tests.conformance.planted.registry import planted

ZEROS, SHORT = "runner.state_starts_from_zeros", "runner.state_after_a_short_prefill"
PADDING, SNAPSHOTS = "runner.padding_advances_no_state", "runner.snapshots"
DRAFTS, PREFIXES = "runner.state_of_each_draft", "engine.prefix_cache_with_state"
WRONG = "engine.speculation_with_state[wrong]"
RIGHT = "engine.speculation_with_state[right]"


class EditsSlots(OpsRunner):
    """`edit` gets one sequence's slot to read and its slots to write, and returns the first."""

    def forward(self, batch):
        if not batch.states:
            return super().forward(batch)
        starts, write = batch.layout.query_starts, batch.states.write.copy()
        sampled = np.diff(np.searchsorted(batch.sample_rows, starts))
        parts = zip(batch.states.read, np.split(write, starts[1:-1]), sampled, strict=True)
        read = np.array([self.edit(*part) for part in parts], np.int32)
        return super().forward(replace(batch, states=StateSlots(read=read, write=write)))


@planted(ZEROS, "engine.preemption_with_state", whole_graph=[ZEROS])
class NewSequenceInheritsAState(EditsSlots):
    """It counts on slots that were cleared once, when they were made."""

    def allocate_states(self, num_slots):
        super().allocate_states(num_slots)
        self.written = set()

    def edit(self, read, write, sampled):
        read = write[-1] if read < 0 and write[-1] in self.written else read
        self.written.update(write[write >= 0])
        return read


@planted(ZEROS)
class OneTokenPromptInheritsAState(NewSequenceInheritsAState):
    def edit(self, read, write, sampled):
        inherited = super().edit(read, write, sampled)
        return inherited if len(write) == 1 else read


@planted(SHORT, whole_graph=[SHORT])
class ShortPrefillIsTakenForDrafts(EditsSlots):
    """Four rows look like a token and three drafts, of which it takes none as accepted."""

    def edit(self, read, write, sampled):
        if len(write) == 4 and (write[:-1] < 0).all():
            write[:] = write[::-1].copy()
        return read


@planted(PADDING, whole_graph=[PADDING])
class PaddingAdvancesTheFirstSlot(OpsRunner):
    """It pads a decode step to a power of two, with rows whose slot is `slot`."""

    slot = 0

    def forward(self, batch):
        step, rows = super().forward(batch), len(batch.token_ids)
        if batch.states and rows == len(batch.states.read) and rows & (rows - 1):
            for states in self._states.values():
                states[0][self.slot] = np.roll(states[0][self.slot], -1, axis=0)
        return step


@planted(PADDING)
class PaddingAdvancesTheLastSlot(PaddingAdvancesTheFirstSlot):
    slot = -1


@planted(SNAPSHOTS, PREFIXES, whole_graph=[SNAPSHOTS, PREFIXES])
class SnapshotIsOneRowLate(EditsSlots):
    def edit(self, read, write, sampled):
        for row in np.flatnonzero((write[:-1] >= 0) & (write[1:] < 0)):
            write[row : row + 2] = -1, write[row]
        return read


@planted(SNAPSHOTS, PREFIXES)
class ReadingASnapshotAdvancesIt(OpsRunner):
    """Its kernel works in the slot that it reads, and copies the result."""

    def forward(self, batch):
        step = super().forward(batch)
        if slots := batch.states:
            last = slots.write[batch.layout.query_starts[1:] - 1]
            moves = (slots.read >= 0) & ~np.isin(slots.read, slots.write)
            for states in self._states.values():
                states[-1][slots.read[moves]] = states[-1][last[moves]]
        return step


@planted(DRAFTS, WRONG, whole_graph=[DRAFTS])
class RejectedDraftsStayInTheState(OpsRunner):
    """Every drafted row's slot gets the state after the last draft."""

    layers = slice(None)

    def forward(self, batch):
        step = super().forward(batch)
        if slots := batch.states:
            starts = batch.layout.query_starts
            last = np.repeat(slots.write[starts[1:] - 1], np.diff(starts))
            rows = batch.sample_rows[slots.write[batch.sample_rows] >= 0]
            for states in self._states.values():
                for part in states[self.layers]:
                    part[slots.write[rows]] = part[last[rows]]
        return step


@planted(DRAFTS, WRONG)
class RejectedDraftsStayInTheConvolution(RejectedDraftsStayInTheState):
    layers = slice(1)


@planted(DRAFTS, RIGHT)
class DraftsWriteNoSnapshot(EditsSlots):
    """It keeps only the state of a draft's last row, so a snapshot among the drafts is stale."""

    def edit(self, read, write, sampled):
        if sampled > 1:
            write[:-1] = -1
        return read
