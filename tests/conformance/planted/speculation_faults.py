"""Runners that are right for as long as a sequence samples one row and never goes back."""

from dataclasses import replace

import numpy as np

from fd_backends.contract import Feature, SparseRows
from fd_backends.ops import NumpyOps
from fd_backends.runner import OpsRunner
from tests.conformance.planted.registry import planted

RIGHT = "engine.speculation_with_a_draft_model[right]"
WRONG = "engine.speculation_with_a_draft_model[wrong]"
EDITS = "engine.speculation_edits_each_row_by_itself"


class BySequence(OpsRunner):
    """Notes, for each sampled row, the first and the last sampled row of its sequence."""

    def forward(self, batch):
        owners = np.searchsorted(batch.layout.query_starts, batch.sample_rows, "right")
        self.firsts = np.searchsorted(owners, owners)
        self.lasts = np.searchsorted(owners, owners, "right") - 1
        return super().forward(batch)


@planted(RIGHT, whole_graph=[RIGHT])
class OnlyTheLastRowHasLogits(BySequence):
    def sample(self, step, plan):
        step.logits = step.logits[self.lasts]
        super().sample(step, plan)


@planted(WRONG)
class EntropyOfARejectedRow(BySequence):
    def collect(self, step):
        result = super().collect(step)
        if scores := result.raw_scores:
            scores.entropy[:] = scores.entropy[self.lasts]
        return result


@planted(WRONG, whole_graph=[WRONG])
class RejectedRowsStayInTheCache(OpsRunner):
    """It appends to a sequence's cache, and so takes a position that it has seen as filled."""

    def allocate_cache(self, num_blocks):
        super().allocate_cache(num_blocks)
        self.lengths = np.zeros(num_blocks, np.int32)

    def forward(self, batch):
        layout = batch.layout
        first_blocks, counts = layout.block_tables[:, 0], np.diff(layout.query_starts)
        self.lengths[first_blocks[layout.seq_lens == counts]] = 0
        is_new = layout.positions >= np.repeat(self.lengths[first_blocks], counts)
        self.lengths[first_blocks] = layout.seq_lens
        slots = np.where(is_new, layout.slot_mapping, -1)
        return super().forward(replace(batch, layout=replace(layout, slot_mapping=slots)))


@planted(EDITS)
class PenaltiesOfTheFirstRow(BySequence):
    def sample(self, step, plan):
        if plan.edits and (penalties := plan.edits.penalties):
            old = penalties.history
            spans = [slice(*old.offsets[row : row + 2]) for row in self.firsts]
            history = SparseRows.from_rows([(old.ids[span], old.values[span]) for span in spans])
            edits = replace(plan.edits, penalties=replace(penalties, history=history))
            plan = replace(plan, edits=edits)
        super().sample(step, plan)


@planted(EDITS)
class MaskOfTheFirstRow(BySequence):
    def sample(self, step, plan):
        if plan.edits and (masks := plan.edits.masks) and len(masks.rows) == len(self.firsts):
            edits = replace(plan.edits, masks=replace(masks, words=masks.words[self.firsts]))
            plan = replace(plan, edits=edits)
        super().sample(step, plan)


@planted("engine.speculation_changes_no_bit", features=[Feature.BATCH_INVARIANT])
class OneRandomNumberForASequence(BySequence):
    def sample(self, step, plan):
        draw = replace(plan.draw, uniforms=plan.draw.uniforms[self.firsts])
        super().sample(step, replace(plan, draw=draw))


@planted(WRONG)
class RunnersShareOneCache(NumpyOps):
    """Its caches are kept in a global, so a draft model writes over the main model's."""

    caches = {}  # noqa: RUF012
    layer = 0

    def allocate_cache(self, shape, num_blocks):
        self.layer += 1
        cache = super().allocate_cache(shape, num_blocks)
        return self.caches.setdefault((self.layer, num_blocks), cache)
