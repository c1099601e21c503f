"""Where weights come from: an update, and the description that `Ops` loads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract.arrays import Floats

WeightRole = Literal[
    "linear", "embedding", "tied_embedding", "norm", "router", "experts", "parameter", "constant"
]


@dataclass(frozen=True, kw_only=True, slots=True)
class WeightSource:
    """Describes one weight of a checkpoint to the `Ops` that load it, and reads it on demand."""

    name: str
    role: WeightRole
    """Which ops will get the handle. "linear" is [out, in], for `linear` or `logits`. "embedding"
    is [V, hidden], for `embed`; "tied_embedding" is for `logits` too. "norm" is a vector.
    `load_weight` gets only those: "router" goes to `load_router`, "experts" to `load_experts`, and
    "parameter" to `load_parameter`. No op gets a "constant": its layer has the float32 array."""
    shape: tuple[int, ...]
    format: str
    """How it is stored: "float32", "float16" or "bfloat16" (`ml_dtypes.bfloat16` in NumPy)."""
    chunks: Callable[[], Iterator[NDArray[Any]]]
    """Reads it in order, in contiguous pieces of whole rows, a few megabytes each. A stack, as of
    experts, is read as one matrix [E * out, in], and no piece holds rows of two of its matrices."""
    bias: Floats | None = None
    """[out], for a linear weight that has one. For a router, its correction bias. For experts it is
    [E, out], and only with `ExpertOptions.expert_bias`."""
    shard: tuple[int, int] = (0, 1)
    """Which part of the model's weight this is, of how many. The other fields describe the part."""

    @property
    def loader(self) -> str:
        """The name of the op that loads it."""
        has_own = self.role in ("router", "experts", "parameter")
        return f"load_{self.role}" if has_own else "load_weight"

    def read(self) -> NDArray[Any]:
        """Return the whole weight as a new array, in its stored format."""
        return np.concatenate(list(self.chunks())).reshape(self.shape)


@dataclass(frozen=True, kw_only=True, slots=True)
class WeightUpdate:
    """New values for all of a loaded model's weights."""

    weights: Path | Mapping[str, NDArray[Any]]
    """A folder of safetensors, a GGUF file, or arrays under a checkpoint's names. Keep no
    reference to them.

    The folder is the engine's own copy. The arrays may be read from the user's files as they are
    asked for, which raises `ModelError` if a file has changed since the engine checked it."""
    config: Mapping[str, Any] | None = None
    """The folder's `config.json`, if it has one. Refuse one that describes another model."""
