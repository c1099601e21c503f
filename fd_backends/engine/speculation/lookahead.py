"""Following drafts through their grammars: the masks of drafted rows, and the text that is forced.

A second guide, the scout, walks ahead and is rolled back. The reply's own guide sees only accepted
tokens. So a scout that is slow or fails costs its sequence the drafts, and nothing else.
"""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np

from fd_backends.contract import Ints
from fd_backends.engine.scheduling.sequence import Sequence
from fd_backends.engine.speculation.draft import Draft, Guess
from fd_backends.guided import bitmask
from fd_backends.guided.masks.filling import MaskFiller
from fd_backends.guided.masks.guide import Guide
from fd_backends.sampling.grammar_masks import apply_stop_rules

_MAX_DELAYS: Final = 3  # A scout that has kept so many steps waiting is given up.
_MAX_FORCED_CHOICES: Final = 64  # Forced text starts with few tokens: its own beginnings.


@dataclass(slots=True)
class _Scout:
    """The guide that walks ahead of one reply."""

    guide: Guide
    num_real_tokens: int = 0
    num_delays: int = 0


class GrammarLookahead:
    """Finds which tokens the grammars allow after drafts."""

    def __init__(self) -> None:
        self._filler = MaskFiller(lambda rows, columns: np.empty((rows, columns), np.int32))
        self._scouts = WeakKeyDictionary[Sequence, _Scout]()

    def check_late_masks(self) -> None:
        """Look after the masks that earlier steps went on without. Call it at each step."""
        self._filler.check_late_batches()

    def add_masks(self, drafts: list[Draft]) -> list[Draft]:
        """Give each guided draft the mask at its end. Return those for which there is none."""
        lacking, scouts = [], dict[Draft, _Scout]()
        for draft in drafts:
            if guide := draft.sequence.sampling.active_guide:
                if scout := self._scout_at_end(draft, guide):
                    scouts[draft] = scout
                else:
                    lacking.append(draft)
        if not scouts:
            return lacking
        self._filler.start([scout.guide for scout in scouts.values()])
        words, may_end, missing = self._filler.wait()
        apply_stop_rules(words, may_end, [draft.states[-1] for draft in scouts])
        for row, (draft, scout) in enumerate(scouts.items()):
            if row in missing:
                scout.num_delays += 1
                lacking.append(draft)
            else:
                draft.masks.append(words[row].copy())
        return lacking

    def _scout_at_end(self, draft: Draft, guide: Guide) -> _Scout | None:
        if (scout := self._scouts.get(draft.sequence)) is None:
            scout = self._scouts[draft.sequence] = _Scout(guide.twin())
        if draft.tokens:
            scout.guide.advance(draft.tokens[-1])
            return scout
        if guide.is_slow or scout.guide.busy or scout.num_delays >= _MAX_DELAYS:
            return None
        scout.guide.rewind(scout.num_real_tokens)
        for token in guide.tokens[scout.num_real_tokens :]:
            scout.guide.advance(token)
        scout.num_real_tokens = len(guide.tokens)
        return None if scout.guide.error else scout


def forced_guesses(mask: Ints, pieces: abc.Sequence[bytes]) -> tuple[Guess | None, Guess | None]:
    """Guess from a mask whose tokens all start alike. Return a sure guess, or else a weak one.

    If they are all beginnings of one text, the longest is what a tokenizer would choose. If they
    part ways, as at the end of a key, the lowest id is the commonest in the tokenizer's training.
    """
    if not 0 < np.count_nonzero(mask) <= _MAX_FORCED_CHOICES:
        return None, None
    ids: list[int] = bitmask.ids(mask).tolist()
    longest = max(ids, key=lambda id_: len(pieces[id_]))
    if all(pieces[longest].startswith(pieces[id_]) for id_ in ids):
        return Guess(longest, "forced", prior=0.9), None
    if len({pieces[id_][:1] for id_ in ids}) > 1:
        return None, None
    return None, Guess(next(id_ for id_ in ids if len(pieces[id_]) > 1), "half forced", prior=0.6)
