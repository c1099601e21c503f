"""Graphs on the NumPy ops, and mistakes that show only in some of those graphs."""

import copy
import dataclasses

import numpy as np

from fd_backends.contract import BatchLayout, Feature, Graphs, StagedStep
from fd_backends.ops import NumpyOps
from tests.conformance.planted.registry import correct, planted

BY_BATCH, BY_CONTEXT = "runner.graphs_by_batch_size", "runner.graphs_by_context_length"
FIELDS = [field.name for field in dataclasses.fields(BatchLayout)]
ODD_EDGE = 1376  # No round number, so only the keys tell the suite of it.


class RerunGraphs(Graphs):
    """Correct graphs, whose replay runs the captured function again on static inputs."""

    takes_drafts = takes_groups = True

    def __init__(self, ops, max_blocks):
        self.ops, self.max_blocks, self.static, self.key = ops, max_blocks, {}, None

    def stage(self, arrays, layout):
        rows, longest = len(layout.positions), int(layout.seq_lens.max())
        self.key = rows, ODD_EDGE if 1024 < longest <= ODD_EDGE else 1 << (longest - 1).bit_length()
        spare = self.max_blocks - layout.block_tables.shape[1]
        layout = dataclasses.replace(
            layout, block_tables=np.pad(layout.block_tables, ((0, 0), (0, spare)))
        )
        old = self.static.get(self.key)
        layout = self.ops.staged(layout, old, *self.key)
        if old is None:
            self.static[self.key] = layout = copy.deepcopy(layout)
        for name in FIELDS:
            if isinstance(array := getattr(self.static[self.key], name), np.ndarray):
                array[:] = getattr(layout, name)
        static = self.static[self.key]
        return StagedStep(self.key, static.positions, static, self.ops.upload(arrays))

    def capture(self, forward, ids):
        key, self.ops.kept = self.key, {}
        kept = self.ops.kept

        def replay(ids):
            self.ops.replaying, self.ops.kept = key, kept
            try:
                return forward(ids)
            finally:
                self.ops.replaying = None

        return replay


class GraphOps(NumpyOps):
    graphs_refresh_kept_tensors = True
    replaying = None
    """The rows and the context of the graph that is running."""

    def make_graphs(self, shape, max_rows, max_blocks):
        return RerunGraphs(self, max_blocks)

    def staged(self, layout, old, rows, context):
        """The layout that a graph gets, given that of its last step."""
        return layout


def in_graphs(*checks):
    return planted(*checks, features=[Feature.GRAPHS, Feature.WEIGHT_UPDATE])


correct(
    GraphOps,
    BY_BATCH,
    BY_CONTEXT,
    "engine.graphs[gptq-experts]",
    "runner.graphs[olmo3]",
    "runner.graphs[w8a8-experts]",
    features=[Feature.GRAPHS, Feature.INT8_ACTIVATIONS],
)


class IgnoresItsOptions(NumpyOps):
    """Its results are right, but it has neither the graphs nor the threads that it declares."""


correct(IgnoresItsOptions, features=[Feature.GRAPHS, Feature.NUM_THREADS], whole_graph=True)


@in_graphs(BY_BATCH)
class PaddingKeepsOldSlotsInOneGraph(GraphOps):
    def staged(self, layout, old, rows, context):
        if rows != 176 or old is None:
            return layout
        slots = np.where(layout.slot_mapping < 0, old.slot_mapping, layout.slot_mapping)
        return dataclasses.replace(layout, slot_mapping=slots)


@in_graphs(BY_BATCH)
class PaddingWritesSlotZero(GraphOps):
    def staged(self, layout, old, rows, context):
        slots = layout.slot_mapping.clip(min=0 if rows > 256 else -1)
        return dataclasses.replace(layout, slot_mapping=slots)


@in_graphs(BY_CONTEXT)
class GraphLosesItsLastKey(GraphOps):
    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        if not self.replaying or self.replaying[1] != ODD_EDGE:
            return out
        positions = plan.positions.clip(max=ODD_EDGE - 2)
        short = {
            "positions": positions,
            "seq_lens": positions + 1,
            "slot_mapping": positions * 0 - 1,
        }
        return super().attention(qkv, cache, dataclasses.replace(plan, **short), options)


@in_graphs(BY_CONTEXT)
class LongGraphsKeepTheirFirstTables(GraphOps):
    def staged(self, layout, old, rows, context):
        if context <= 16_384 or old is None:
            return layout
        return dataclasses.replace(layout, block_tables=old.block_tables)


@in_graphs(BY_CONTEXT)
class LongGraphsWriteNoKey(GraphOps):
    """It attends to its own key directly, so only a later step misses it."""

    def attention(self, qkv, cache, plan, options):
        if not self.replaying or self.replaying[1] <= 4096:
            return super().attention(qkv, cache, plan, options)
        return super().attention(qkv, cache.copy(), plan, options)


class StaleRouting(GraphOps):
    def select_experts(self, x, router, options):
        ids, weights = super().select_experts(x, router, options)
        self.chosen, is_stale = ids, self.replaying and self.is_stale(*self.replaying)
        return self.kept.setdefault("ids", ids) if is_stale else ids, weights

    def apply_experts(self, x, ids, *others):
        return super().apply_experts(x, self.chosen, *others)


@in_graphs(BY_CONTEXT)
class RoutedExpertsAreStaleInLongGraphs(StaleRouting):
    def is_stale(self, rows, context):
        return context > 2048


@in_graphs(BY_BATCH)
class RoutedExpertsAreStaleInLargeGraphs(StaleRouting):
    def is_stale(self, rows, context):
        return rows > 320


@in_graphs("engine.graphs[gptq]", "engine.graphs[wint4]")
class GraphsDropAQuantizedBias(GraphOps):
    def quantized_linear(self, x, weight):
        return super().quantized_linear(x, weight._replace(bias=None) if self.replaying else weight)


@in_graphs("runner.graphs[mistral]")
class LongGraphsIgnoreTheWindow(GraphOps):
    def attention(self, qkv, cache, plan, options):
        if self.replaying and self.replaying[1] > 512:
            options = dataclasses.replace(options, sliding_window=None)
        return super().attention(qkv, cache, plan, options)


@in_graphs("runner.graphs[gptq]")
class LargerGraphsIgnoreThePermutation(GraphOps):
    def quantized_linear(self, x, weight):
        if self.replaying and self.replaying[0] > 16 and weight.places is not None:
            weight = weight._replace(places=np.sort(weight.places))
        return super().quantized_linear(x, weight)


@in_graphs(BY_CONTEXT)
class GraphsWorkspaceHoldsTooFewKeys(GraphOps):
    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        out[plan.seq_lens.cumsum() > 1 << 17 if self.replaying else []] = 0
        return out


@in_graphs(BY_CONTEXT)
class SplitsOfALargeBatchOutgrowTheirWorkspace(GraphOps):
    """It has room for each row's parts of the graph's longest context, whatever the rows hold."""

    def attention(self, qkv, cache, plan, options):
        out = super().attention(qkv, cache, plan, options)
        if self.replaying and self.replaying[0] > 64 and self.replaying[1] > 2048:
            out[-len(out) // 2 :] = 0
        return out
