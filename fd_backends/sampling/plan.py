"""Building a step's `SamplingPlan` afresh from its samplers, so that no row inherits anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np

from fd_backends.contract import (
    DrawSettings,
    Floats,
    Ints,
    LogitEdits,
    LogprobQuery,
    Penalties,
    Replacements,
    SamplingPlan,
    SparseRows,
    TokenMasks,
)
from fd_backends.sampling.hook_calls import HookError
from fd_backends.sampling.sampler import RowEdits, Sampler
from fd_backends.sampling.settings import Question
from fd_backends.sampling.uniform import uniforms

Rows = Sequence[Sampler | None]
"""One per sampled row. None stands for a row whose token nobody will read."""

_NOTHING: Final = (np.empty(0, np.int32), np.empty(0, np.float32))
_NO_QUESTION: Final = Question(1.0, True, -1, False)


def build_plan(
    rows: Rows, vocab_limit: int, read_logits: Callable[[LogitEdits, Ints], Floats]
) -> tuple[SamplingPlan, dict[int, str]]:
    """Return the plan, and the cause for each row whose hook failed."""
    on_host = _read_rows(rows, read_logits)
    edits, failures = {}, {}
    for row, sampler in enumerate(rows):
        try:
            if sampler and (found := sampler.edits(on_host.get(row))):
                edits[row] = found
        except HookError as error:
            failures[row] = str(error)
    penalties = _penalties(
        [None if row in on_host else sampler for row, sampler in enumerate(rows)]
    )
    plan = SamplingPlan(
        draw=_draw_settings(rows, vocab_limit),
        edits=_join(len(rows), edits, penalties) if edits or penalties else None,
        raw_query=_query(rows, processed=False),
        processed_query=_query(rows, processed=True),
    )
    return plan, failures


def make_query(questions: Sequence[Question]) -> LogprobQuery:
    temperatures, normalize, top_k, entropy = zip(*questions, strict=True)
    return LogprobQuery(
        temperatures=np.array(temperatures, np.float32),
        normalize=np.array(normalize, bool),
        top_k=np.array(top_k, np.int32),
        entropy=any(entropy),
    )


def _query(rows: Rows, *, processed: bool) -> LogprobQuery | None:
    questions = [
        s.settings.question if s and s.settings.asks_processed == processed else None for s in rows
    ]
    return (
        make_query([question or _NO_QUESTION for question in questions]) if any(questions) else None
    )


def _draw_settings(rows: Rows, vocab_limit: int) -> DrawSettings:
    columns = [
        (
            s.settings.temperature,
            s.settings.min_p,
            s.settings.top_k,
            s.settings.top_p,
            s.settings.seed,
            s.index,
            len(s.output),
        )
        if s
        else (0, 0, 0, 1, 0, 0, 0)
        for s in rows
    ]
    temperatures, min_p, top_k, top_p, seeds, indices, positions = zip(*columns, strict=True)
    return DrawSettings(
        vocab_limit=vocab_limit,
        temperatures=np.array(temperatures, np.float32),
        min_p=np.array(min_p, np.float32),
        top_k=np.array(top_k, np.int32),
        top_p=np.array(top_p, np.float32),
        uniforms=uniforms(seeds, indices, positions)
        if any(temperatures)
        else np.zeros(len(rows), np.float32),
    )


def _read_rows(rows: Rows, read_logits: Callable[[LogitEdits, Ints], Floats]) -> dict[int, Floats]:
    wanting = [sampler if sampler and sampler.needs_row else None for sampler in rows]
    if not (wanted := [row for row, sampler in enumerate(wanting) if sampler]):
        return {}
    bias = SparseRows.from_rows([(s and s.settings.logit_bias) or _NOTHING for s in wanting])
    logits = read_logits(
        LogitEdits(penalties=_penalties(wanting), bias=bias), np.array(wanted, np.int32)
    )
    return {row: values.copy() for row, values in zip(wanted, logits, strict=True)}


def _penalties(rows: Rows) -> Penalties | None:
    settings = [sampler and sampler.settings.penalties for sampler in rows]
    if not any(settings):
        return None
    repetition, presence, frequency = np.array(
        [s or (1, 0, 0) for s in settings], np.float32
    ).T.copy()
    history = [s.history() if s and s.settings.penalties else _NOTHING for s in rows]
    return Penalties(
        history=SparseRows.from_rows(history),
        repetition=repetition,
        presence=presence,
        frequency=frequency,
    )


def _summed(biases: list[tuple[Ints, Floats]]) -> tuple[Ints, Floats]:
    ids, places = np.unique(np.concatenate([ids for ids, _ in biases]), return_inverse=True)
    sums = np.zeros(len(ids), np.float32)
    np.add.at(sums, places, np.concatenate([values for _, values in biases]))
    return ids, sums


def _join(count: int, edits: Mapping[int, RowEdits], penalties: Penalties | None) -> LogitEdits:
    replaced = {row: e.replacement for row, e in edits.items() if e.replacement is not None}
    biased = {row: _summed(e.biases) for row, e in edits.items() if e.biases}
    masked = {row: e.mask for row, e in edits.items() if e.mask is not None}
    return LogitEdits(
        replacements=Replacements(
            rows=np.array([*replaced], np.int32), logits=np.stack([*replaced.values()])
        )
        if replaced
        else None,
        penalties=penalties,
        bias=SparseRows.from_rows([biased.get(row, _NOTHING) for row in range(count)])
        if biased
        else None,
        masks=TokenMasks(rows=np.array([*masked], np.int32), words=np.stack([*masked.values()]))
        if masked
        else None,
    )
