"""`Constants`: small tensors that many steps share, each uploaded once."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from numpy.typing import NDArray

from fd_backends.contract import Tensor
from fd_backends.contract.ops import Upload


class Constants:
    """Keeps tensors on the device for good, so a captured graph may read them.

    A capture cannot upload, but the eager pass before it has asked for the same ones.
    """

    def __init__(self, upload: Upload) -> None:
        self._upload = upload
        self._tensors: dict[Hashable, Tensor] = {}

    def get(self, key: Hashable, make: Callable[[], NDArray[Any]]) -> Tensor:
        """Return the tensor of this key. The first time, `make` gives its values."""
        if key not in self._tensors:
            [self._tensors[key]] = self._upload([make()])
        return self._tensors[key]
