"""Sets of token ids, in the layout of `TokenMasks.words`."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fd_backends.contract import Bools, Ints


def words_for(size: int) -> int:
    """Return how many 32-bit words a mask over `size` ids takes."""
    return (size + 31) // 32


def of(ids: Ints, size: int) -> Ints:
    """Return a new mask that allows only these ids."""
    mask = np.zeros((1, words_for(size)), np.int32)
    add(mask, [0], ids)
    return mask.ravel()


def ids(mask: Ints) -> Ints:
    """Return the ids that one mask allows."""
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).astype(np.int32)


def allows(mask: Ints, id_: int) -> bool:
    """Return whether one mask allows an id."""
    return bool(mask.item(id_ >> 5) >> (id_ & 31) & 1)


def add(masks: Ints, rows: ArrayLike, ids: Ints) -> None:
    """Allow the ids in each of these rows."""
    np.bitwise_or.at(masks, (np.asarray(rows, np.intp)[:, None], ids >> 5), 1 << (ids & 31))


def clear(masks: Ints, rows: ArrayLike, ids: Ints) -> None:
    """Forbid the ids in each of these rows."""
    np.bitwise_and.at(masks, (np.asarray(rows, np.intp)[:, None], ids >> 5), ~(1 << (ids & 31)))


def take(masks: Ints, id_: int) -> Bools:
    """Forbid one id in every row, and return which rows had allowed it."""
    column, bit = masks[:, id_ >> 5].view(np.uint32), np.uint32(1 << (id_ & 31))
    allowed: Bools = column & bit != 0
    column &= ~bit
    return allowed


def cut(masks: Ints, size: int) -> Ints:
    """Return the masks over the first `size` ids alone.

    A grammar engine may have set bits past its vocabulary, and those are cleared.
    """
    kept = np.ascontiguousarray(masks[:, : words_for(size)])
    kept[:, -1].view(np.uint32)[:] &= np.uint32(0xFFFFFFFF >> (-size % 32))
    return kept
