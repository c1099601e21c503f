"""Sets of token ids, in the layout of `TokenMasks.words`."""

from __future__ import annotations

import numpy as np

from fd_backends.contract import Ints


def words_for(size: int) -> int:
    return (size + 31) // 32


def of(ids: Ints, size: int) -> Ints:
    mask = np.zeros(words_for(size), np.int32)
    add(mask, ids)
    return mask


def add(mask: Ints, ids: Ints) -> None:
    np.bitwise_or.at(mask, ids >> 5, 1 << (ids & 31))


def clear(mask: Ints, ids: Ints) -> None:
    if len(ids):
        np.bitwise_and.at(mask, ids >> 5, ~(1 << (ids & 31)))
