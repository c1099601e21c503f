"""`Executor`: takes scheduled chunks through the runner, and gives each result to its sequence."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from functools import partial
from typing import Any, Final

import numpy as np

from fd_backends.contract import (
    ALL_BANNED,
    NOT_FINITE,
    ModelRunner,
    SamplingPlan,
    StepResult,
    TokenMasks,
)
from fd_backends.engine.execution.batching import build_batch, scored_chunks
from fd_backends.engine.options import EngineOptions
from fd_backends.engine.outputs.logprobs import Entries, answers_to
from fd_backends.engine.outputs.processor import News
from fd_backends.engine.scheduling.scheduler import Chunk, Scheduler
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.guided.guide import Guide
from fd_backends.guided.masks import MaskFiller
from fd_backends.sampling.grammar_masks import apply_stop_rules
from fd_backends.sampling.plan import build_plan
from fd_backends.tokenizer.token_table import TokenTable

NOT_FINITE_LOGITS: Final = "the logits hold NaN or infinity; the model may overflow in this dtype"
BAD_DRAW: Final = "the backend drew"
_FAILED_DRAWS: Final = {
    ALL_BANNED: (
        "no token is left to draw: the grammar, hooks, bad_words and min_tokens together ban them "
        "all"
    ),
    NOT_FINITE: NOT_FINITE_LOGITS,
}


@dataclass(slots=True)
class _Flight:
    """A step that the runner has started."""

    chunks: list[Chunk]
    drawing: list[Sequence | None]
    """By sampled row. None once the row's token is known to be unwanted."""
    scored: list[tuple[Sequence, int]]
    """By span, with the first token that it scores."""
    handle: Any = None
    plan: SamplingPlan | None = None
    guided: list[int] | None = None
    """The sampled rows whose grammar masks are being made. None until that has begun."""


class Executor:
    def __init__(
        self,
        runner: ModelRunner[Any],
        scheduler: Scheduler,
        options: EngineOptions,
        table: TokenTable,
        news: News,
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._options = options
        self._table = table
        self._news = news
        self._masks = MaskFiller(runner.allocate_host)
        self._late: dict[Sequence, Guide] = {}
        self._flights: list[_Flight] = []

    def step(self) -> bool:
        """Return whether there was anything to do."""
        self._check_late_masks()
        chunks, done = self._scheduler.schedule()
        for sequence in done:
            sequence.reply.finish("length")
            self._news.note([sequence])
        overlapping = bool(self._flights)
        flight = self._launch(chunks) if chunks else None
        if overlapping:
            self._collect()
        if flight:
            self._sample(flight)
            if not self._options.async_scheduling:
                self._collect()
        return bool(flight or overlapping or done)

    def abandon(self) -> None:
        """Let the runner end the steps in flight, whose results nobody wants."""
        while self._flights:
            with contextlib.suppress(Exception):
                self._runner.collect(self._flights.pop(0).handle)

    def _launch(self, chunks: list[Chunk]) -> _Flight:
        scored = scored_chunks(chunks)
        batch = build_batch(chunks, scored, self._options.block_size)
        drawing = [chunk.sequence for chunk in chunks if chunk.draws]
        flight = _Flight(
            chunks,
            [*drawing],
            [(chunks[number].sequence, first + 1) for number, first in scored],
        )
        if not self._flights:  # Otherwise the tokens that the masks depend on are not here yet.
            self._start_masks(flight)
        for row, sequence in enumerate(drawing):
            sequence.pending += 1
            sequence.pending_row = row
        flight.handle = self._runner.forward(batch)
        self._flights.append(flight)
        return flight

    def _start_masks(self, flight: _Flight) -> None:
        guides = {
            row: guide
            for row, s in enumerate(flight.drawing)
            if s and s.sampler.guide and not s.reply.finished and (guide := s.sampler.active_guide)
        }
        flight.guided = [*guides]
        if guides:
            self._masks.start([*guides.values()])

    def _finish_masks(self, flight: _Flight) -> TokenMasks | None:
        if flight.guided is None:
            self._start_masks(flight)
        if not (rows := flight.guided):
            return None
        words, may_end, missing = self._masks.wait()
        sequences = [sequence for row in rows if (sequence := flight.drawing[row])]
        apply_stop_rules(words, may_end, [sequence.sampler for sequence in sequences])
        for number in missing:
            sequence = sequences[number]
            guide = sequence.sampler.guide
            assert guide is not None
            if guide.error:
                self._fail(sequence, guide.error)
            else:  # It sits out, so that one slow grammar delays nobody else.
                self._late[sequence] = guide
                self._scheduler.undo_draw(sequence)
                sequence.pending -= 1
                flight.drawing[rows[number]] = None
        return TokenMasks(rows=np.array(rows, np.int32), words=words)

    def _sample(self, flight: _Flight) -> None:
        masks = self._finish_masks(flight)
        samplers = [s.sampler if s and not s.reply.finished else None for s in flight.drawing]
        if samplers:
            read_logits = partial(self._runner.read_logits, flight.handle)
            plan, failures = build_plan(samplers, self._table.size, read_logits, masks)
            flight.plan = plan
            self._runner.sample(flight.handle, plan)
            for row, cause in failures.items():
                self._fail(flight.drawing[row], cause)

    def _collect(self) -> None:
        flight = self._flights.pop(0)
        result = self._runner.collect(flight.handle)
        for (sequence, first_token), scores in zip(flight.scored, result.span_scores, strict=True):
            assert sequence.scores is not None
            if np.isnan(scores.logprobs).any():
                self._fail(sequence, NOT_FINITE_LOGITS)
            else:
                sequence.scores.write(first_token, scores)
        self._scheduler.computed(flight.chunks)
        for sequence, _ in flight.scored:
            if (
                sequence.max_tokens == 0
                and sequence.scores
                and sequence.scores.complete
                and not sequence.reply.finished
            ):
                sequence.reply.finish("length")
                self._news.note([sequence])
        self._give_tokens(flight, result)

    def _give_tokens(self, flight: _Flight, result: StepResult) -> None:
        if flight.plan is None:
            return
        drawing, limit, grown = flight.drawing, self._table.size, []
        answers: dict[int, tuple[Entries, float]] = {}
        for query, scores in (
            (flight.plan.raw_query, result.raw_scores),
            (flight.plan.processed_query, result.processed_scores),
        ):
            if query and scores:
                answers.update(answers_to(query, scores, result.token_ids, self._table))
        for row, (drawer, token) in enumerate(zip(drawing, result.token_ids.tolist(), strict=True)):
            if drawer is None or drawer.reply.finished:
                continue
            drawer.pending -= 1
            if not 0 <= token < limit:
                self._fail(
                    drawer, _FAILED_DRAWS.get(token, f"{BAD_DRAW} {token}, which is no token")
                )
                continue
            drawer.length += 1
            drawer.reply.add_token(token, answers.get(row))
            grown.append(drawer)
        self._news.note(grown)

    def _check_late_masks(self) -> None:
        self._masks.check_late_batches()
        for sequence, guide in list(self._late.items()):
            guide.check_deadline()
            if guide.error:
                self._fail(sequence, guide.error)
            if sequence.reply.finished or not guide.busy:
                del self._late[sequence]

    def _fail(self, sequence: Sequence | None, cause: str) -> None:
        if sequence and not sequence.reply.finished:
            sequence.reply.finish("error", error=cause)
            self._news.note([sequence])
