"""The arithmetic of a merge: W + scale * B @ A for each adapted module, as PEFT defines it."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Floats, ModelError
from fd_backends.engine.lora.adapter import LoraAdapter
from fd_backends.engine.lora.base import BaseCheckpoint
from fd_backends.engine.lora.config import LoraSettings
from fd_backends.support.checkpoint_files import some_names
from fd_backends.support.host_tensors import Arrays

_HEAD: Final = "lm_head"
_EMBEDDING: Final = "model.embed_tokens"
_OUTSIDE_LAYERS: Final = (_EMBEDDING, "model.norm", _HEAD)


def brings_its_base(adapter: LoraAdapter) -> bool:
    """Whether it holds the frozen weights too, as a PEFT model's whole `state_dict` does."""
    linear = (module for module in adapter._modules if module not in (_HEAD, _EMBEDDING))
    return any(f"{module}.weight" in adapter._whole for module in linear)


def merged_tensors(
    adapter: LoraAdapter, base: BaseCheckpoint | None, dtype: str
) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield every tensor of the merged model, one at a time. Raises `ModelError`.

    A sum is taken in float32, and rounded once to `dtype`, the type that the engine computes in.
    """
    whole, modules, settings = adapter._whole, adapter._modules, adapter._settings
    if brings_its_base(adapter):
        stored = {}
    elif base is None:
        raise ModelError(
            "an adapter is merged into the checkpoint that the weights came from, and these came "
            "from no folder; update the base from one, or send the PEFT model's whole state_dict"
        )
    else:
        stored = base.names()
    names = dict.fromkeys([*stored, *whole])
    _check_places(adapter, names, is_tied=bool(stored) and f"{_HEAD}.weight" not in stored)
    _check_complete(adapter, names, base.num_layers() if base and stored else math.inf)
    for name in names:
        tensor = whole[name] if name in whole else BaseCheckpoint.read(stored[name])
        module, _, kind = name.rpartition(".")
        parts = modules.get(module, {})
        if parts and kind == "weight":
            tensor = _merged_weight(module, tensor, parts, settings).astype(dtype, copy=False)
        elif kind == "bias" and "B.bias" in parts:
            _check_shape(module, "B.bias", parts, tensor.shape)
            added = settings.scale_of(module) * parts["B.bias"].astype(np.float32)
            tensor = (tensor.astype(np.float32) + added).astype(dtype, copy=False)
        yield name, tensor


def _check_places(adapter: LoraAdapter, names: Collection[str], *, is_tied: bool) -> None:
    modules, settings = adapter._modules, adapter._settings
    ends = [one for one in (_HEAD, _EMBEDDING) if one in modules or settings.trains_whole(one)]
    # Where both ends are given whole, the runner checks that they are still equal.
    stays_tied = len(ends) == 2 or settings.keeps_tie
    if is_tied and ends and (not stays_tied or modules.keys() & ends):
        raise ModelError(
            f"the adapter changes {' and '.join(ends)}, but in this model the head and the "
            "embedding are one tensor; merge it with PEFT, and load that as an untied model"
        )
    needed = [f"{module}.weight" for module in modules]
    needed += [f"{module}.bias" for module, parts in modules.items() if "B.bias" in parts]
    if missing := [name for name in needed if name not in names]:
        raise ModelError(f"the adapter changes weights that the model lacks: {some_names(missing)}")


def _check_complete(adapter: LoraAdapter, names: Collection[str], num_layers: float) -> None:
    """A piece that was lost on its way must not pass for a module that was never adapted."""
    settings, missing = adapter._settings, []
    adapts_experts = any(".experts." in module for module in adapter._modules)
    for name in names:
        module, _, kind = name.rpartition(".")
        found = re.match(r"model\.layers\.(\d+)\.", name)
        layer = int(found[1]) if found else None
        is_in_model = module in _OUTSIDE_LAYERS if layer is None else layer < num_layers
        if kind != "weight" or not is_in_model or (".experts." in name and not adapts_experts):
            continue
        if settings.adapts(module, layer) and module not in adapter._modules:
            missing.append(module)
        elif settings.trains_whole(module) and name not in adapter._whole:
            missing += [] if module == _HEAD and settings.keeps_tie else [module]
    if missing:
        raise ModelError(
            f"the adapter's config names {some_names(missing)}, whose tensors it lacks"
        )


def _merged_weight(
    module: str, weight: NDArray[Any], parts: Arrays, settings: LoraSettings
) -> Floats:
    is_embedding = any(part.startswith("embedding_") for part in parts)
    needed = ["embedding_A", "embedding_B"] if is_embedding else ["A", "B"]
    if weight.ndim != 2 or (is_embedding and settings.is_dora):
        raise ModelError(f"the adapter's tensors for {module} are of a kind that cannot be merged")
    needed += ["magnitude_vector"] * settings.is_dora
    if wrong := (parts.keys() - {"B.bias"}) ^ {*needed}:
        part = min(wrong)
        problem = "has no use for" if part in parts else "lacks"
        raise ModelError(f"the adapter {problem} the tensor {module}.lora_{part}")
    outputs, inputs = weight.shape[::-1] if is_embedding else weight.shape
    rank = settings.rank_of(module)
    for part, shape in zip(needed, [(rank, inputs), (outputs, rank), (outputs,)], strict=False):
        _check_shape(module, part, parts, shape)
    down, up = (parts[part].astype(np.float32) for part in needed[:2])
    merged: Floats = down.T @ up.T if is_embedding else up @ down
    merged *= settings.scale_of(module)
    merged += weight.astype(np.float32, copy=False)
    if settings.is_dora:  # Each row keeps its direction, and gets the length that was learned.
        lengths = parts["magnitude_vector"].astype(np.float32)
        merged *= (lengths / np.linalg.norm(merged, axis=1))[:, None]
    return merged


def _check_shape(module: str, part: str, parts: Arrays, shape: tuple[int, ...]) -> None:
    if parts[part].shape != shape:
        raise ModelError(
            f"the adapter's tensor {module}.lora_{part} has the shape {list(parts[part].shape)}, "
            f"but the model and the adapter's config imply {list(shape)}"
        )
