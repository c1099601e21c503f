"""Matching PEFT's names, which are those of a model in memory, with a checkpoint's."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

HEAD: Final = "lm_head.weight"
EMBEDDING: Final = "model.embed_tokens.weight"

_RENAMED: Final = (
    (".block_sparse_moe.", ".mlp."),
    (".mlp.input_linear.weight", ".mlp.experts.gate_up_proj"),
    (".mlp.output_linear.weight", ".mlp.experts.down_proj"),
    (".mlp.router.layer.", ".mlp.router."),
    (".mlp.moe_statics.", ".mlp.gate.moe_statics."),
)
_ONE_EXPERT: Final = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_HALVES: Final = {"gate_proj": 0, "w1": 0, "up_proj": 1, "w3": 1}


class Place(NamedTuple):
    """Where a checkpoint's tensor lies in the model in memory, whose experts are fused."""

    parameter: str
    expert: int | None = None
    half: int | None = None
    """Which half of that expert's rows it is: 0 for its gate, and 1 for its up projection."""

    def within(self, fused: NDArray[Any]) -> NDArray[Any]:
        """Its rows of an array that has the parameter's experts and rows."""
        rows: NDArray[Any] = fused if self.expert is None else fused[self.expert]
        return rows if self.half is None else np.array_split(rows, 2)[self.half]


def common_name(name: str) -> str:
    """One spelling for a tensor that transformers renames when it loads a checkpoint."""
    for stored, loaded in _RENAMED:
        name = name.replace(stored, loaded)
    return name


def place_of(name: str) -> Place:
    """Find a checkpoint's tensor in the model in memory."""
    if not (found := _ONE_EXPERT.fullmatch(name := common_name(name))):
        return Place(name)
    half = _HALVES.get(found[3])
    return Place(f"{found[1]}.{'down' if half is None else 'gate_up'}_proj", int(found[2]), half)


def is_in_model(name: str, options: Mapping[str, Any]) -> bool:
    """Whether the model in memory has a stored tensor. `options` are its config's.

    It lacks further layers, and the keys and values of a layer that reads another's cache.
    """
    if (layer := layer_of(name)) is None:
        return name in (EMBEDDING, HEAD, "model.norm.weight")
    count = options.get("num_hidden_layers") or math.inf
    if re.search(r"\.self_attn\.[kv]_", name):
        count -= options.get("num_kv_shared_layers") or 0
    return layer < count


def layer_of(name: str) -> int | None:
    """The number of the layer that a tensor lies in, if it lies in one."""
    found = re.match(r"model\.layers\.(\d+)\.", name)
    return int(found[1]) if found else None
