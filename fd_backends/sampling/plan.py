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
from fd_backends.sampling.sampler import DRAW_ROW, RowEdits, Sampler
from fd_backends.sampling.settings import Question
from fd_backends.sampling.uniform import uniforms

Rows = Sequence[Sampler | None]
"""One per sampled row. None stands for a row whose token nobody will read."""

_NOTHING: Final = (np.empty(0, np.int32), np.empty(0, np.float32))
_GREEDY: Final = np.array((0, 0, 0, 1, 0, 0), DRAW_ROW).tobytes()
_NO_QUESTION: Final = Question(1.0, True, -1, False)


def build_plan(
    rows: Rows, vocab_limit: int, read_logits: Callable[[LogitEdits, Ints], Floats]
) -> tuple[SamplingPlan, dict[int, str]]:
    """Return the plan, and the cause for each row whose hook failed."""
    failures: dict[int, str] = {}
    edited = any([s.may_edit or s.guide for s in rows if s])  # noqa: C419  A list is faster.
    asking = {s.settings.asks_processed for s in rows if s and s.settings.question}
    plan = SamplingPlan(
        edits=_edits(rows, read_logits, failures) if edited else None,
        draw=_draw_settings(rows, vocab_limit),
        raw_query=_query(rows, processed=False) if False in asking else None,
        processed_query=_query(rows, processed=True) if True in asking else None,
    )
    return plan, failures


def _edits(
    rows: Rows, read_logits: Callable[[LogitEdits, Ints], Floats], failures: dict[int, str]
) -> LogitEdits | None:
    on_host, edits = _read_rows(rows, read_logits), {}
    for row, sampler in enumerate(rows):
        try:
            if sampler and (found := sampler.edits(on_host.get(row))):
                edits[row] = found
        except HookError as error:
            failures[row] = str(error)
    penalties = _penalties(
        [None if row in on_host else sampler for row, sampler in enumerate(rows)]
    )
    return _join(len(rows), edits, penalties) if edits or penalties else None


def make_query(questions: Sequence[Question]) -> LogprobQuery:
    temperatures, normalize, top_k, entropy = zip(*questions, strict=True)
    return LogprobQuery(
        temperatures=np.array(temperatures, np.float32),
        normalize=np.array(normalize, bool),
        top_k=np.array(top_k, np.int32),
        entropy=any(entropy),
    )


def _query(rows: Rows, *, processed: bool) -> LogprobQuery:
    questions = [
        s.settings.question if s and s.settings.asks_processed == processed else None for s in rows
    ]
    return make_query([question or _NO_QUESTION for question in questions])


def _draw_settings(rows: Rows, vocab_limit: int) -> DrawSettings:
    columns = np.frombuffer(b"".join([s.draw_row if s else _GREEDY for s in rows]), DRAW_ROW)
    positions = [len(s.output) if s else 0 for s in rows]
    return DrawSettings(
        vocab_limit=vocab_limit,
        temperatures=columns["temperature"].copy(),
        min_p=columns["min_p"].copy(),
        top_k=columns["top_k"].copy(),
        top_p=columns["top_p"].copy(),
        uniforms=uniforms(columns["seed"], columns["index"], positions)
        if columns["temperature"].any()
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
        masks=TokenMasks(rows=np.array([*masked], np.int32), words=np.array([*masked.values()]))
        if masked
        else None,
    )
