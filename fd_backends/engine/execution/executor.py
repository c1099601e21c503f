"""`Executor`: taking each scheduled step through the runner, and sampling its tokens."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final

import numpy as np

from fd_backends.contract import (
    ALL_BANNED,
    NOT_FINITE,
    Ints,
    ModelRunner,
    SamplingPlan,
    StepResult,
    TokenMasks,
)
from fd_backends.engine.execution.batching import build_batch, scored_chunks
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.logprobs import logprobs_by_row
from fd_backends.engine.outputs.results import SampleError
from fd_backends.engine.scheduling.scheduler import Scheduler
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.scheduling.step import Chunk, StepOutput, Verification
from fd_backends.engine.scheduling.updater import SequenceUpdater
from fd_backends.engine.speculation.draft import Draft
from fd_backends.engine.speculation.speculator import Speculator
from fd_backends.guided.masks.filling import MaskFiller
from fd_backends.guided.masks.guide import Guide
from fd_backends.sampling.grammar_masks import apply_stop_rules
from fd_backends.sampling.plan import Rows, build_plan
from fd_backends.sampling.survivors import asking_for_survivors, survivors
from fd_backends.tokenizer.token_table import TokenTable

_FAILED_DRAWS: Final = {
    ALL_BANNED: SampleError(
        "all_tokens_banned",
        "no token is left to draw: the grammar, hooks, bad_words and min_tokens together ban them "
        "all",
    ),
    NOT_FINITE: SampleError(
        "logits_not_finite",
        "the logits hold NaN or infinity; the model may overflow in this dtype or kv_cache_dtype",
    ),
}


def failed_draw(drawn: int) -> SampleError:
    """The error for a value that a runner has drawn in place of a token."""
    unknown = SampleError("invalid_token_drawn", f"the backend drew {drawn}, which is no token")
    return _FAILED_DRAWS.get(drawn, unknown)


@dataclass(slots=True)
class _StepInFlight:
    """A step that the runner has started, and whose results have not been collected."""

    chunks: list[Chunk]
    sampled: list[Sequence | None]
    """By sampled row. None for a draft's row, and once a token is known to be unwanted."""
    scored: list[tuple[Sequence | None, int]]
    """By span, with the first token that it scores. None once the scores are unwanted."""
    slots: Ints
    handle: Any = None
    plan: SamplingPlan | None = None
    survivor_states: Rows = ()
    """The state of each sampled row, if any of them asks for its sampling mask."""
    guided_rows: list[int] | None = None
    """The sampled rows whose grammar masks are being made. None until that has begun."""
    drafts: dict[int, Draft] = field(default_factory=dict)
    """The drafts that it verifies, by the sampled row that comes before each."""
    first_rows: dict[int, int] = field(default_factory=dict)
    """For each of those sampled rows, its place among all rows."""


class Executor:
    """Runs steps: it asks the scheduler for one, drives the runner, and hands the output back.

    With `async_scheduling`, a step's forward pass starts before the step before it is collected.
    A step that may have drafts needs the tokens before it, and so overlaps with no other.
    """

    def __init__(
        self,
        runner: ModelRunner[Any],
        scheduler: Scheduler,
        options: EngineOptions,
        table: TokenTable,
        speculator: Speculator | None = None,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._updater = SequenceUpdater(scheduler)
        self._options = options
        self._table = table
        self._speculator = speculator
        self._in_flight: list[_StepInFlight] = []
        self.reset()

    def reset(self) -> None:
        """Start again with no step in flight, and forget what the earlier ones have left."""
        self.abandon()
        if self._speculator:
            self._speculator.reset()
        self._masks = MaskFiller(self._runner.allocate_host)
        self._late: dict[Sequence, Guide] = {}
        """The sequences that sit out until their grammar masks are ready."""

    def step(self) -> bool:
        """Run one step, and return whether the runner had anything to do."""
        self._check_late_masks()
        if self._speculator and self._speculator.wants_step(self._scheduler.running):
            return self._step_with_drafts(self._speculator)
        chunks, overlapping = self._scheduler.schedule(), bool(self._in_flight)
        step = self._forward(chunks) if chunks else None
        if overlapping:
            self._collect()
        if step:
            self._sample(step)
            if not self._options.async_scheduling:
                self._collect()
        return bool(step or overlapping)

    def _step_with_drafts(self, speculator: Speculator) -> bool:
        if overlapping := bool(self._in_flight):
            self._collect()
        if not (chunks := self._scheduler.schedule()):
            return overlapping
        drafts = speculator.draft(chunks, self._scheduler.cache)
        self._sample(self._forward(chunks, {draft.sequence: draft for draft in drafts}))
        self._collect()
        speculator.learn(drafts)
        return True

    def abandon(self) -> None:
        """Let the runner end the steps in flight, whose results nobody wants."""
        while self._in_flight:
            with contextlib.suppress(Exception):
                self._runner.collect(self._in_flight.pop(0).handle)

    def _forward(
        self, chunks: list[Chunk], drafts: dict[Sequence, Draft] | None = None
    ) -> _StepInFlight:
        scored = scored_chunks(chunks)
        assert self._options.block_size
        states = self._scheduler.cache.place_states(chunks)
        batch = build_batch(chunks, scored, self._options.block_size, states)
        self._scheduler.buckets.count(len(batch.token_ids))
        step = _StepInFlight(
            chunks,
            [chunk.sequence for chunk in chunks if chunk.samples],
            [(chunks[number].sequence, first + 1) for number, first in scored],
            batch.layout.slot_mapping,
        )
        if drafts:
            step.sampled = []
            for chunk in [chunk for chunk in chunks if chunk.samples]:
                if chunk.drafts:
                    step.drafts[row := len(step.sampled)] = drafts[chunk.sequence]
                    step.first_rows[row] = batch.sample_rows.item(row)
                step.sampled += [chunk.sequence, *[None] * len(chunk.drafts)]
        if not self._in_flight:  # Otherwise the tokens that the masks depend on are not here yet.
            self._start_masks(step)
        step.handle = self._runner.forward(batch)
        self._in_flight.append(step)
        return step

    def _sample(self, step: _StepInFlight) -> None:
        masks = self._finish_masks(step)
        states = [s.sampling if s and s.status != "finished" else None for s in step.sampled]
        if not states:
            return
        for row, draft in step.drafts.items():
            states[row + 1 : row + len(draft.states)] = draft.states[1:]
        if masks and step.drafts:
            masks = _with_masks_of_drafts(masks, step.drafts)
        read_logits = partial(self._runner.read_logits, step.handle)
        step.plan, failures = build_plan(states, self._table.size, read_logits, masks)
        if (plan := asking_for_survivors(step.plan, states)) is not step.plan:
            step.survivor_states = states
        self._runner.sample(step.handle, plan)
        for row, cause in failures.items():
            if sequence := step.sampled[row]:
                self._scheduler.finish(sequence, "error", SampleError("hook_failed", cause))

    def _collect(self) -> None:
        step = self._in_flight.pop(0)
        output = self._output_of(step, self._runner.collect(step.handle))
        if restarted := self._updater.update(output):
            for later in self._in_flight:
                later.sampled = [None if one in restarted else one for one in later.sampled]
                later.scored = [(None if one in restarted else one, at) for one, at in later.scored]

    def _output_of(self, step: _StepInFlight, result: StepResult) -> StepOutput:
        output = StepOutput(
            step.chunks, step.sampled, slots=step.slots, routed_experts=result.routed_experts
        )
        for (sequence, first_token), scores in zip(step.scored, result.span_scores, strict=True):
            found = _FAILED_DRAWS[NOT_FINITE] if np.isnan(scores.logprobs).any() else scores
            if sequence:
                output.prompt_scores.append((sequence, first_token, found))
        for row, draft in step.drafts.items():
            has_mask, step.sampled[row] = step.sampled[row] is not None, None
            output.verifications.append(
                Verification(draft.chunk, step.first_rows[row], row, has_mask)
            )
        if step.plan is None:
            return output
        tokens = result.token_ids
        output.token_ids = tokens.tolist()
        for row in np.flatnonzero((tokens < 0) | (tokens >= self._table.size)).tolist():
            output.failed_rows[row] = failed_draw(output.token_ids[row])
        for row, state in enumerate(step.survivor_states):
            if state and state.settings.max_survivors and result.processed_scores:
                output.survivors[row] = survivors(result.processed_scores, row, state)
        for query, answer in (
            (step.plan.raw_query, result.raw_scores),
            (step.plan.processed_query, result.processed_scores),
        ):
            if query and answer:
                output.logprobs.update(logprobs_by_row(query, answer, tokens, self._table))
        return output

    # Grammar masks are filled in other threads, while the device runs the forward pass.

    def _start_masks(self, step: _StepInFlight) -> None:
        guides = {
            row: guide
            for row, s in enumerate(step.sampled)
            if s
            and s.sampling.guide
            and s.status != "finished"
            and (guide := s.sampling.active_guide)
        }
        step.guided_rows = [*guides]
        if guides:
            self._masks.start([*guides.values()])

    def _finish_masks(self, step: _StepInFlight) -> TokenMasks | None:
        if step.guided_rows is None:
            self._start_masks(step)
        if not (rows := step.guided_rows):
            return None
        words, may_end, missing = self._masks.wait()
        sequences = [sequence for row in rows if (sequence := step.sampled[row])]
        apply_stop_rules(words, may_end, [sequence.sampling for sequence in sequences])
        for number in missing:
            sequence = sequences[number]
            guide = sequence.sampling.guide
            assert guide is not None
            if guide.error:
                self._fail_grammar(sequence, guide)
            else:  # It sits out, so that one slow grammar delays nobody else.
                self._late[sequence] = guide
                if rows[number] not in step.drafts:  # The updater undoes those.
                    self._scheduler.undo_draw(sequence)
                step.sampled[rows[number]] = None
        return TokenMasks(rows=np.array(rows, np.int32), words=words)

    def _check_late_masks(self) -> None:
        self._masks.check_late_batches()
        for sequence, guide in list(self._late.items()):
            guide.check_deadline()
            if guide.error:
                self._fail_grammar(sequence, guide)
            if sequence.status == "finished" or not guide.busy:
                del self._late[sequence]

    def _fail_grammar(self, sequence: Sequence, guide: Guide) -> None:
        assert guide.error and guide.error_code
        self._scheduler.finish(sequence, "error", SampleError(guide.error_code, guide.error))


def _with_masks_of_drafts(masks: TokenMasks, drafts: dict[int, Draft]) -> TokenMasks:
    by_row = dict(zip(masks.rows.tolist(), masks.words, strict=True))
    for row, draft in drafts.items():
        by_row.update(enumerate(draft.masks[1:], row + 1))
    rows = sorted(by_row)
    return TokenMasks(rows=np.array(rows, np.int32), words=np.array([by_row[row] for row in rows]))
