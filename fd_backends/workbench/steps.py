"""The steps that the workbench times, made without the engine."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fd_backends.contract import (
    BatchLayout,
    DrawSettings,
    LogitEdits,
    LogprobQuery,
    ModelRunner,
    Penalties,
    SamplingPlan,
    SparseRows,
    StateSlots,
    StepBatch,
)


@dataclass(frozen=True, kw_only=True, slots=True)
class Workload:
    """The sizes of the steps: two that decode after `context` tokens, and one prefill."""

    sequences: int
    context: int
    prefill: int

    @property
    def longest(self) -> int:
        """The most positions that a sequence has in any of the steps."""
        return max(self.context + 1, self.prefill)

    def num_blocks(self, block_size: int) -> int:
        """Return how many cache blocks the largest of the steps needs."""
        decoding = self.sequences * -(-(self.context + 1) // block_size)
        return max(decoding, -(-self.prefill // block_size))


def prepare_steps(
    runner: ModelRunner[Any],
    workload: Workload,
    block_size: int,
    max_rows: int,
    vocab_size: int,
    *,
    has_states: bool,
) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yield each step's name, and a function that runs it any number of times."""

    def run(batch: StepBatch, plan: SamplingPlan) -> None:
        step = runner.forward(batch)
        runner.sample(step, plan)
        runner.collect(step)

    def step(sequences: range, start: int, end: int, length: int) -> Callable[[], None]:
        batch = _batch(sequences, range(start, end), -(-length // block_size), block_size)
        ids = np.random.default_rng(sequences.start).integers(vocab_size, size=len(batch.token_ids))
        batch.token_ids[:] = ids
        if has_states:
            batch = dataclasses.replace(batch, states=_states(sequences, range(start, end)))
        return partial(run, batch, _plan(len(sequences), vocab_size))

    context = workload.context
    for sequence in range(workload.sequences):  # Unwritten slots could hold NaN, or no memory.
        for start in range(0, context, max_rows):
            step(
                range(sequence, sequence + 1), start, min(start + max_rows, context), context + 1
            )()
    for count in sorted({1, workload.sequences}):
        name = f"Decode, {count} sequence{'s' * (count > 1)} of {context} tokens"
        yield name, step(range(count), context, context + 1, context + 1)
    prefill = workload.prefill
    yield f"Prefill, {prefill} tokens", step(range(1), 0, prefill, prefill)


def _batch(sequences: range, positions: range, blocks_each: int, block_size: int) -> StepBatch:
    """The same positions of some sequences, whose blocks follow each other in the cache."""
    first_blocks: Any = np.array(sequences, np.int32)[:, None] * blocks_each
    own = np.array(positions, np.int32)
    starts = np.arange(len(sequences) + 1, dtype=np.int32) * len(own)
    layout = BatchLayout(
        positions=np.tile(own, len(sequences)),
        slot_mapping=(first_blocks * block_size + own).ravel(),
        query_starts=starts,
        seq_lens=np.full(len(sequences), positions.stop, np.int32),
        block_tables=first_blocks + np.arange(blocks_each, dtype=np.int32),
    )
    return StepBatch(
        token_ids=np.zeros(starts[-1], np.int32), layout=layout, sample_rows=starts[1:] - 1
    )


def _states(sequences: range, positions: range) -> StateSlots:
    """Each sequence has the slot of its own number, which its last row writes."""
    own = np.array(sequences, np.int32)
    write = np.full((len(own), len(positions)), -1, np.int32)
    write[:, -1] = own
    return StateSlots(read=own if positions.start else np.full_like(own, -1), write=write.ravel())


def _plan(rows: int, vocab_size: int) -> SamplingPlan:
    """A penalty, top-p and five logprobs, so that each of the sampling ops runs."""

    def column(value: float, dtype: Any = np.float32) -> Any:
        return np.full(rows, value, dtype)

    history = SparseRows(
        offsets=np.arange(rows + 1, dtype=np.int32), ids=column(0, np.int32), values=column(1)
    )
    return SamplingPlan(
        draw=DrawSettings(
            vocab_limit=vocab_size,
            temperatures=column(0.7),
            min_p=column(0),
            top_k=column(0, np.int32),
            top_p=column(0.9),
            uniforms=column(0.5),
        ),
        edits=LogitEdits(
            penalties=Penalties(
                history=history, repetition=column(1.1), presence=column(0), frequency=column(0)
            )
        ),
        raw_query=LogprobQuery(
            temperatures=column(1),
            normalize=column(True, bool),
            top_k=column(min(5, vocab_size), np.int32),
            entropy=False,
        ),
    )
