"""Turning the masks that grammars made into those of a step: when a guided reply may stop."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fd_backends.contract import Bools, Ints
from fd_backends.guided import bitmask
from fd_backends.sampling.state import SamplingState
from fd_backends.sampling.thinking import Phase


def apply_stop_rules(words: Ints, may_end: Bools, states: Sequence[SamplingState]) -> None:
    """Allow each row's stop ids exactly where its reply may end. `words` is changed in place.

    The special tokens that mark tool calls are banned in the rows that have no use for them.
    """
    alike: defaultdict[tuple[frozenset[int], frozenset[int]], list[int]] = defaultdict(list)
    for row, state in enumerate(states):
        alike[state.settings.stop_ids, state.settings.masked_markers].append(row)
    for (_, markers), rows in alike.items():
        stop_ids = states[rows[0]].settings.stop_array
        bitmask.clear(words, rows, np.array([*stop_ids, *markers], np.int32))
        if ending := np.compress(may_end[rows], rows).tolist():
            _allow_stopping(words, ending, states, stop_ids)
    undecided = Phase.UNDECIDED
    for row in [row for row, state in enumerate(states) if state.phase is undecided]:
        _allow_thinking(words, row, states[row])


def _allow_thinking(words: Ints, row: int, state: SamplingState) -> None:
    """The model may still open its thinking, whatever the grammar says."""
    assert state.settings.thinking_marks.start
    token = state.thinking.next_token(state.settings.thinking_marks.start)
    [allowed] = bitmask.take(words[row : row + 1], token)
    state.token_beside_grammar = None if allowed else token
    bitmask.add(words, [row], np.array([token], np.int32))


def _allow_stopping(
    words: Ints, rows: list[int], states: Sequence[SamplingState], stop_ids: Ints
) -> None:
    """`min_tokens` and `ignore_eos` hold a stop back only while the grammar allows other tokens."""
    free = []
    for row in rows:
        settings = states[row].settings
        too_early = len(states[row].output) + len(states[row].drafts) < settings.min_tokens
        if not (too_early or len(settings.ignored_eos)) or not words[row].any():
            free.append(row)
        elif not too_early:
            bitmask.add(words, [row], stop_ids)
            bitmask.clear(words, [row], settings.ignored_eos)
    bitmask.add(words, free, stop_ids)
