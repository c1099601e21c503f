"""Building a step's `SamplingPlan` afresh from its states, so that no row inherits anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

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
from fd_backends.sampling.settings import RowQuery
from fd_backends.sampling.state import DRAW_ROW, NO_QUERY, QUERY_ROW, RowEdits, SamplingState
from fd_backends.sampling.thinking import Phase
from fd_backends.sampling.uniform import uniforms

Rows = Sequence[SamplingState | None]
"""One per sampled row. None stands for a row whose token nobody will read."""

_NOTHING: Final = (np.empty(0, np.int32), np.empty(0, np.float32))
_GREEDY: Final = np.array((0, 0, 0, 1, 0, 0), DRAW_ROW).tobytes()
_THINKING: Final = Phase.THINKING


def build_plan(
    rows: Rows,
    vocab_limit: int,
    read_logits: Callable[[LogitEdits, Ints], Floats],
    grammar_masks: TokenMasks | None = None,
) -> tuple[SamplingPlan, dict[int, str]]:
    """Make a step's sampling plan. Also return the cause for each row whose hook failed."""
    failures: dict[int, str] = {}
    edits = LogitEdits(masks=grammar_masks) if grammar_masks else None
    if [s for s in rows if s and (s.may_edit or (s.guide and s.phase is _THINKING))]:
        edits = _edits(rows, read_logits, grammar_masks, failures)
    queries = b"".join([s.query_row if s else NO_QUERY for s in rows])
    asked = np.frombuffer(queries, QUERY_ROW)
    plan = SamplingPlan(
        edits=edits,
        draw=_draw_settings(rows, vocab_limit),
        raw_query=_query(asked, processed=False),
        processed_query=_query(asked, processed=True),
    )
    return plan, failures


def _edits(
    rows: Rows,
    read_logits: Callable[[LogitEdits, Ints], Floats],
    grammar_masks: TokenMasks | None,
    failures: dict[int, str],
) -> LogitEdits | None:
    on_host, edits = _read_rows(rows, read_logits), {}
    for row, state in enumerate(rows):
        try:
            if state and (found := state.edits(on_host.get(row))):
                edits[row] = found
        except HookError as error:
            failures[row] = str(error)
    penalties = _penalties([None if row in on_host else state for row, state in enumerate(rows)])
    if not (edits or penalties or grammar_masks):
        return None
    return _join(len(rows), edits, penalties, grammar_masks)


def make_query(queries: Sequence[RowQuery]) -> LogprobQuery:
    """Join one `RowQuery` for each row into the contract's query."""
    temperatures, normalize, top_k, entropy = zip(*queries, strict=True)
    return LogprobQuery(
        temperatures=np.array(temperatures, np.float32),
        normalize=np.array(normalize, bool),
        top_k=np.array(top_k, np.int32),
        entropy=any(entropy),
    )


def _query(asked: NDArray[Any], *, processed: bool) -> LogprobQuery | None:
    """The query about the raw or the processed logits, from each row's `QUERY_ROW`."""
    if not (asking := (asked["top_k"] >= 0) & (asked["processed"] == processed)).any():
        return None
    return LogprobQuery(
        temperatures=np.where(asking, asked["temperature"], np.float32(1)),
        normalize=asked["normalize"] | ~asking,
        top_k=np.where(asking, asked["top_k"], np.int32(-1)),
        entropy=bool((asked["entropy"] & asking).any()),
    )


def _draw_settings(rows: Rows, vocab_limit: int) -> DrawSettings:
    columns = np.frombuffer(b"".join([s.draw_row if s else _GREEDY for s in rows]), DRAW_ROW)
    positions = [len(s.output) + len(s.drafts) if s else 0 for s in rows]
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
    wanting = [state if state and state.needs_row else None for state in rows]
    if not (wanted := [row for row, state in enumerate(wanting) if state]):
        return {}
    bias = SparseRows.from_rows([(s and s.settings.logit_bias) or _NOTHING for s in wanting])
    logits = read_logits(
        LogitEdits(penalties=_penalties(wanting), bias=bias), np.array(wanted, np.int32)
    )
    return {row: values.copy() for row, values in zip(wanted, logits, strict=True)}


def _penalties(rows: Rows) -> Penalties | None:
    settings = [state and state.settings.penalties for state in rows]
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


def _masks(by_hooks: Mapping[int, Ints], by_grammars: TokenMasks | None) -> TokenMasks | None:
    """The grammars' buffer is passed on as it is, unless a hook restricts a row too."""
    if not by_hooks:
        return by_grammars
    masked = dict(by_hooks)
    if by_grammars:
        for row, words in zip(by_grammars.rows.tolist(), by_grammars.words, strict=True):
            masked[row] = words & masked[row] if row in masked else words
    rows = sorted(masked)
    return TokenMasks(rows=np.array(rows, np.int32), words=np.array([masked[row] for row in rows]))


def _join(
    count: int,
    edits: Mapping[int, RowEdits],
    penalties: Penalties | None,
    grammar_masks: TokenMasks | None,
) -> LogitEdits:
    replaced = {row: e.replacement for row, e in edits.items() if e.replacement is not None}
    biased = {
        row: _summed(e.biases) if len(e.biases) > 1 or e.may_repeat else e.biases[0]
        for row, e in edits.items()
        if e.biases
    }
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
        masks=_masks(masked, grammar_masks),
    )
