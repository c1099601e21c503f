"""`Stepper`: taking the chunks that vLLM has scheduled through a runner."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from fd_backends.contract import (
    ALL_BANNED,
    NOT_FINITE,
    BatchLayout,
    Ints,
    StateSlots,
    StepBatch,
    StepResult,
    TokenMasks,
)
from fd_backends.engine.execution.batching import ints, lay_out
from fd_backends.engine.execution.executor import failed_draw
from fd_backends.engine.lifecycle.speculation import max_sampled_rows
from fd_backends.engine.lifecycle.startup import Started
from fd_backends.engine.speculation.config import read_speculative_config
from fd_backends.guided import bitmask
from fd_backends.sampling.plan import build_plan
from fd_backends.sampling.state import SamplingState
from fd_backends.sampling.survivors import asking_for_survivors
from fd_backends_vllm.requests import Failure, Request


@dataclass(slots=True)
class Chunk:
    """The positions `start` to `end` of one request, and the drafts that vLLM put after them."""

    request: Request
    start: int
    end: int
    drafts: Sequence[int]
    states: list[SamplingState] = field(default_factory=list)
    """One for each of its sampled rows. There are none unless it ends at the newest token."""
    first_sampled: int = 0
    """The place of its first sampled row among the step's."""
    state_slots: list[int] = field(default_factory=list)
    """For a recurrent model, the slots that its last row and each draft write."""
    tokens: list[int] = field(default_factory=list)
    """What it has drawn."""


@dataclass(slots=True)
class Step:
    """One step, from its forward pass to its result."""

    chunks: list[Chunk]
    failures: dict[str, Failure]
    scored: list[Request] = field(default_factory=list)
    """The owner of each score span."""
    handle: Any = None


class Stepper:
    """Runs steps. It owns the slots of recurrent state, of which vLLM knows nothing."""

    def __init__(self, started: Started) -> None:
        self._runner, self._size = started.runner, started.cache.size
        self._vocab_limit = started.inputs.tokenizer.table.size
        asked = started.options.speculative_config
        speculation = read_speculative_config(asked) if asked else None
        self._max_sampled_rows = max_sampled_rows(started.options, speculation, started.backend)
        self._free_slots = list(reversed(range(self._size.num_states)))
        self._slots: dict[str, int] = {}

    def release(self, name: str) -> None:
        """Free the recurrent state of a request that has ended or has been preempted."""
        if name in self._slots:
            self._free_slots.append(self._slots.pop(name))

    def forward(self, step: Step) -> None:
        """Start the forward pass."""
        chunks = step.chunks
        for chunk in chunks if self._size.num_states else ():
            if chunk.request.name not in self._slots:
                self._slots[chunk.request.name] = self._free_slots.pop()
        self._choose_sampled_rows(chunks)
        tokens: list[int] = []
        sample_rows: list[int] = []
        spans = []
        for chunk in chunks:
            if span := chunk.request.span(chunk.start, chunk.end, len(tokens)):
                spans.append(span)
                step.scored.append(chunk.request)
            tokens += chunk.request.tokens(chunk.start, chunk.end)
            tokens += chunk.drafts
            chunk.first_sampled = len(sample_rows)
            sample_rows += range(len(tokens) - len(chunk.states), len(tokens))
        layout, *other_layouts = self._layouts(chunks)
        batch = StepBatch(
            token_ids=ints(tokens),
            layout=layout,
            other_layouts=tuple(other_layouts),
            sample_rows=ints(sample_rows),
            score_spans=tuple(spans),
            states=self._place_states(chunks, layout) if self._size.num_states else None,
        )
        step.handle = self._runner.forward(batch)

    def _choose_sampled_rows(self, chunks: list[Chunk]) -> None:
        """Cut each draft to the rows and state slots that are spare. vLLM pads drafts with -1."""
        sampling = [chunk for chunk in chunks if chunk.end == chunk.request.length]
        spare = self._max_sampled_rows - len(sampling)
        if self._size.num_states:
            spare = min(spare, len(self._free_slots))
        for chunk in sampling:
            states = chunk.states = [chunk.request.sampling]
            for token in chunk.drafts[:spare]:
                if token < 0 or (following := states[-1].after_draft(token)) is None:
                    break
                states.append(following)
            chunk.drafts = chunk.drafts[: len(states) - 1]
            spare -= len(chunk.drafts)

    def _layouts(self, chunks: list[Chunk]) -> list[BatchLayout]:
        size, layouts = self._size, []
        starts = ints(chunk.start for chunk in chunks)
        ends = ints(chunk.end + len(chunk.drafts) for chunk in chunks)
        for group, window in enumerate(size.windows):
            tables = [chunk.request.tables[group] for chunk in chunks]
            layouts.append(layout := lay_out(starts, ends, starts, tables, size.block_size))
            if window:  # vLLM has freed the blocks behind it, and tells no worker.
                for table, chunk in zip(layout.block_tables, chunks, strict=True):
                    oldest = size.first_needed(window, chunk.start)
                    table[:oldest] = table[oldest]
        return layouts

    def _place_states(self, chunks: list[Chunk], layout: BatchLayout) -> StateSlots:
        """Each draft writes a slot of its own, since any of them may be the last one accepted."""
        write = np.full(len(layout.positions), -1, np.int32)
        for chunk, end in zip(chunks, layout.query_starts[1:].tolist(), strict=True):
            spare = [self._free_slots.pop() for _ in chunk.drafts]
            chunk.state_slots = [self._slots[chunk.request.name], *spare]
            write[end - len(chunk.state_slots) : end] = chunk.state_slots
        read = ints(chunk.state_slots[0] if chunk.start else -1 for chunk in chunks)
        return StateSlots(read=read, write=write)

    def finish(self, step: Step, grammar_masks: Mapping[str, Ints]) -> StepResult:
        """Sample the step, and give each request its tokens or its failure.

        `grammar_masks` has, by request, a mask for each of its sampled rows.
        """
        states = [state for chunk in step.chunks for state in chunk.states]
        hook_failures: dict[int, str] = {}
        if states:
            masks = _token_masks(step.chunks, grammar_masks) if grammar_masks else None
            read_logits = partial(self._runner.read_logits, step.handle)
            plan, hook_failures = build_plan(states, self._vocab_limit, read_logits, masks)
            self._runner.sample(step.handle, asking_for_survivors(plan, states))
        result = self._runner.collect(step.handle)
        for request, scores in zip(step.scored, result.span_scores, strict=True):
            if np.isnan(scores.logprobs).any():
                step.failures[request.name] = _failure(request, NOT_FINITE)
            else:
                request.add_prompt_scores(scores)
        drawn = result.token_ids.tolist()
        for chunk in step.chunks:
            name, row = chunk.request.name, chunk.first_sampled
            if chunk.states and row in hook_failures:
                step.failures[name] = Failure(hook_failures[row])
            if chunk.states and name not in step.failures:
                self._accept(chunk, drawn[row : row + len(chunk.states)])
                if not chunk.tokens:
                    step.failures[name] = _failure(chunk.request, drawn[row])
            if chunk.state_slots:
                self._slots[name] = chunk.state_slots.pop(max(0, len(chunk.tokens) - 1))
                self._free_slots += chunk.state_slots
        return result

    def _accept(self, chunk: Chunk, drawn: list[int]) -> None:
        """Take the draws up to the first that differs from its draft, as plain decoding would."""
        for token, draft in zip(drawn, [*chunk.drafts, None], strict=True):
            if not 0 <= token < self._vocab_limit:
                return
            chunk.tokens.append(token)
            chunk.request.append(token)
            if token != draft:
                return


def _failure(request: Request, drawn: int) -> Failure:
    """NaN may come from a draft or from another request's block, so the first gets a second try."""
    may_recompute = drawn == NOT_FINITE and not request.has_had_nan
    request.has_had_nan |= may_recompute
    return Failure(failed_draw(drawn).message, drawn == ALL_BANNED, may_recompute)


def _token_masks(chunks: list[Chunk], grammar_masks: Mapping[str, Ints]) -> TokenMasks | None:
    """`min_tokens` holds a stop back only while the grammar allows other tokens."""
    rows, masks = [], []
    for chunk in chunks:
        request = chunk.request
        if request.name not in grammar_masks:
            continue
        for number, mask in enumerate(grammar_masks[request.name][: len(chunk.states)]):
            if len(request.output) + number < request.params.min_tokens:
                others = mask[None].copy()
                bitmask.clear(others, [0], request.sampling.settings.stop_array)
                mask = others[0] if others.any() else mask
            rows.append(chunk.first_sampled + number)
            masks.append(mask)
    return TokenMasks(rows=ints(rows), words=np.stack(masks)) if rows else None
