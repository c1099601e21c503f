"""Loading the weights that a model's layers declare: each rank's parts, joined as the ops want."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import Ops, Rank, Weight, WeightSource
from fd_backends.models.checkpoints.checkpoint import Checkpoint, wanted_by
from fd_backends.models.checkpoints.config import ModelConfig
from fd_backends.models.checkpoints.formats import ArrayTensors, DummyTensors, SafetensorsFiles
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.weights import WeightSpec


def open_checkpoint(
    config: ModelConfig, weights: Path | Mapping[str, NDArray[Any]] | None
) -> Checkpoint:
    """Open a folder or arrays, and check every name, shape and type. None gives dummy weights."""
    if weights is None:
        wanted = wanted_by(config.decoder.weights())
        shapes = {usual.name: usual.shape for usual, *_ in wanted.values()}
        return Checkpoint(DummyTensors(shapes, config.stored_dtype), wanted, {})
    stored = SafetensorsFiles(weights) if isinstance(weights, Path) else ArrayTensors(weights)
    wanted = wanted_by(config.family.relocate(config.decoder.weights(), stored.shapes))
    copies = {}
    if (embedding := config.decoder.embedding).tied_head:
        _, head = dataclasses.replace(embedding, tied_head=False).weights()
        [head] = config.family.relocate([head], stored.shapes)
        copies[f"{embedding.module}.weight"] = head.tensors[0].locations
    return Checkpoint(stored, wanted, copies, config.skipped_prefixes)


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
            source = _source(spec, checkpoint, rank)
            weights[spec.name] = getattr(ops, source.loader)(source)
            if on_progress:
                on_progress(len(weights), len(specs))
    except BaseException as error:
        weights.clear()  # The traceback would keep them on the device, in the cache's room.
        traceback.clear_frames(error.__traceback__)
        raise
    return weights


def move_weights(
    ops: Ops, decoder: Decoder, weights: Mapping[str, Weight], *, to_host: bool
) -> dict[str, Weight]:
    """Move loaded weights to the host or back, each with the op that knows its handle."""
    own = {spec.name for spec in decoder.weights() if spec.role in ("router", "experts")}
    return {
        name: (ops.move_expert_weight if name in own else ops.move_weight)(weight, to_host=to_host)
        for name, weight in weights.items()
    }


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
    rows, count = sum(len(part[0]) for _, part in parts), spec.num_experts
    is_whole = spec.tensors[0].shard_axis is None
    return WeightSource(
        name=spec.name,
        role=spec.role,
        shape=(*((count, rows // count) if count else (rows,)), *map(len, parts[0][1][1:])),
        format=common,
        chunks=chunks,
        bias=bias,
        shard=(0, 1) if is_whole else (rank.index, rank.size),
    )
