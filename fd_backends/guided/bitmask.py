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
    """For a few ids. It runs for every guided token, where NumPy's calls would cost the most."""
    for id_ in ids.tolist():
        if (word := mask.item(id_ >> 5)) >> (id_ & 31) & 1:
            mask.view(np.uint32)[id_ >> 5] = word & 0xFFFFFFFF ^ 1 << (id_ & 31)
