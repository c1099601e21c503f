"""`StaticRunner`: the shared runner, for a device that compiles a program for each shape."""

from __future__ import annotations

import itertools
import logging
from dataclasses import replace
from functools import partial

import numpy as np

from fd_backends.contract import (
    BatchLayout,
    Buckets,
    ModelInfo,
    ModelSpec,
    Ops,
    RunnerOptions,
    SamplingPlan,
    StateSlots,
    StepBatch,
    Tensor,
)
from fd_backends.runner import warm_up_steps
from fd_backends.runner.compiled_model import CompiledModel
from fd_backends.runner.largest_step import USUAL_TOP_K, largest_step
from fd_backends.runner.loaded_weights import LoadedWeights
from fd_backends.runner.padded_sampler import PaddedSampler
from fd_backends.runner.padding import StepSizes, bucket, check_spec, padded, padded_slots
from fd_backends.runner.sampler import StepHandle
from fd_backends.runner.shared import OpsRunner, exclusive
from fd_backends.support.progress import loading_progress

logger = logging.getLogger(__name__)


class StaticRunner(OpsRunner):
    """Pads each part of a step to one of `buckets`, runs it through `Ops.compile`, and trims it.

    `warm_up` meets every shape that a later step can have. The model has a program for each bucket
    of tokens and context. All other programs depend on one bucket, except that `logprobs` has one
    for each number of rows and of top tokens.
    """

    _sizes: StepSizes
    _sampler: PaddedSampler

    def __init__(self, ops: Ops, options: RunnerOptions, buckets: Buckets) -> None:
        super().__init__(ops, replace(options, enforce_eager=True))
        self.buckets = buckets
        self._views_caches = lambda: False  # Two arguments of a pure function share no memory.
        self._compiled: CompiledModel | None = None

    def load_model(self, spec: ModelSpec) -> ModelInfo:
        check_spec(self.buckets, spec)
        self._compiled = None
        return super().load_model(spec)

    def _new_sampler(self) -> PaddedSampler:
        slice_rows = super()._new_sampler().slice_rows
        self._sizes = StepSizes.of(self.buckets, self._spec, self._info, slice_rows)
        return PaddedSampler(self.ops, self._info.vocab_size, self._sizes)

    def _largest_bounds(self) -> ModelSpec:
        tokens, rows = self._sizes.tokens[-1], self._sizes.sampled[-1]
        return replace(
            self._spec, max_num_batched_tokens=tokens, max_num_seqs=rows, max_draft_rows=0
        )

    def _largest_step(self) -> tuple[StepBatch, SamplingPlan]:
        sizes = self._sizes
        info = replace(self._info, max_model_len=sizes.contexts[-1])
        return largest_step(
            self._spec, info, 2 * sizes.scored[-1], min(USUAL_TOP_K, sizes.top_logprobs[-1])
        )

    def _install(self, weights: LoadedWeights) -> None:
        super()._install(weights)
        device = self._device(weights)
        if self._compiled and not self._compiled.suits(device):
            logger.warning(
                "the model is compiled again: the new weights differ in which of them are "
                "quantized, or in a constant such as layer_scalar"
            )
            self._compiled = None
        self._compiled = self._compiled or CompiledModel(
            self._config.decoder, device, self._grouping
        )
        self._compiled.use(weights.handles)

    def offload_weights(self, *, discard: bool) -> None:
        if self._compiled:
            self._compiled.use({})
        super().offload_weights(discard=discard)

    def _logits(self, hidden: Tensor, rows: Tensor) -> Tensor:
        assert self._compiled
        return self._compiled.head(hidden, rows)

    @exclusive
    def forward(self, batch: StepBatch) -> StepHandle:
        tokens = bucket(self._sizes.tokens, len(batch.token_ids), "rows")
        context = bucket(self._sizes.contexts, int(batch.layout.seq_lens.max()), "positions")
        hidden, routed = self._run_padded(batch, tokens, context)
        return self._padded_results(batch, hidden, routed)

    def _padded_results(
        self, batch: StepBatch, hidden: Tensor, routed: Tensor | None
    ) -> StepHandle:
        [rows] = self._sampler.upload_rows([batch.sample_rows])
        return self._start_results(batch, hidden, rows, routed)

    def _run_padded(
        self, batch: StepBatch, tokens: int, context: int
    ) -> tuple[Tensor, Tensor | None]:
        """Return the hidden states and any expert ids.

        The hidden states have the largest bucket's rows, so that no head depends on `tokens`.
        """
        assert self._compiled
        wanted = [
            (self._sizes.padded_layout(layout, tokens, context), shape)
            for layout, shape in self._layouts_by_plan(batch)
        ]
        layout: BatchLayout = wanted[0][0]
        widening = padded(np.arange(tokens, dtype=np.int32), self._sizes.tokens[-1], 0)
        arrays = [padded(batch.token_ids, tokens, 0), layout.positions, widening]
        uploads = [self.ops.upload_step(arrays, *one) for one in wanted]
        ids, positions, rows = uploads[0][0]
        if carried := batch.carried:
            ids = self._sampler.carry(ids, tokens, self._last_drawn, carried)
        slots: StateSlots | None = batch.states and padded_slots(batch.states, layout)
        state_plan = slots and self.ops.plan_states(layout.query_starts, slots)
        plans = tuple(plan for _, plan in uploads)
        hidden, *routed = self._compiled.forward(
            self._caches, self._states, ids, positions, rows, plans, state_plan
        )
        return hidden, routed[0] if routed else None

    @exclusive
    def warm_up(self) -> None:
        """Run every program once, on padding. A compiler that has seen it compiles nothing."""
        self.ops.warm_up()
        sizes, idle = self._sizes, warm_up_steps.idle_step(self._info)
        hidden, _ = self._run_padded(idle, sizes.tokens[0], sizes.contexts[0])
        jobs = [
            *(partial(self._warm_up_sampling, idle, hidden, rows) for rows in sizes.sampled),
            *(partial(self._warm_up_scoring, idle, hidden, rows) for rows in sizes.scored),
            *(
                partial(self._warm_up_model, idle, *shape)
                for shape in itertools.product(sizes.tokens, sizes.contexts)
            ),
        ]
        with loading_progress("Warming up buckets") as update:
            for done, job in enumerate(jobs):
                if self._rank.index == 0:
                    update(done, len(jobs))
                job()
        self._last_drawn = None

    def _warm_up_sampling(self, idle: StepBatch, hidden: Tensor, rows: int) -> None:
        sampler, batch = self._sampler, replace(idle, sample_rows=np.zeros(rows, np.int32))
        for plan in warm_up_steps.plans(rows, self._info.vocab_size, self._sizes.top_logprobs):
            step = self._padded_results(batch, hidden, None)
            if plan.edits:
                sampler.read_logits(step, plan.edits, batch.sample_rows[:1])
            self._last_drawn = sampler.sample(step, plan)
            sampler.collect(step)
        tokens = self._sizes.tokens[0]
        [ids] = self.ops.upload([np.zeros(tokens, np.int32)])
        sampler.carry(ids, tokens, self._last_drawn, warm_up_steps.carried_token())

    def _warm_up_scoring(self, idle: StepBatch, hidden: Tensor, rows: int) -> None:
        spans = warm_up_steps.spans(min(rows, self._sizes.tokens[-1]), self._sizes.top_logprobs)
        self._sampler.collect(self._padded_results(replace(idle, score_spans=spans), hidden, None))

    def _warm_up_model(self, idle: StepBatch, tokens: int, context: int) -> None:
        batch = replace(idle, carried=warm_up_steps.carried_token())
        self._sampler.collect(
            self._padded_results(batch, *self._run_padded(batch, tokens, context))
        )
