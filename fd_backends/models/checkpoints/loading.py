"""Loading the weights that a model's layers declare: each rank's parts, joined as the ops want."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Ops, Rank, Weight, WeightSource
from fd_backends.models.checkpoints.config import ModelConfig
from fd_backends.models.checkpoints.formats import (
    ArrayCheckpoint,
    Checkpoint,
    DummyCheckpoint,
    SafetensorsCheckpoint,
)
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.weights import WeightSpec


def open_checkpoint(
    config: ModelConfig, weights: Path | Mapping[str, NDArray[Any]] | None
) -> Checkpoint:
    """Open a folder or arrays, and check every name, shape and type. None gives dummy weights."""
    expected = {}
    for weight in config.decoder.weights():
        for tensor in weight.tensors:
            expected[f"{tensor.module}.weight"] = tensor.shape
            if weight.bias:
                expected[f"{tensor.module}.bias"] = tensor.shape[:1]
    if weights is None:
        return DummyCheckpoint(expected, config.stored_dtype)
    embedding = config.decoder.embedding
    tied = {f"{embedding.head_module}.weight": f"{embedding.module}.weight"}
    if isinstance(weights, Path):
        return SafetensorsCheckpoint(weights, expected, tied)
    return ArrayCheckpoint(weights, expected, tied)


def load_weights(
    ops: Ops,
    decoder: Decoder,
    checkpoint: Checkpoint,
    rank: Rank,
    on_progress: Callable[[int, int], None] | None = None,
) -> dict[str, Weight]:
    """Load one rank's part of every weight, under names such as "layers.0.qkv"."""
    specs, weights = list(decoder.weights()), {}
    try:
        for spec in specs:
            weights[spec.name] = ops.load_weight(_source(spec, checkpoint, rank))
            if on_progress:
                on_progress(len(weights), len(specs))
    except BaseException as error:
        weights.clear()  # The traceback would keep them on the device, in the cache's room.
        traceback.clear_frames(error.__traceback__)
        raise
    return weights


def _source(spec: WeightSpec, checkpoint: Checkpoint, rank: Rank) -> WeightSource:
    formats = {checkpoint.format(f"{tensor.module}.weight") for tensor in spec.tensors}
    common = formats.pop() if len(formats) == 1 else "float32"
    parts = [(tensor.module, part) for tensor in spec.tensors for part in tensor.parts(rank)]

    def chunks() -> Iterator[NDArray[Any]]:
        for module, part in parts:
            for chunk in checkpoint.chunks(f"{module}.weight", part):
                yield chunk.astype(common, copy=False)

    bias = None
    if spec.bias and not (spec.is_summed and rank.index):  # Of a sum, one rank adds the bias.
        pieces = (
            p for module, part in parts for p in checkpoint.chunks(f"{module}.bias", part[:1])
        )
        bias = np.concatenate([piece.astype(np.float32) for piece in pieces])
    is_whole = spec.tensors[0].shard_axis is None
    return WeightSource(
        name=spec.name,
        role=spec.role,
        shape=(sum(len(part[0]) for _, part in parts), *map(len, parts[0][1][1:])),
        format=common,
        chunks=chunks,
        bias=bias,
        shard=(0, 1) if is_whole else (rank.index, rank.size),
    )
