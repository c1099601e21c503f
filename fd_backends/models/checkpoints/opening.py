"""Opening a model's checkpoint: a folder, a GGUF file, a trainer's arrays, or dummy weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from fd_backends.models.checkpoints.checkpoint import Checkpoint, Wanted, wanted_by
from fd_backends.models.checkpoints.config import ModelConfig
from fd_backends.models.checkpoints.formats import (
    ArrayTensors,
    DummyTensors,
    SafetensorsFiles,
    StoredTensors,
)
from fd_backends.models.checkpoints.gguf.tensors import GgufTensors
from fd_backends.models.checkpoints.quantized.formats import (
    QuantizedTensors,
    dummy_matrix,
    find_matrices,
)
from fd_backends.models.weights import WeightSpec
from fd_backends.support.checkpoint_files import is_gguf
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.gguf.file import GgufFile
from fd_backends.support.multimodal import PLAIN_PREFIX, text_name, text_prefix, with_prefix
from fd_backends.support.tensor_files import TensorFiles


def open_checkpoint(
    config: ModelConfig, weights: Path | Mapping[str, NDArray[Any]] | None
) -> Checkpoint:
    """Open files or arrays, and check every name, shape and type. None gives dummy weights."""
    if weights is None:
        return _dummy_checkpoint(config)
    if isinstance(weights, Path) and is_gguf(weights):
        return _gguf_checkpoint(config, GgufFile(FolderVersion(weights)))
    if isinstance(weights, Path):
        weights = TensorFiles(FolderVersion(weights))
    stored: StoredTensors
    stored = (
        SafetensorsFiles(weights) if isinstance(weights, TensorFiles) else ArrayTensors(weights)
    )
    wanted, skipped = _locate(config, config.decoder.weights(), stored), _skipped(config, stored)
    if config.quantized:
        names = {location.name for locations in wanted.values() for location in locations}
        matrices = find_matrices(stored, config.quantized, names, skipped)
        stored = QuantizedTensors(stored, matrices)
    copies = {}
    if (embedding := config.decoder.embedding).tied_head:
        _, head = dataclasses.replace(embedding, tied_head=False).weights()
        copies[f"{embedding.module}.weight"], *_ = _locate(config, [head], stored).values()
    return Checkpoint(config.decoder, stored, wanted, copies, skipped)


def _gguf_checkpoint(config: ModelConfig, file: GgufFile) -> Checkpoint:
    """The file offers each tensor at the first of the places where a checkpoint may keep it."""
    wanted = {name: places[:1] for name, places in wanted_by(config.decoder.weights()).items()}
    tensors = GgufTensors(file, {at.name: at.shape for (at,) in wanted.values()})
    tensors.require_nothing_left(len(config.decoder.layers), config.skipped_prefixes)
    return Checkpoint(config.decoder, QuantizedTensors(tensors, tensors.matrices), wanted, {})


def _locate(config: ModelConfig, weights: Iterable[WeightSpec], stored: StoredTensors) -> Wanted:
    """Where some weights may be stored. A multimodal checkpoint gives their names a prefix."""
    family = config.family
    prefix = text_prefix(stored.shapes) if family.towers else PLAIN_PREFIX
    if prefix == PLAIN_PREFIX:
        return wanted_by(family.relocate(weights, stored.shapes))
    wanted = wanted_by(family.relocate(weights, {*map(text_name, stored.shapes)}))
    return {
        name: tuple(dataclasses.replace(at, name=with_prefix(at.name, prefix)) for at in places)
        for name, places in wanted.items()
    }


def _skipped(config: ModelConfig, stored: StoredTensors) -> tuple[str, ...]:
    """How the stored names begin that are not the text model's."""
    prefix = text_prefix(stored.shapes)
    towers = (f"{owner}{tower}." for tower in config.family.towers for owner in ("", PLAIN_PREFIX))
    return (*(with_prefix(one, prefix) for one in config.skipped_prefixes), *towers)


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
        roles = ("experts",) if config.quantized.only_experts else ("linear", "experts")
        products = (spec for spec in specs if spec.role in roles and not spec.is_head)
        names = (tensor.locations[0].name for spec in products for tensor in spec.tensors)
        usual = config.quantized.usual
        stored = QuantizedTensors(stored, {n: dummy_matrix(n, shapes[n], usual) for n in names})
    return Checkpoint(config.decoder, stored, wanted, {})
