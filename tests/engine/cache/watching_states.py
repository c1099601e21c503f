"""Watches an engine's state slots at every step, and fills each newly allocated one with NaN."""

from collections import Counter

import numpy as np

from conformance_tests.kit.models.recipes import POISON
from fd_backends.contract import BatchLayout, StateSlots, StepBatch


class StateWatch:
    """Unless the model is poisoned, a new slot gets the state of some other text instead."""

    def __init__(self, engine, runner, states, held_by):
        self._scheduler, self._states, self._held_by = engine._scheduler, states, held_by
        self._forward, self._fresh = runner.forward, []
        self._runner, self._num_groups = runner, len(self._scheduler.cache.size.windows)
        allocate = states.pool.allocate

        def allocating():
            self._fresh.append(slot := allocate())
            return slot

        states.pool.allocate, runner.forward = allocating, self._checking

    def _checking(self, batch):
        self.check_owners()
        starts, read, write = batch.layout.query_starts, batch.states.read, batch.states.write
        assert ((read < 0) == (batch.layout.positions[starts[:-1]] == 0)).all()
        assert len(set(write[write >= 0])) == (write >= 0).sum()
        for number, own in enumerate(np.split(write, starts[1:-1])):
            assert not set(own[own >= 0]) & {*np.delete(read, number), *self._states.pool._hashes}
        if self._fresh:
            self.poison(self._fresh)
            self._fresh.clear()
        return self._forward(batch)

    def check_owners(self):
        """Each slot is held, cached or empty, and all holds are those of running sequences."""
        pool, holders, coming = self._states.pool, Counter(), set()
        for held in filter(None, (self._held_by(s.allocation) for s in self._scheduler.running)):
            holders.update([*held.own, *held.at.values(), *held.kept])
            holders.update(one.slot for one in held.snapshots.values())
            coming |= {one.key for one in held.snapshots.values()} - {None}
        assert (holders, coming) == (pool._holders, self._states._coming)
        assert sorted([*holders, *pool._evictable, *pool._empty]) == [*range(pool._touched)]

    def poison(self, slots):
        count = len(slots := np.unique(slots).astype(np.int32))
        layout = BatchLayout(
            positions=np.arange(count, dtype=np.int32),
            slot_mapping=np.full(count, -1, np.int32),
            query_starts=np.array([0, count], np.int32),
            seq_lens=np.array([count], np.int32),
            block_tables=np.zeros((1, count), np.int32),
        )
        batch = StepBatch(
            token_ids=np.full(count, POISON, np.int32),
            layout=layout,
            other_layouts=(layout,) * (self._num_groups - 1),
            states=StateSlots(read=np.array([-1], np.int32), write=slots),
            sample_rows=slots[:0],
        )
        self._runner.collect(self._forward(batch))


def watch_states(engine):
    """A watch for the model and one for its draft model, if they have recurrent state."""
    cache = engine._scheduler.cache
    watched = (
        (engine.runner, cache.states, lambda allocation: allocation.states),
        (engine._started.draft_runner, cache.drafter_states, lambda one: one.drafter_states),
    )
    return [StateWatch(engine, *one) for one in watched if one[1]]
