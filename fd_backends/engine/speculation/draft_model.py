"""The method `draft_model`: a smaller model guesses, through a second runner."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from functools import partial
from typing import Any, Final, NamedTuple

import numpy as np

from fd_backends.contract import (
    LogitEdits,
    ModelInfo,
    ModelRunner,
    SamplingPlan,
    SparseRows,
    StepBatch,
    TokenMasks,
)
from fd_backends.engine.cache.drafter_cache import DrafterCache
from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.execution.batching import ints, lay_out
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.speculation.draft import Draft, Drafter, Guess
from fd_backends.guided import bitmask
from fd_backends.sampling.plan import build_plan, make_query
from fd_backends.sampling.settings import RowQuery
from fd_backends.sampling.state import SamplingState

_CONFIDENCE: Final = RowQuery(temperature=1, normalize=True, top_k=0, entropy=False)
_CONFIDENCE_BANDS: Final = 5


class _Part(NamedTuple):
    """The positions of one draft that a step of the draft model computes."""

    draft: Draft
    start: int
    end: int
    num_written: int

    @property
    def guesses(self) -> bool:
        """Whether it reaches the end of its draft."""
        return self.end == self.draft.sequence.length + len(self.draft.tokens)


class ModelDrafter(Drafter):
    """Samples the draft model with the request's own settings, masks and random numbers.

    Its KV cache uses the block tables of the main model's. It computes a sequence's positions only
    when it is asked to guess, so it costs nothing while drafts do not pay.
    """

    def __init__(
        self,
        runner: ModelRunner[Any],
        info: ModelInfo,
        cache: CacheManager,
        *,
        max_rows: int,
        max_sampled_rows: int,
        vocab_limit: int,
    ) -> None:
        self._runner, self._info, self._cache = runner, info, DrafterCache(cache)
        self._block_size = cache.size.block_size
        self._max_rows, self._vocab_limit = max_rows, vocab_limit
        self._max_sampled_rows = max_sampled_rows

    def backlog(self, sequence: Sequence) -> int:
        last = min(self._cache.match(sequence), sequence.length - 1)
        return sequence.length - 1 - self._cache.start(sequence, last)

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        parts = self._schedule(drafts)
        guesses = self._run(parts) if parts else {}
        for part in parts:
            self._cache.commit(part.draft.sequence, part.end)
        return [guesses.get(draft) for draft in drafts]

    def _schedule(self, drafts: list[Draft]) -> list[_Part]:
        """Give the step's rows to the drafts that lack fewest. A long prompt takes several."""
        wanted = [
            _Part(draft, self._cache.start(draft.sequence, min(done, end - 1)), end, done)
            for draft in drafts
            if (end := draft.sequence.length + len(draft.tokens)) <= self._info.max_model_len
            for done in [self._cache.match(draft.sequence)]
        ]
        parts, budget, written, size = [], self._max_rows, set[int](), self._block_size
        for part in sorted(wanted, key=lambda part: part.end - part.start):
            end = min(part.end, part.start + budget)
            allocation = part.draft.sequence.allocation
            if (first := allocation.firsts[0]) and end < (first + 1) * size:
                continue  # The block that stands in for those behind the window must be full.
            blocks = allocation.tables[0][part.num_written // size : -(-end // size)]
            if (
                budget
                and written.isdisjoint(blocks)  # A step has one writer for a shared block.
                and self._cache.allocate(part.draft.sequence, part.start, end)
            ):
                parts.append(part._replace(end=end))
                budget -= end - part.start
                written.update(blocks)
        return parts

    def _run(self, parts: list[_Part]) -> dict[Draft, Guess]:
        batch = self._batch(parts)
        last_rows = batch.layout.query_starts[1:] - 1
        places = np.searchsorted(batch.sample_rows, last_rows).tolist()
        guessing = {row: p.draft for row, p in zip(places, parts, strict=True) if p.guesses}
        handle = self._runner.forward(batch)
        try:
            if guessing:
                self._runner.sample(handle, self._plan(handle, guessing, len(batch.sample_rows)))
        except BaseException:
            with contextlib.suppress(Exception):  # A runner's steps must all be collected.
                self._runner.collect(handle)
            raise
        result = self._runner.collect(handle)
        return {
            draft: _guess(token, result.raw_scores.logprobs.item(row))
            for row, draft in guessing.items()
            if result.raw_scores and 0 <= (token := result.token_ids.item(row)) < self._vocab_limit
        }

    def _batch(self, parts: list[_Part]) -> StepBatch:
        tokens: list[int] = []
        for draft, start, end, _ in parts:
            length = draft.sequence.length
            tokens += draft.sequence.tokens(start, end)
            tokens += draft.tokens[max(0, start - length) : max(0, end - length)]
        layout = lay_out(
            ints(part.start for part in parts),
            ints(part.end for part in parts),
            ints(part.num_written for part in parts),
            [p.draft.sequence.allocation.tables[0][: -(-p.end // self._block_size)] for p in parts],
            self._block_size,
        )
        # After a wholly accepted draft it lacks two rows. A graph runs a step that samples both.
        if len(tokens) <= self._max_sampled_rows and all(
            part.guesses and part.end - part.start <= 2 for part in parts
        ):
            sample_rows = np.arange(len(tokens), dtype=np.int32)
        else:
            sample_rows = layout.query_starts[1:][[part.guesses for part in parts]] - 1
        ids = ints(tokens)
        ids[ids >= self._info.vocab_size] = 0  # A prompt may use the main model's padding ids.
        states = self._cache.place_states((p.draft.sequence, p.start, p.end) for p in parts)
        return StepBatch(token_ids=ids, layout=layout, states=states, sample_rows=sample_rows)

    def _plan(self, handle: Any, guessing: dict[int, Draft], num_rows: int) -> SamplingPlan:
        states: list[SamplingState | None] = [None] * num_rows
        for row, draft in guessing.items():
            states[row] = draft.states[-1]
        masks = None
        if rows := [row for row, draft in guessing.items() if draft.masks]:
            words = np.stack([guessing[row].masks[-1] for row in rows])
            masks = TokenMasks(rows=ints(rows), words=words)
        read_logits = partial(self._runner.read_logits, handle)
        plan, _ = build_plan(states, self._vocab_limit, read_logits, masks)
        return SamplingPlan(
            draw=plan.draw,
            edits=plan.edits and _at_width(plan.edits, self._info.vocab_size),
            raw_query=make_query([_CONFIDENCE] * num_rows),
        )


def _at_width(edits: LogitEdits, width: int) -> LogitEdits:
    """Fit edits to the draft model's logits, which may be padded otherwise than the main model's.

    No bias names a padding id, but a penalty's history may, since a prompt may hold one.
    """
    penalties, masks = edits.penalties, edits.masks
    if penalties and not (is_kept := penalties.history.ids < width).all():
        old = penalties.history
        history = SparseRows(
            offsets=ints(int(is_kept[:offset].sum()) for offset in old.offsets),
            ids=old.ids[is_kept],
            values=old.values[is_kept],
        )
        penalties = dataclasses.replace(penalties, history=history)
    if masks:
        words = np.zeros((len(masks.rows), bitmask.words_for(width)), np.int32)
        shared = min(words.shape[1], masks.words.shape[1])
        words[:, :shared] = masks.words[:, :shared]
        masks = TokenMasks(rows=masks.rows, words=words)
    return dataclasses.replace(edits, penalties=penalties, masks=masks)


def _guess(token: int, logprob: float) -> Guess:
    """The surer the draft model is of a token, the more often the main model agrees."""
    confidence = math.exp(logprob) if logprob <= 0 else 0.0
    band = min(int(confidence * _CONFIDENCE_BANDS), _CONFIDENCE_BANDS - 1)
    return Guess(token, ("draft_model", band), prior=0.4 + 0.55 * confidence)
