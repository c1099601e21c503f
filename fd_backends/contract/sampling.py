"""What a runner is told about sampling. R is the number of sampled rows, V the output width.

All of it is computed in float32, in the order of docs/sampling.md. Tokens are ordered by
falling value, and equal values by rising id: "top", "rank" and "argmax" all mean that order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NamedTuple  # In Python 3.10, only this one can be generic.

from fd_backends.contract.arrays import Bools, Floats, Ints, SparseRows

ALL_BANNED: Final = -1
"""Drawn in place of a token when every logit of the row is -inf."""
NOT_FINITE: Final = -2
"""Drawn in place of a token when a drawable logit of the row is NaN or +inf."""

_Array = TypeVar("_Array")


@dataclass(frozen=True, kw_only=True, slots=True)
class Penalties:
    """The repetition, presence and frequency penalties of a step's rows.

    For each token in a row's history, with logit x and count c:

        x = x / repetition if x > 0 else x * repetition
        x = x - (frequency * c + presence) if c > 0 else x
    """

    history: SparseRows
    """The tokens seen so far. The value counts uses in the output: 0 means prompt only."""
    repetition: Floats
    """[R]"""
    presence: Floats
    """[R]"""
    frequency: Floats
    """[R]"""


@dataclass(frozen=True, kw_only=True, slots=True)
class Replacements:
    """Whole rows of logits that a hook computed on the host."""

    rows: Ints
    """[N], rising."""
    logits: Floats
    """[N, V]"""


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenMasks:
    """The tokens that some rows may draw. Other rows are left as they are."""

    rows: Ints
    """[N], rising."""
    words: Ints
    """[N, ceil(V / 32)]. Token t stays if bit t % 32 of word t // 32 is set, else it gets -inf."""


@dataclass(frozen=True, kw_only=True, slots=True)
class LogitEdits:
    """Changes to raw logits, applied in the order of these fields. None changes nothing."""

    replacements: Replacements | None = None
    penalties: Penalties | None = None
    bias: SparseRows | None = None
    """Added to the logits. A value of -inf bans its token."""
    masks: TokenMasks | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class DrawSettings:
    """How each row turns edited logits into a token, applied in the order of these fields.

    Each filter works on what the last one left, renormalised, and keeps at least one token.
    """

    vocab_limit: int
    """Ids from here on are past the tokenizer's end, and count as -inf."""
    temperatures: Floats
    """[R]. Logits are divided by it. With 0 they are not, and only the argmax survives."""
    min_p: Floats
    """[R]. Keeps tokens at least this many times as likely as the top one. 0 keeps all."""
    top_k: Ints
    """[R]. Keeps exactly the top k. 0 keeps all."""
    top_p: Floats
    """[R]. Keeps the fewest top tokens whose mass reaches p. 1 keeps all."""
    uniforms: Floats
    """[R], in [0, 1). The draw is the first surviving id whose cumulative mass, in id order,
    exceeds u * total; if rounding leaves none, the last survivor."""


@dataclass(frozen=True, kw_only=True, slots=True)
class LogprobQuery:
    """What to report about N rows of logits. Asking changes no other result."""

    temperatures: Floats
    """[N], positive. Logits are divided by it first."""
    normalize: Bools
    """[N]. True reports log-softmax values, False the (divided) logits themselves."""
    top_k: Ints
    """[N], at most V. How many top tokens to list. With -1 nobody reads the row's results."""
    entropy: bool
    """Whether anybody reads `Scores.entropy`."""

    @property
    def width(self) -> int:
        """K, the number of columns in `Scores.top_ids`."""
        return max(int(self.top_k.max()), 0)


class Scores(NamedTuple, Generic[_Array]):
    """The answer to a `LogprobQuery`, about one given token per row.

    Entries that the query does not ask for may hold anything, as may rows whose draw failed.
    """

    logprobs: _Array
    """float32 [N]. The given token's value."""
    ranks: _Array
    """int32 [N]. Its place in the order, from 1."""
    top_ids: _Array
    """int32 [N, K]. Row n fills its first `top_k[n]` columns, in order."""
    top_logprobs: _Array
    """float32 [N, K]"""
    entropy: _Array
    """float32 [N]. In nats, of the softmax of the divided logits. A -inf adds nothing."""


def blank_scores(rows: int, width: int) -> Scores[NDArray[Any]]:
    """Make zeroed host arrays for the scores of `rows` rows, each with `width` top tokens."""
    return Scores(
        logprobs=np.zeros(rows, np.float32),
        ranks=np.zeros(rows, np.int32),
        top_ids=np.zeros((rows, width), np.int32),
        top_logprobs=np.zeros((rows, width), np.float32),
        entropy=np.zeros(rows, np.float32),
    )


@dataclass(frozen=True, kw_only=True, slots=True)
class SamplingPlan:
    """All that sampling needs for one step, one entry per `StepBatch.sample_rows`."""

    draw: DrawSettings
    edits: LogitEdits | None = None
    raw_query: LogprobQuery | None = None
    """Asks about the drawn tokens, under the logits before any edit."""
    processed_query: LogprobQuery | None = None
    """Asks about the drawn tokens, under the logits that the draw saw: edited, divided by the
    temperature, and -inf where a filter dropped the token."""
