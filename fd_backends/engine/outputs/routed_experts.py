"""Keeping the experts that tokens were sent to, for a trainer that must route them alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import ExpertLayers, Ints, InvalidRequestError

_MAX_IDS: Final = 1 << 27  # Each takes a byte, or two with over 256 experts.


def check_volume(layers: ExpertLayers, positions: int) -> None:
    """Refuse a request whose samples together have too many positions to report the experts of."""
    if (count := positions * len(layers.is_sparse) * layers.top_k) > _MAX_IDS:
        raise InvalidRequestError(
            "return_routed_experts",
            f"could return {count:,} ids, and the limit is {_MAX_IDS:,}; "
            "ask for fewer samples, prompts or max_tokens",
        )


def _id_type(layers: ExpertLayers) -> np.dtype[Any]:
    return np.min_scalar_type(layers.num_experts - 1)


class CachedRoutes:
    """The expert ids behind each slot of the KV cache, in host memory.

    Every step records them, whether or not a request asks. So a prefix from the cache comes with
    the routing that made its keys and values, and asking for it changes no step.
    """

    def __init__(self, layers: ExpertLayers, num_blocks: int, block_size: int) -> None:
        width = sum(layers.is_sparse) * layers.top_k
        # The pages of blocks that are never used cost nothing.
        self._ids = np.zeros((num_blocks, block_size, width), _id_type(layers))

    def write(self, slots: Ints, ids: Ints) -> None:
        """Record a step's rows, except those whose slot is -1, which write no keys either."""
        written = slots >= 0
        self._ids.reshape(-1, ids.shape[1])[slots[written]] = ids[written]

    def read(self, blocks: Sequence[int], positions: int) -> NDArray[Any]:
        """Return the ids of the first positions of a sequence that has these blocks."""
        return self._ids.take(blocks, axis=0).reshape(-1, self._ids.shape[2])[:positions]


class SequenceRoutes:
    """One sample's expert ids so far. A position that is computed again keeps its first ids."""

    def __init__(self, layers: ExpertLayers) -> None:
        self.length = 0
        """How many positions have their ids."""
        self._layers = layers
        self._parts: list[NDArray[Any]] = []

    def extend(self, start: int, ids: NDArray[Any]) -> None:
        """Take the ids of consecutive positions from `start` on, as far as they are new."""
        if start <= self.length < start + len(ids):
            self._parts.append(
                ids[self.length - start :].astype(_id_type(self._layers), copy=False)
            )
            self.length = start + len(ids)

    def clear(self) -> None:
        """Forget all positions."""
        self.length, self._parts = 0, []

    def take(self, positions: int) -> NDArray[Any]:
        """Return up to so many positions as [positions, layers, top_k], and forget them."""
        layers, count = self._layers, sum(self._layers.is_sparse)
        none = np.empty((0, count * layers.top_k), _id_type(layers))
        out = np.concatenate([none, *self._parts])[:positions].reshape(-1, count, layers.top_k)
        if count < len(layers.is_sparse):
            sparse_before = np.cumsum(layers.is_sparse)[~np.array(layers.is_sparse)]
            out = np.insert(out, sparse_before, 0, axis=1)  # Zeros for each dense layer.
        self.clear()
        return out
