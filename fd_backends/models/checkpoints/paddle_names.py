"""Where FastDeploy's "-Paddle" checkpoints of ERNIE keep the tensors that the layers declare.

Their names begin with `ernie.`, their linear weights are [in, out], and the projections that share
an input may be fused. Their config does not tell them from the others, so the names must.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Iterator
from typing import Final

from fd_backends.models.weights import Location, TensorSpec, WeightSpec

_PREFIX: Final = "ernie."
# Despite the name `up_gate_proj`, its gate comes first.
_FUSED_AS: Final = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj"),
    **dict.fromkeys(("gate_proj", "up_proj"), "up_gate_proj"),
}


def are_used(names: Collection[str]) -> bool:
    """Whether these are the tensor names of a Paddle checkpoint."""
    return any(name.startswith(_PREFIX) for name in names)


def relocate(weight: WeightSpec) -> WeightSpec:
    """The same weight, with the locations that it has in a Paddle checkpoint."""
    size = len(weight.tensors) // (weight.num_experts or 1)
    groups = (weight.tensors[at : at + size] for at in range(0, len(weight.tensors), size))
    transposed = weight.role in ("linear", "router", "experts")
    tensors = (tensor for group in groups for tensor in _relocated(group, transposed))
    return dataclasses.replace(weight, tensors=tuple(tensors))


def _renamed(name: str) -> str:
    return re.sub(r"^model\.", _PREFIX, name)


def _relocated(group: tuple[TensorSpec, ...], transposed: bool) -> Iterator[TensorSpec]:
    """The tensors of one product, each of which is stored by itself or fused with the others."""
    all_rows, first_row = sum(tensor.shape[0] for tensor in group), 0
    for tensor in group:
        module = _renamed(tensor.module)
        shape = tensor.shape[::-1] if transposed else tensor.shape
        stored_at = [Location(f"{module}.weight", shape, transposed=transposed)]
        bias_at = [dataclasses.replace(at, name=_renamed(at.name)) for at in tensor.bias_locations]
        parent, _, projection = module.rpartition(".")
        if fused := _FUSED_AS.get(projection):
            name, shape = f"{parent}.{fused}", (tensor.shape[1], all_rows)
            stored_at.insert(0, Location(f"{name}.weight", shape, None, first_row, True))
            bias_at.insert(0, Location(f"{name}.bias", (all_rows,), None, first_row))
        first_row += tensor.shape[0]
        yield dataclasses.replace(tensor, stored_at=tuple(stored_at), bias_at=tuple(bias_at))
