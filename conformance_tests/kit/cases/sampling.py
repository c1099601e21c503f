"""Rows of logits with their settings, which the ops tier and the runner tier both draw from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from conformance_tests.kit.references import oracle
from conformance_tests.kit.scripts import plans
from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import DrawSettings, Floats, LogitEdits, Penalties, Replacements

_LAST_UNIFORM: Final = 1 - 2**-24
PADDING: Final = 37
"""How many ids lie past the tokenizer's end."""


@dataclass(kw_only=True)
class Row:
    """One row of a sampling case: its logits, and every setting that acts on them."""

    about: str
    logits: Floats
    temperature: float = 1
    min_p: float = 0
    top_k: int = 0
    top_p: float = 1
    uniform: float = 0.5
    history: Mapping[int, float] = field(default_factory=dict)
    penalties: tuple[float, float, float] = (1, 0, 0)
    """Repetition, presence and frequency."""
    bias: Mapping[int, float] = field(default_factory=dict)
    allowed: Sequence[int] | None = None

    def __str__(self) -> str:
        plain = Row(about="", logits=self.logits)
        settings = [
            f"{key}={value!s:.60}"
            for key, value in vars(self).items()
            if key not in ("about", "logits") and value != getattr(plain, key)
        ]
        return f"{self.about} ({', '.join([f'{len(self.logits)} logits', *settings])})"

    def edited(self) -> NDArray[np.float64]:
        """The logits that the row should have after its penalties, bias, bans and mask."""
        x, (repetition, presence, frequency) = self.logits.astype(np.float64), self.penalties
        for token, count in self.history.items():
            x[token] = x[token] / repetition if x[token] > 0 else x[token] * repetition
            x[token] -= frequency * count + presence if count else 0
        x[[*self.bias]] += [*self.bias.values()]
        if self.allowed is not None:
            x[~np.isin(np.arange(len(x)), self.allowed)] = -np.inf
        return x

    def drawable(self) -> NDArray[np.float64]:
        """The edited logits, with the padding beyond the tokenizer banned."""
        return np.concatenate([self.edited()[:-PADDING], np.full(PADDING, -np.inf)])

    def processed(self) -> NDArray[np.float64]:
        """What is left to draw from after the temperature, `min_p`, `top_k` and `top_p`."""
        return oracle.processed(
            self.drawable(), self.temperature, self.min_p, self.top_k, self.top_p
        )


def edits_of(rows: Sequence[Row], *, replace: bool) -> LogitEdits:
    """The `LogitEdits` that a step made of these rows would carry."""
    repetition, presence, frequency = np.array([row.penalties for row in rows], np.float32).T.copy()
    history = plans.sparse([row.history for row in rows])
    allowed = {number: row.allowed for number, row in enumerate(rows) if row.allowed is not None}
    return LogitEdits(
        replacements=Replacements(
            rows=ints(range(len(rows))), logits=np.stack([row.logits for row in rows])
        )
        if replace
        else None,
        penalties=Penalties(
            history=history, repetition=repetition, presence=presence, frequency=frequency
        )
        if len(history.ids)
        else None,
        bias=plans.sparse([row.bias for row in rows]) if any(row.bias for row in rows) else None,
        masks=plans.masks(allowed, len(rows[0].logits)) if allowed else None,
    )


def settings_of(rows: Sequence[Row]) -> DrawSettings:
    """The `DrawSettings` that a step made of these rows would carry."""
    columns = {
        key: [getattr(row, key) for row in rows]
        for key in ("temperature", "min_p", "top_k", "top_p", "uniform")
    }
    return plans.draw_settings(len(rows), len(rows[0].logits) - PADDING, **columns)


def noise(size: int, seed: int, peaks: Mapping[int, float] | None = None) -> Floats:
    """Multiples of 2^-12, so that no rounding in a temperature or an edit can reorder them."""
    x = (np.round(np.random.default_rng(seed).normal(0, 2, size) * 4096) / 4096).astype(np.float32)
    x[[*(peaks or {})]] = [*(peaks or {}).values()]
    return x


def _known(size: int, probabilities: Mapping[int, float]) -> Floats:
    x = np.full(size, -np.inf, np.float32)
    x[[*probabilities]] = np.log([*probabilities.values()])
    return x


def _greedy(size: int) -> Iterator[Row]:
    yield Row(about="a clear top", logits=noise(size, 0), temperature=0, uniform=0.99)
    yield Row(
        about="a tie for the top",
        logits=noise(size, 1, {200: 15, 41: 15, 7: 15, 258: 15}),
        temperature=0,
        uniform=0.9,
    )
    yield Row(about="a sampled row between greedy ones", logits=noise(size, 2), uniform=0.3)
    yield Row(
        about="a lead of one rounding",
        logits=noise(size, 3, {3: 15, 90: 15 + 2**-20}),
        temperature=0,
        uniform=0,
    )
    yield Row(
        about="a masked greedy row", logits=noise(size, 4), temperature=0, allowed=[5, 77, 130]
    )
    yield Row(
        about="greedy with filters",
        logits=noise(size, 5),
        temperature=0,
        top_k=9,
        top_p=0.5,
        min_p=0.1,
    )
    yield Row(about="all logits far below 0", logits=noise(size, 6) - 128, temperature=0)
    yield Row(
        about="a tie between far ids",
        logits=noise(size, 7, {size - PADDING - 1: 15, size // 2: 15}),
        temperature=0,
    )


def _draws(size: int) -> Iterator[Row]:
    for seed, uniform in enumerate((0, 0.013, 0.37, 0.5, 0.82, 0.997, _LAST_UNIFORM)):
        yield Row(
            about="no filter",
            logits=noise(size, seed),
            temperature=(1, 0.5, 2)[seed % 3],
            uniform=uniform,
        )
    for uniform in (0, _LAST_UNIFORM):
        yield Row(
            about="an extreme u beside impossible tokens",
            logits=_known(size, {40: 0.5, 99: 0.5}),
            uniform=uniform,
        )
    yield Row(about="logits whose exponential overflows", logits=noise(size, 7) + 128, uniform=0.6)
    yield Row(
        about="one heavy token and a long light tail",
        logits=noise(size, 8) / 64 + np.float32(12) * (np.arange(size) == 0),
        uniform=0.9,
    )

    # Each of these is under half a unit in the last place of a float32 sum that holds the first.
    yield Row(
        about="a tail of equal, tiny masses",
        logits=np.float32(17) * (np.arange(size) == 0),
        uniform=0.997,
    )
    yield Row(
        about="a temperature that 16 bits cannot hold",
        logits=noise(size, 9),
        temperature=0.7,
        uniform=0.44,
    )


def _filters(size: int) -> Iterator[Row]:
    five = _known(size, {250: 0.4, 3: 0.25, 100: 0.2, 31: 0.1, 32: 0.05})
    yield Row(about="top_k of 0 beside rows that have one", logits=noise(size, 0), uniform=0.9)
    for top_k in (1, 7, 270):
        yield Row(about="top_k", logits=noise(size, top_k), top_k=top_k, uniform=0.95)
    yield Row(
        about="a tie across top_k's edge",
        logits=noise(size, 1, {9: 15, 280: 14, 60: 14, 150: 14}),
        top_k=3,
        uniform=0.99,
    )
    yield Row(
        about="top_k above the number of possible tokens", logits=five, top_k=50, uniform=0.12
    )
    yield Row(about="top_p keeps the token that crosses it", logits=five, top_p=0.7, uniform=0.4)
    yield Row(about="top_p leaves one token", logits=five, top_p=0, uniform=0.1)
    yield Row(about="top_p works on what top_k left", logits=five, top_k=3, top_p=0.7, uniform=0.4)
    yield Row(
        about="top_p works on what min_p left", logits=five, min_p=0.4, top_p=0.7, uniform=0.4
    )
    yield Row(about="min_p is relative to the top", logits=five, min_p=0.2, uniform=0.3)
    yield Row(about="min_p of 1", logits=five, min_p=1, uniform=0.3)
    yield Row(
        about="temperature comes before the filters",
        logits=five,
        temperature=0.5,
        min_p=0.2,
        top_p=0.8,
        uniform=0.3,
    )
    yield Row(
        about="a tie across top_p's edge",
        logits=_known(size, dict.fromkeys((8, 70, 71, 222), 0.25)),
        top_p=0.6,
        uniform=0.9,
    )
    yield Row(
        about="a mass that just reaches top_p",
        logits=_known(size, dict.fromkeys((8, 70, 71, 222), 1.0)),
        top_p=0.5,
        uniform=0.9,
    )
    yield Row(about="a large top_k", logits=noise(size, 3), top_k=size // 2, uniform=0.6)
    wide = Row(about="a nucleus of many tokens", logits=noise(size, 2), uniform=0.7)
    mass = np.cumsum(-np.sort(-np.exp(oracle.log_softmax(wide.drawable()))))
    edge = min(size // 3, 1500)
    # Halfway between two tokens, where rounding cannot move the edge.
    wide.top_p = float(mass[edge : edge + 2].mean())
    yield wide


def _penalties(size: int) -> Iterator[Row]:
    logits, history = (
        noise(size, 0, {4: 9, 50: -3, 200: 8.5, 260: -2}),
        {200: 3, 4: 0, 260: 1, 50: 0},
    )
    yield Row(about="repetition", logits=logits, history=history, penalties=(2, 0, 0))
    yield Row(about="a row without penalties", logits=logits)
    yield Row(
        about="presence counts the output only",
        logits=logits,
        history=history,
        penalties=(1, 1.5, 0),
    )
    yield Row(about="frequency", logits=logits, history=history, penalties=(1, 0, -0.75))
    yield Row(
        about="all, and then a bias",
        logits=logits,
        history=history,
        penalties=(0.5, 0.25, 0.5),
        bias={4: -10, 9: 3},
    )
    yield Row(about="a ban", logits=logits, bias={4: -np.inf, 200: -np.inf}, temperature=0)
    yield Row(
        about="a long history",
        logits=logits,
        history={token: token % 4 for token in range(290)},
        penalties=(2, 0.5, 0.25),
    )
    last = size - PADDING - 1
    yield Row(
        about="a high id, a high count, and values that 16 bits cannot hold",
        logits=noise(size, 1, {last: 9, 6: 40}),
        history={last: 1, 6: 300},
        penalties=(1.1, 0.3, 0.1),
        bias={last: 0.123},
    )
    yield Row(
        about="penalties under a mask",
        logits=logits,
        history=history,
        penalties=(2, 0.5, 0),
        allowed=[4, 200, 201],
    )


def _masks(size: int) -> Iterator[Row]:
    yield Row(about="a plain row before masked ones", logits=noise(size, 0), uniform=0.8)
    yield Row(
        about="the edges of mask words",
        logits=noise(size, 1),
        allowed=[0, 31, 32, 63, 64, 95, 256],
        uniform=0.7,
    )
    yield Row(about="a plain row between masked ones", logits=noise(size, 2), uniform=0.2)
    yield Row(
        about="two tokens, with logits 10 and 9",
        logits=noise(size, 3, {17: 10, 140: 9}),
        allowed=[17, 140],
        uniform=0.9,
    )
    yield Row(
        about="the same under a temperature",
        logits=noise(size, 3, {17: 10, 140: 9}),
        allowed=[17, 140],
        temperature=0.5,
    )
    yield Row(
        about="a mask beats any bias",
        logits=noise(size, 4),
        bias={11: 1e4},
        allowed=range(12, size, 3),
    )
    yield Row(
        about="a mask comes before top_k",
        logits=noise(size, 5),
        allowed=range(1, 200, 7),
        top_k=2,
        uniform=0.99,
    )


def _padding(size: int) -> Iterator[Row]:
    last = size - PADDING - 1
    logits = noise(size, 0, {last: 12, last + 1: 30, size - 1: 30})
    yield Row(about="a padded id has the top logit", logits=logits, temperature=0)
    yield Row(about="the same, sampled", logits=logits, uniform=_LAST_UNIFORM)
    yield Row(about="the same, with top_k", logits=logits, top_k=2)
    yield Row(
        about="a mask that allows padded ids",
        logits=logits,
        allowed=[2, last, last + 1, size - 1],
        uniform=0.9,
    )


def _failures(size: int) -> Iterator[Row]:
    yield Row(about="a healthy row", logits=noise(size, 0), top_p=0, uniform=0.4)
    yield Row(about="every token is masked", logits=noise(size, 1), allowed=[], top_p=0.9)
    yield Row(
        about="only padded ids are left", logits=noise(size, 2), allowed=[size - 1], temperature=0
    )
    yield Row(about="a healthy row", logits=noise(size, 3), top_k=4, uniform=0.7)
    yield Row(about="a NaN", logits=noise(size, 4, {77: np.nan}), top_k=3)
    yield Row(about="+inf", logits=noise(size, 5, {78: np.inf}), temperature=0)
    yield Row(
        about="a NaN that the mask removes", logits=noise(size, 6, {79: np.nan}), allowed=[1, 2, 3]
    )
    yield Row(about="a NaN in a greedy row", logits=noise(size, 7, {80: np.nan}), temperature=0)
    yield Row(about="+inf in a sampled row", logits=noise(size, 8, {81: np.inf}))
    yield Row(about="a NaN in a padded id", logits=noise(size, 9, {size - 2: np.nan}))


def high_ids(size: int) -> Iterator[Row]:
    """Rows whose result hangs on ids, ranks and list lengths that 16 or 17 bits cannot hold."""
    last = size - PADDING - 1
    high, higher = last * 5 // 8, last * 7 // 8
    yield Row(about="the last id is the top", logits=noise(size, 0, {last: 15}), temperature=0)
    tied = noise(size, 1, {high: 15, higher: 15, last + 1: 30})
    yield Row(about="a tie between high ids", logits=tied, temperature=0)
    yield Row(about="a draw among the last ids", logits=noise(size, 2), uniform=0.997)
    tail = np.float32(17) * (np.arange(size) == 0)
    yield Row(about="a tail of equal, tiny masses", logits=tail, uniform=0.999)
    peaks = noise(size, 3, {7: 17, high: 18, higher: 17.5, last: 18.5})
    yield Row(about="top_k among high ids", logits=peaks, top_k=3, uniform=0.5)
    yield Row(about="top_p among high ids", logits=peaks, top_p=0.6, min_p=0.01, uniform=0.9)
    yield Row(about="a top_k of most ids", logits=noise(size, 4), top_k=higher, uniform=0.93)
    yield Row(
        about="a long history with high counts, and a long bias",
        logits=noise(size, 5, {last: 30, high: 90}),
        history=dict.fromkeys(range(3, last, 3), 1.0) | {last: 0, high: 70_001},
        penalties=(2, 0.5, 2**-11),
        bias=dict.fromkeys(range(1, last, 7), 0.25) | {higher: 12},
    )
    yield Row(about="a mask of high ids", logits=noise(size, 6), allowed=[high, higher, last])
    yield Row(
        about="a mask that bans the high ids", logits=peaks, allowed=range(high), temperature=0
    )


def many_wide_rows(size: int) -> list[Row]:
    """Rows that need no sort, and whose logits pass 2^23 values at the largest vocabulary."""
    kinds = [
        Row(about="a clear top", logits=noise(size, 0), temperature=0),
        Row(about="no filter", logits=noise(size, 1), uniform=0.9),
        Row(about="a mask and top_k", logits=noise(size, 2), allowed=range(5, size, 3), top_k=4),
    ]
    return [kinds[number % 3] for number in range(35)]


def crowd(size: int, count: int) -> list[Row]:
    """Rows of every case in turn. Their period is a prime, so that no tile repeats the last."""
    kinds = [
        row for case in ("greedy", "filters", "penalties", "masks") for row in CASES[case](size)
    ]
    return [kinds[number % 41] for number in range(count)]


CASES: Final[Mapping[str, Callable[[int], Iterator[Row]]]] = {
    "greedy": _greedy, "draws": _draws, "filters": _filters, "penalties": _penalties,
    "masks": _masks, "padding": _padding, "failures": _failures,
}  # fmt: skip


def describe(rows: Sequence[Any], number: int) -> str:
    """Name one row of a case, for a failure's report."""
    return f"row {number} of {len(rows)}: {rows[number]}"
