"""Short ways to write the contract's sampling types."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from conformance_tests.kit.scripts.script import ints
from fd_backends.contract import DrawSettings, LogprobQuery, Penalties, SparseRows, TokenMasks


def _column(value: ArrayLike, rows: int, dtype: Any = np.float32) -> NDArray[Any]:
    return np.array(np.broadcast_to(value, rows), dtype)


def draw_settings(
    rows: int,
    vocab_limit: int,
    *,
    temperature: ArrayLike = 0,
    min_p: ArrayLike = 0,
    top_k: ArrayLike = 0,
    top_p: ArrayLike = 1,
    uniform: ArrayLike = 0.5,
) -> DrawSettings:
    """Build `DrawSettings` from values that are given once for all rows, or by row."""
    return DrawSettings(
        vocab_limit=vocab_limit,
        temperatures=_column(temperature, rows),
        min_p=_column(min_p, rows),
        top_k=_column(top_k, rows, np.int32),
        top_p=_column(top_p, rows),
        uniforms=_column(uniform, rows),
    )


def query(
    rows: int,
    *,
    top_k: ArrayLike = 3,
    temperature: ArrayLike = 1,
    normalize: ArrayLike = True,
    entropy: bool = True,
) -> LogprobQuery:
    """Build a `LogprobQuery` from values that are given once for all rows, or by row."""
    return LogprobQuery(
        temperatures=_column(temperature, rows),
        normalize=_column(normalize, rows, bool),
        top_k=_column(top_k, rows, np.int32),
        entropy=entropy,
    )


def sparse(rows: Sequence[Mapping[int, float]]) -> SparseRows:
    """Build `SparseRows` from a dict of values by token id for each row."""
    return SparseRows.from_rows(
        [(ints([*row]), np.array([*row.values()], np.float32)) for row in rows]
    )


def presence(history: Sequence[Mapping[int, float]], penalty: float) -> Penalties:
    """Build `Penalties` that apply only a presence penalty."""
    rows = len(history)
    return Penalties(
        history=sparse(history),
        repetition=_column(1, rows),
        presence=_column(penalty, rows),
        frequency=_column(0, rows),
    )


def masks(allowed: Mapping[int, Collection[int]], vocab_size: int) -> TokenMasks:
    """Build `TokenMasks` from the allowed ids of each masked row."""
    bits = np.zeros((len(allowed), -(-vocab_size // 32) * 32), bool)
    for row, ids in zip(bits, allowed.values(), strict=True):
        row[[*ids]] = True
    return TokenMasks(
        rows=ints([*allowed]), words=np.packbits(bits, axis=1, bitorder="little").view(np.int32)
    )


def arrays_in(value: Any, path: str) -> Iterator[tuple[str, NDArray[Any]]]:
    """Every array inside one of the contract's values, by its path."""
    if isinstance(value, np.ndarray):
        yield path, value
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from arrays_in(getattr(value, field.name), f"{path}.{field.name}")
    elif isinstance(value, tuple):
        for name, item in zip(getattr(value, "_fields", range(len(value))), value, strict=True):
            yield from arrays_in(item, f"{path}.{name}")
