"""`PaddedSampler`: sampling in which every op sees one of a few shapes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from fd_backends.contract import (
    CarriedTokens,
    Download,
    DrawSettings,
    Floats,
    Ints,
    LogitEdits,
    LogprobQuery,
    Ops,
    Penalties,
    Replacements,
    SamplingPlan,
    SparseRows,
    Tensor,
    TokenMasks,
)
from fd_backends.runner.compiled_model import compile_op
from fd_backends.runner.padding import StepSizes, bucket, padded
from fd_backends.runner.sampler import Sampler, StepHandle


class PaddedSampler(Sampler):
    """Pads the rows of logits, and cuts ragged edits into calls of a fixed capacity.

    Each call of `edit_logits` has one kind of edit, so the kinds add to the number of programs, and
    do not multiply it.
    """

    def __init__(self, ops: Ops, vocab_size: int, sizes: StepSizes) -> None:
        super().__init__(ops, vocab_size)
        self._sizes = sizes
        self._take_rows = compile_op(ops, ops.take_rows)
        self._carry_tokens = compile_op(ops, ops.carry_tokens)
        self._drawn_rows = 0
        """The padded length of the ids that were drawn last."""

    @property
    def slice_rows(self) -> int:
        return self._sizes.scored[-1]

    def _size(self, rows: int) -> int:
        return bucket(max(self._sizes.sampled, self._sizes.scored, key=len), rows, "rows of logits")

    def upload_rows(self, arrays: list[Ints]) -> list[Tensor]:
        return self._ops.upload([padded(one, self._size(len(one)), 0) for one in arrays])

    def _ask(self, logits: Tensor, ids: Tensor, query: LogprobQuery) -> Download:
        rows, width = len(query.top_k), query.width
        size, columns = self._size(rows), bucket(self._sizes.top_logprobs, width, "top logprobs")
        top_k = np.where(query.top_k < 0, query.top_k, np.int32(columns))
        wider = LogprobQuery(
            temperatures=padded(query.temperatures, size, 1),
            normalize=padded(query.normalize, size, True),
            top_k=padded(top_k, size, -1),
            entropy=True,
        )
        download = super()._ask(logits, ids, wider)
        return lambda: [one[:rows, :width] if one.ndim == 2 else one[:rows] for one in download()]

    def read_logits(self, step: StepHandle, edits: LogitEdits, rows: Ints) -> Floats:
        edited = self._edit(step.logits, edits, self._size(step.num_sampled))
        downloads = [self._ops.download([self._rows_of(edited, row)]) for row in rows[:, None]]
        return np.array([one()[0] for one in downloads], np.float32).reshape(-1, self._vocab_size)

    def _draw(self, raw: Tensor, plan: SamplingPlan) -> tuple[Tensor, Tensor | None, Download]:
        rows = len(plan.draw.temperatures)
        self._drawn_rows = size = self._size(rows)
        edited = raw if plan.edits is None else self._edit(raw, plan.edits, size)
        plan = dataclasses.replace(plan, edits=None, draw=_padded_draw(plan.draw, size))
        ids, processed, download = super()._draw(edited, plan)
        return ids, processed, lambda: [download()[0][:rows]]

    def _rows_of(self, logits: Tensor, rows: Ints) -> Tensor:
        return self._take_rows(logits, *self._ops.upload([rows]))

    def _edit(self, logits: Tensor, edits: LogitEdits, size: int) -> Tensor:
        edit = self._ops.edit_logits
        if replaced := edits.replacements:
            for row, values in zip(replaced.rows[:, None], replaced.logits[:, None], strict=True):
                logits = edit(
                    logits, LogitEdits(replacements=Replacements(rows=row, logits=values))
                )
        if calls := [*_sparse_calls(edits, size, self._sizes.edits)]:
            # No entry of a history is without effect, so spare entries go to a row of their own.
            rows = np.arange(size, dtype=np.int32)
            logits = self._rows_of(logits, padded(rows, size + 1, 0))
            for call in calls:
                logits = edit(logits, call)
            logits = self._rows_of(logits, rows)
        if masks := edits.masks:
            words = np.full((size, masks.words.shape[1]), -1, np.int32)
            words[masks.rows] = masks.words
            every = TokenMasks(rows=np.arange(size, dtype=np.int32), words=words)
            logits = edit(logits, LogitEdits(masks=every))
        return logits

    def carry(self, ids: Tensor, tokens: int, drawn: Tensor, carried: CarriedTokens) -> Tensor:
        """Put tokens of the last draw into `ids`, a vector of length `tokens`.

        They pass through a vector of one length, so that no program depends on both steps' sizes.
        """
        ops, most = self._ops, self._sizes.sampled[-1]
        each = np.arange(self._drawn_rows, dtype=np.int32)
        blank, places = ops.upload([np.zeros(most, np.int32), each])
        widened = self._carry_tokens(blank, places, drawn, places)
        repeated = [np.resize(one, min(tokens, most)) for one in (carried.rows, carried.sources)]
        rows, sources = ops.upload(repeated)
        return self._carry_tokens(ids, rows, widened, sources)


def _padded_draw(draw: DrawSettings, size: int) -> DrawSettings:
    return DrawSettings(
        vocab_limit=draw.vocab_limit,
        temperatures=padded(draw.temperatures, size, 0),
        min_p=padded(draw.min_p, size, 0),
        top_k=padded(draw.top_k, size, 0),
        top_p=padded(draw.top_p, size, 1),
        uniforms=padded(draw.uniforms, size, 0),
    )


def _sparse_calls(edits: LogitEdits, size: int, capacity: int) -> Iterator[LogitEdits]:
    """The penalties and then the bias, for `size` rows and a spare one."""
    if penalties := edits.penalties:
        for history in _in_parts(penalties.history, size, capacity):
            yield LogitEdits(
                penalties=Penalties(
                    history=history,
                    repetition=padded(penalties.repetition, size + 1, 1),
                    presence=padded(penalties.presence, size + 1, 0),
                    frequency=padded(penalties.frequency, size + 1, 0),
                )
            )
    if edits.bias:
        yield from (LogitEdits(bias=bias) for bias in _in_parts(edits.bias, size, capacity))


def _in_parts(sparse: SparseRows, size: int, capacity: int) -> Iterator[SparseRows]:
    """Cut the entries into parts of `capacity`. Row `size` owns those that fill up the last one."""
    offsets = padded(sparse.offsets, size + 1, len(sparse.ids))
    for start in range(0, len(sparse.ids), capacity):
        ids = sparse.ids[start : start + capacity]
        yield SparseRows(
            offsets=padded(np.clip(offsets - start, 0, len(ids)), size + 2, capacity),
            ids=np.concatenate([ids, np.arange(capacity - len(ids), dtype=np.int32)]),
            values=padded(sparse.values[start : start + capacity], capacity, 0),
        )
