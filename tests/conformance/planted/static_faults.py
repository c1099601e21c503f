"""An emulated chip with static shapes and arrays that cannot be written, and its mistakes."""

import copy
import dataclasses

import numpy as np

from fd_backends.contract import Buckets, Feature
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner, StaticRunner
from tests.conformance.planted.registry import correct, planted

DENSE, EXPERTS = "runner.buckets[dense]", "runner.buckets[experts]"
RECURRENT, ENGINE = "runner.buckets[recurrent]", "engine.buckets"
FEATURES = [Feature.OVERLAP, Feature.WEIGHT_UPDATE]


class StaticOps(NumpyOps):
    """A compiled function works on copies of the caches, so only what it returns is written."""

    buckets = Buckets(tokens=(4, 16, 64), logits=(2, 16), context=(32, 512))
    runner = StaticRunner

    def compile(self, function):
        def run(weights, caches, inputs):
            with np.errstate(all="ignore"):  # Padding rows read slots that hold anything.
                return function(weights, copy.deepcopy(caches), inputs)

        return run


def with_buckets(*checks):
    return planted(*checks, features=FEATURES)


correct(
    StaticOps,
    *(DENSE, EXPERTS, RECURRENT, ENGINE, "engine.buckets_with_drafts"),
    *("engine.seeds", "engine.penalties", "runner.span_query[top_k=all]"),
    "runner.observing_changes_nothing",
    features=FEATURES,
)


@with_buckets(DENSE)
class PaddingWritesTheLastSlot(StaticOps):
    """Its arrays count the slot -1 from their end."""

    def attention(self, qkv, cache, plan, options):
        slots = plan.slot_mapping % (cache.shape[0] * cache.shape[1])
        return super().attention(qkv, cache, dataclasses.replace(plan, slot_mapping=slots), options)


@with_buckets(DENSE)
class PaddingOfOneBucketWritesSlotZero(StaticOps):
    def plan_attention(self, layout, shape):
        slots = layout.slot_mapping.clip(min=0 if len(layout.positions) == 16 else -1)
        return dataclasses.replace(layout, slot_mapping=slots)


@with_buckets(DENSE)
class PaddingRowIsSampled(StaticOps):
    """It takes a step's last row to be the last row of its bucket."""

    class runner(StaticRunner):
        def forward(self, batch):
            rows, last = batch.sample_rows, len(batch.token_ids) - 1
            size = min(size for size in self.buckets.tokens if size > last)
            rows = np.where(rows == last, size - 1, rows)
            return super().forward(dataclasses.replace(batch, sample_rows=rows))


@with_buckets(RECURRENT)
class PaddingAdvancesTheLastState(StaticOps):
    """It writes the last sequence's state when its scan ends, which is after the padding."""

    def plan_states(self, query_starts, slots):
        write = slots.write.copy()
        if len(writing := np.flatnonzero(write >= 0)):
            last = writing[-1]
            write[last], write[-1] = -1, slots.write[last]
            query_starts = np.where(query_starts > last, len(write), query_starts)
        return super().plan_states(query_starts, dataclasses.replace(slots, write=write))


@with_buckets(ENGINE)
class WeightsAreFrozenAtCompilation(StaticOps):
    def compile(self, function):
        run, first = super().compile(function), {}
        return lambda weights, *others: run(first.setdefault("weights", weights), *others)


@with_buckets(DENSE)
class BlockTablesAreFrozenAtCompilation(StaticOps):
    """The tables stay on the host, so each program keeps those of the step that compiled it."""

    def plan_attention(self, layout, shape):
        key = len(layout.positions), layout.block_tables.shape
        tables = vars(self).setdefault("tables", {}).setdefault(key, layout.block_tables)
        return dataclasses.replace(layout, block_tables=tables)


@with_buckets("runner.sampling[padding]")
class VocabLimitIsFrozenAtCompilation(StaticOps):
    def draw(self, logits, settings, keep_processed):
        limit = vars(self).setdefault("vocab_limit", settings.vocab_limit)
        settings = dataclasses.replace(settings, vocab_limit=limit)
        return super().draw(logits, settings, keep_processed)


@with_buckets(DENSE, RECURRENT)
class CachesAreNotTakenBack(StaticOps):
    def compile(self, function):
        run = super().compile(function)
        return lambda weights, caches, inputs: (caches, run(weights, caches, inputs)[1])


@with_buckets(DENSE, EXPERTS, ENGINE)
class PlanHasTheShapeOfItsWrites(StaticOps):
    def plan_attention(self, layout, shape):
        return layout, np.flatnonzero(layout.slot_mapping >= 0)

    def attention(self, qkv, cache, plan, options):
        return super().attention(qkv, cache, plan[0], options)


@with_buckets(DENSE)
class BucketsAreDeclaredAndNotUsed(StaticOps):
    @staticmethod
    def runner(ops, options, buckets):
        return OpsRunner(ops, options)


@with_buckets(DENSE, ENGINE)
class WarmUpLeavesOutTheLargestBucket(StaticOps):
    class runner(StaticRunner):
        def _warm_up_model(self, idle, tokens, context):
            if tokens < self.buckets.tokens[-1]:
                super()._warm_up_model(idle, tokens, context)


@with_buckets(ENGINE)
class UpdateCompilesAgain(StaticOps):
    class runner(StaticRunner):
        def update_weights(self, update):
            self._compiled = None
            super().update_weights(update)
