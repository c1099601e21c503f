from dataclasses import replace

import numpy as np

from fd_backends.contract import LogitEdits
from fd_backends.runner import OpsRunner
from fd_backends.runner.sampler import Sampler
from tests.conformance.planted.registry import planted


@planted("runner.pause")
class PausedSequenceIsScored(OpsRunner):
    """It remembers spans by sequence, and still scores one whose sequence sat out."""

    open_spans = ()

    def forward(self, batch):
        present = batch.layout.block_tables[:, 0].tolist()
        stale = tuple(span for block, span in self.open_spans if block not in present)
        self.open_spans = list(zip(present, batch.score_spans, strict=False))
        return super().forward(replace(batch, score_spans=stale + batch.score_spans))


@planted("runner.reorder")
class TablesKeptByPlace(OpsRunner):
    """It uploads the block tables again only when their shape changes."""

    tables = np.empty(0)

    def forward(self, batch):
        if batch.layout.block_tables.shape != self.tables.shape:
            self.tables = batch.layout.block_tables
        return super().forward(
            replace(batch, layout=replace(batch.layout, block_tables=self.tables))
        )


@planted("runner.split", "engine.logprobs[chunked]")
class LastScoreOfAChunkWrapsAround(OpsRunner):
    """It takes targets from the chunk's own tokens."""

    def forward(self, batch):
        following = np.roll(batch.token_ids, -1)
        spans = [
            replace(span, targets=following[span.first_row :][: len(span.targets)])
            for span in batch.score_spans
        ]
        return super().forward(replace(batch, score_spans=tuple(spans)))


@planted("runner.span_inside_a_chunk")
class SpansStartWithTheirChunk(OpsRunner):
    def forward(self, batch):
        starts = batch.layout.query_starts
        spans = [
            replace(span, first_row=starts[starts <= span.first_row][-1])
            for span in batch.score_spans
        ]
        return super().forward(replace(batch, score_spans=tuple(spans)))


@planted("runner.preempt", "engine.logprobs[preempted]")
class WritesEachSlotOnce(OpsRunner):
    """It takes a slot that it has filled to be a cache hit."""

    filled = frozenset()

    def forward(self, batch):
        slots = batch.layout.slot_mapping
        layout = replace(
            batch.layout, slot_mapping=np.where(np.isin(slots, [*self.filled]), -1, slots)
        )
        self.filled |= set(slots.tolist())
        return super().forward(replace(batch, layout=layout))


@planted("runner.shared_prefix")
class CachedRowsAreSkipped(OpsRunner):
    """It takes the slot -1 for padding."""

    def forward(self, batch):
        return super().forward(
            replace(batch, token_ids=batch.token_ids * (batch.layout.slot_mapping >= 0))
        )


@planted("runner.one_sequence")
class PromptLogprobsComeBackEmpty(OpsRunner):
    def forward(self, batch):
        return super().forward(replace(batch, score_spans=()))


@planted("runner.scoring_memory_is_bounded")
class AllLogitsAtOnce(OpsRunner):
    def allocate_cache(self, num_blocks):
        self.ops.logits_slice_bytes = 1 << 40
        super().allocate_cache(num_blocks)


@planted("runner.raw_and_processed_scores")
class RawScoresAreEdited(OpsRunner):
    def sample(self, step, plan):
        step.logits = self.ops.edit_logits(step.logits, plan.edits or LogitEdits())
        super().sample(step, replace(plan, edits=None))


@planted("runner.sampling[masks]")
class TemperatureAppliedTwice(OpsRunner):
    def sample(self, step, plan):
        query = replace(plan.processed_query, temperatures=plan.draw.temperatures)
        super().sample(step, replace(plan, processed_query=query))


@planted("runner.plan_leaves_no_residue")
class MaskOutlivesItsStep(OpsRunner):
    masks = None

    def sample(self, step, plan):
        edits = plan.edits or LogitEdits()
        self.masks = edits.masks or self.masks
        super().sample(step, replace(plan, edits=replace(edits, masks=self.masks)))


@planted("runner.mixed_prefill_and_decode")
class TokensInDeviceOrder(OpsRunner):
    """It puts decode rows first, and forgets to undo that for the tokens."""

    def forward(self, batch):
        self.order = np.argsort(np.diff(batch.layout.query_starts) > 1, kind="stable")
        return super().forward(batch)

    def collect(self, step):
        result = super().collect(step)
        return replace(result, token_ids=result.token_ids[self.order])


@planted("runner.only_named_rows_are_sampled")
class UnfinishedPrefillDraws(OpsRunner):
    def forward(self, batch):
        last_rows = np.resize(batch.layout.query_starts[1:] - 1, len(batch.sample_rows))
        return super().forward(replace(batch, sample_rows=last_rows))


@planted("runner.warm_up_changes_nothing")
class WarmUpLeavesABias(OpsRunner):
    residue = 0

    def warm_up(self):
        self.residue = np.float32(2e-5)

    def sample(self, step, plan):
        step.logits[:, ::2] += self.residue
        super().sample(step, plan)


@planted("runner.every_batch_size")
class GraphPaddingWritesAnOldSlot(OpsRunner):
    """A decode of 9 to 15 rows replays a graph of 16, whose spare rows repeat the last step's."""

    last = None

    def forward(self, batch):
        rows, layout = len(batch.token_ids), batch.layout
        if self.last is not None and rows == len(layout.seq_lens) and 8 < rows < 16:
            for cache in self._caches:
                cache.reshape(-1, *cache.shape[2:])[self.last[-1]] = 0
        self.last = layout.slot_mapping
        return super().forward(batch)


@planted("runner.large_batch")
class SequenceIndexIsAByte(OpsRunner):
    def forward(self, batch):
        tables = batch.layout.block_tables
        layout = replace(batch.layout, block_tables=tables[np.arange(len(tables)).astype(np.uint8)])
        return super().forward(replace(batch, layout=layout))


@planted("runner.observing_changes_nothing", "engine.observers_change_nothing")
class EntropyNormalisesInPlace(OpsRunner):
    def sample(self, step, plan):
        if plan.raw_query and plan.raw_query.entropy:
            step.logits -= np.log(np.exp(step.logits).sum(axis=1, keepdims=True))
        super().sample(step, plan)


@planted("runner.rows_do_not_leak")
class OneMaximumForAllRows(OpsRunner):
    def sample(self, step, plan):
        step.logits = step.logits - step.logits.max()
        super().sample(step, plan)


@planted("runner.read_logits", "engine.hooks")
class ReadsTheFirstRows(OpsRunner):
    def read_logits(self, step, edits, rows):
        return super().read_logits(step, edits, np.arange(len(rows), dtype=np.int32))


@planted("runner.one_sequence")
class ReusesItsOutputBuffer(OpsRunner):
    def allocate_cache(self, num_blocks):
        self.buffer = np.zeros(1024, np.int32)
        super().allocate_cache(num_blocks)

    def collect(self, step):
        result = super().collect(step)
        self.buffer[: len(result.token_ids)] = result.token_ids
        return replace(result, token_ids=self.buffer[: len(result.token_ids)])


@planted("runner.one_sequence")
class WritesToTheBatch(OpsRunner):
    def forward(self, batch):
        step = super().forward(batch)
        batch.layout.positions[:] += 1
        return step


@planted("runner.block_size[64]")
class BlockSizeAssumed(OpsRunner):
    def load_model(self, spec):
        return super().load_model(replace(spec, block_size=16))


@planted("engine.undeclared_is_refused", features=["graphs_of_the_future"])
class UnknownFeature(OpsRunner):
    pass


@planted("engine.entry_module_is_light")
class HeavyEntryModule(OpsRunner):
    """All of these are: their entry module imports the shared runner, and so torch."""


@planted("engine.penalties")
class PenaltyHistoryIsAStepOld(OpsRunner):
    older = None

    def sample(self, step, plan):
        penalties, self.older = self.older or plan.edits.penalties, plan.edits.penalties
        super().sample(step, replace(plan, edits=replace(plan.edits, penalties=penalties)))


class OneTemperatureSampler(Sampler):
    def _ask(self, logits, ids, query):
        temperatures = np.full_like(query.temperatures, query.temperatures[0])
        return super()._ask(logits, ids, replace(query, temperatures=temperatures))


@planted("runner.span_query[mixed]", "runner.long_span_over_a_wide_vocabulary")
class OneTemperatureForASpan(OpsRunner):
    def _new_sampler(self):
        return OneTemperatureSampler(self.ops, self._info.vocab_size)


@planted("runner.shared_prefix")
class SlotsComeFromTheTable(OpsRunner):
    def forward(self, batch):
        layout = batch.layout
        tables = np.repeat(layout.block_tables, np.diff(layout.query_starts), axis=0)
        slots = 16 * tables[range(len(tables)), layout.positions // 16] + layout.positions % 16
        return super().forward(replace(batch, layout=replace(layout, slot_mapping=slots)))


@planted("runner.model_info_and_close")
class BlockBytesOfOneLayer(OpsRunner):
    def load_model(self, spec):
        info = super().load_model(spec)
        return replace(info, block_bytes=info.block_bytes // spec.config["num_hidden_layers"])


@planted("runner.option_is_honoured_or_refused")
class ActivationAssumed(OpsRunner):
    def load_model(self, spec):
        return super().load_model(replace(spec, config={**spec.config, "hidden_act": "silu"}))


@planted("engine.weight_update", features=["weight_update"])
class PackedHeadOutlivesAnUpdate(OpsRunner):
    def update_weights(self, update):
        head = self._weights.handles["head"]
        super().update_weights(update)
        self._install(replace(self._weights, handles=self._weights.handles | {"head": head}))


@planted("engine.bad_update_changes_nothing", features=["weight_update"])
class BadUpdateIsHalfApplied(OpsRunner):
    def check_weights(self, update):
        old = self._weights.handles
        self._install(
            replace(self._weights, handles=old | {"final_norm": old["layers.0.mlp_norm"]})
        )
        super().check_weights(update)


@planted("engine.sleep_and_wake_up", features=["weight_update"])
class WakingReadsTheFirstCheckpoint(OpsRunner):
    def restore_weights(self):
        self.load_model(self._spec)


@planted("engine.freed_windows[some-layers]")
class OneTableForAllGroups(OpsRunner):
    def forward(self, batch):
        layouts = (batch.layout,) * len(batch.other_layouts)
        return super().forward(replace(batch, other_layouts=layouts))


@planted("engine.freed_windows[some-layers]")
class FullLayersReportAWindow(OpsRunner):
    """It reads behind the window that it has reported."""

    def load_model(self, spec):
        info = super().load_model(spec)
        return replace(info, cache_groups=info.cache_groups[-1:] * len(info.cache_groups))
