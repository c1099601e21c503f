"""`Sampler`: from a step's logits to its tokens and scores on the host."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from fd_backends.contract import (
    Download,
    Floats,
    Ints,
    LogitEdits,
    LogprobQuery,
    Ops,
    SamplingPlan,
    Scores,
    ScoreSpan,
    StepResult,
    Tensor,
)
from fd_backends.runner.span_scores import SpanScores


@dataclass(slots=True)
class StepHandle:
    """A step's logits until they are sampled, and its results on their way to the host."""

    num_sampled: int = 0
    logits: Tensor | None = None
    drawn: Download | None = None
    raw_scores: Download | None = None
    processed_scores: Download | None = None
    spans: list[SpanScores] = field(default_factory=list)
    routed: Callable[[], Ints] | None = None


class Sampler:
    """Calls the sampling ops for one model, on the sampled rows and on the spans of prompts."""

    def __init__(self, ops: Ops, vocab_size: int) -> None:
        self._ops, self._vocab_size = ops, vocab_size
        on_host = ops.free_memory().shared_with_host
        self._waiting_bytes = 0 if on_host else ops.logits_slice_bytes // 4

    @property
    def slice_rows(self) -> int:
        """How many rows of a span get their logits at once."""
        return max(1, self._ops.logits_slice_bytes // (4 * self._vocab_size))

    def score(self, logits_of: Callable[[Tensor], Tensor], span: ScoreSpan) -> SpanScores:
        """Start scoring a span, in slices. `logits_of` applies the head to rows of the step."""
        size = self.slice_rows
        all_rows = np.arange(span.first_row, span.first_row + len(span.targets), dtype=np.int32)
        scores = SpanScores(len(all_rows), span.query.width, self._waiting_bytes)
        for start in range(0, len(all_rows), size):
            part = slice(start, start + size)
            rows, targets = self.upload_rows([all_rows[part], span.targets[part]])
            query = LogprobQuery(
                temperatures=span.query.temperatures[part],
                normalize=span.query.normalize[part],
                top_k=np.full(len(all_rows[part]), span.query.width, np.int32),
                entropy=span.query.entropy,
            )
            scores.add(part, self._ask(logits_of(rows), targets, query))
        return scores

    def upload_rows(self, arrays: list[Ints]) -> list[Tensor]:
        """Upload vectors that have an entry for each row of some logits."""
        return self._ops.upload(arrays)

    def _ask(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Download:
        return self._ops.download(self._ops.logprobs(logits, ids, query))

    def read_logits(self, step: StepHandle, edits: LogitEdits, rows: Ints) -> Floats:
        """Do `ModelRunner.read_logits`."""
        ops = self._ops
        [wanted] = ops.upload([rows])
        return ops.download([ops.take_rows(ops.edit_logits(step.logits, edits), wanted)])()[0]

    def sample(self, step: StepHandle, plan: SamplingPlan) -> Tensor:
        """Do `ModelRunner.sample`, and return the drawn ids, which are still on the device."""
        raw, step.logits = step.logits, None
        ids, processed, step.drawn = self._draw(raw, plan)
        if plan.raw_query is not None:
            step.raw_scores = self._ask(raw, ids, plan.raw_query)
        if plan.processed_query is not None:
            step.processed_scores = self._ask(processed, ids, plan.processed_query)
        return ids

    def _draw(self, raw: Tensor, plan: SamplingPlan) -> tuple[Tensor, Tensor | None, Download]:
        """Return the ids, the processed logits if a query needs them, and the ids' download."""
        ops = self._ops
        edited = raw if plan.edits is None else ops.edit_logits(raw, plan.edits)
        ids, processed = ops.draw(edited, plan.draw, plan.processed_query is not None)
        return ids, processed, ops.download([ids])

    def collect(self, step: StepHandle) -> StepResult:
        """Do `ModelRunner.collect`."""
        if step.drawn is None:  # Nothing else may depend on the forward pass, so wait for it here.
            step.drawn = self._ops.download(self._ops.upload([np.empty(0, np.int32)]))
        return StepResult(
            token_ids=step.drawn()[0],
            raw_scores=Scores(*step.raw_scores()) if step.raw_scores else None,
            processed_scores=Scores(*step.processed_scores()) if step.processed_scores else None,
            span_scores=tuple(span.wait() for span in step.spans),
            routed_experts=step.routed() if step.routed else None,
        )
