"""Opening a model's checkpoint, and putting its weights on the device."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

from numpy.typing import NDArray

from fd_backends.contract import Ops, Weight
from fd_backends.models.checkpoints.checkpoint import Checkpoint, wanted_by
from fd_backends.models.checkpoints.config import ModelConfig
from fd_backends.models.checkpoints.formats import (
    ArrayTensors,
    DummyTensors,
    SafetensorsFiles,
    StoredTensors,
)
from fd_backends.models.checkpoints.quantized.formats import (
    QuantizedTensors,
    dummy_matrix,
    find_matrices,
)
from fd_backends.models.checkpoints.sources import AnyWeightSource
from fd_backends.models.weights import WeightSpec
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.tensor_files import TensorFiles

_MOVERS: Final = {
    "load_weight": "move_weight",
    "load_router": "move_expert_weight",
    "load_experts": "move_expert_weight",
    "load_parameter": "move_parameter",
    "load_quantized": "move_quantized_weight",
}


def open_checkpoint(
    config: ModelConfig, weights: Path | Mapping[str, NDArray[Any]] | None
) -> Checkpoint:
    """Open a folder or arrays, and check every name, shape and type. None gives dummy weights."""
    if weights is None:
        return _dummy_checkpoint(config)
    if isinstance(weights, Path):
        weights = TensorFiles(FolderVersion(weights))
    stored: StoredTensors
    stored = (
        SafetensorsFiles(weights) if isinstance(weights, TensorFiles) else ArrayTensors(weights)
    )
    wanted = wanted_by(config.family.relocate(config.decoder.weights(), stored.shapes))
    if config.quantized:
        names = {location.name for locations in wanted.values() for location in locations}
        matrices = find_matrices(stored, config.quantized, names, config.skipped_prefixes)
        stored = QuantizedTensors(stored, matrices)
    copies = {}
    if (embedding := config.decoder.embedding).tied_head:
        _, head = dataclasses.replace(embedding, tied_head=False).weights()
        [head] = config.family.relocate([head], stored.shapes)
        copies[f"{embedding.module}.weight"] = head.tensors[0].locations
    return Checkpoint(config.decoder, stored, wanted, copies, config.skipped_prefixes)


def _untransformed(weight: WeightSpec) -> WeightSpec:
    """Random values need no transform, so such a tensor is made as it is declared."""
    tensors = (
        dataclasses.replace(one, stored_at=(), bias_at=())
        if any(at.transform for at in (*one.stored_at, *one.bias_at))
        else one
        for one in weight.tensors
    )
    return dataclasses.replace(weight, tensors=tuple(tensors))


def _dummy_checkpoint(config: ModelConfig) -> Checkpoint:
    """If the config announces a quantized checkpoint, its layers' products get that format."""
    wanted = wanted_by(specs := [*map(_untransformed, config.decoder.weights())])
    shapes = {usual.name: usual.shape for usual, *_ in wanted.values()}
    stored: StoredTensors = DummyTensors(shapes, config.stored_dtype)
    if config.quantized:
        products = (s for s in specs if s.role in ("linear", "experts") and not s.is_head)
        names = (tensor.locations[0].name for spec in products for tensor in spec.tensors)
        usual = config.quantized.usual
        stored = QuantizedTensors(stored, {n: dummy_matrix(n, shapes[n], usual) for n in names})
    return Checkpoint(config.decoder, stored, wanted, {})


@dataclass(frozen=True, slots=True)
class LoadedWeights:
    """The handles of a model's weights, under names such as "layers.0.qkv"."""

    handles: Mapping[str, Weight] = dataclasses.field(default_factory=dict)
    loaders: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The op that made each."""

    @property
    def quantized(self) -> frozenset[str]:
        """The names of those that are for the quantized ops."""
        return frozenset(name for name, op in self.loaders.items() if op == "load_quantized")

    def moved(self, ops: Ops, *, to_host: bool) -> LoadedWeights:
        """Move them to the host or back, each with the op that knows its handle."""
        handles = {
            name: getattr(ops, _MOVERS[self.loaders[name]])(handle, to_host=to_host)
            for name, handle in self.handles.items()
        }
        return LoadedWeights(handles, self.loaders)


def load_weights(
    ops: Ops,
    sources: Sequence[AnyWeightSource],
    on_progress: Callable[[int, int], None] | None = None,
) -> LoadedWeights:
    """Put each weight on the device."""
    handles = {}
    try:
        for source in sources:
            handles[source.name] = getattr(ops, source.loader)(source)
            if on_progress:
                on_progress(len(handles), len(sources))
    except BaseException as error:
        handles.clear()  # The traceback would keep them on the device, in the cache's room.
        traceback.clear_frames(error.__traceback__)
        raise
    return LoadedWeights(handles, {source.name: source.loader for source in sources})
