"""Describing each weight that the layers declare to the ops: one rank's parts, joined."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import (
    GGUF_TYPES,
    ModelError,
    QuantizedFormat,
    QuantizedRows,
    QuantizedSource,
    Rank,
    WeightSource,
)
from fd_backends.models.checkpoints.checkpoint import Checkpoint, Part, row_slices
from fd_backends.models.checkpoints.quantized.base import QuantizedMatrix
from fd_backends.models.checkpoints.quantized.columns import plan_columns
from fd_backends.models.checkpoints.quantized.modes import Rounding
from fd_backends.models.layers.decoder import Decoder
from fd_backends.models.weights import TensorSpec, WeightSpec, piece_name

logger = logging.getLogger(__name__)

AnyWeightSource: TypeAlias = WeightSource | QuantizedSource


def describe_weights(
    decoder: Decoder,
    checkpoint: Checkpoint,
    rank: Rank,
    rounding: Rounding | None = None,
    *,
    in_pieces: bool = False,
) -> list[AnyWeightSource]:
    """Describe one rank's part of every weight. Only biases and column orders are read yet.

    With `in_pieces`, a product whose modules differ in type becomes one weight for each type.
    """
    sources: dict[str, AnyWeightSource] = {}
    mixed = []

    def matrix_of(spec: WeightSpec, tensor: TensorSpec) -> QuantizedMatrix | None:
        if rounding:
            return rounding.matrix(checkpoint, spec, tensor)
        return checkpoint.matrix(tensor.module)

    specs = decoder.weights()
    for spec in (p for one in specs for p in _pieces(one, matrix_of)) if in_pieces else specs:
        sources[spec.name] = plain = _plain_source(spec, checkpoint, rank)
        if not spec.quantizable:
            continue
        parts = [(matrix_of(spec, t), part) for t in spec.tensors for part in t.parts(rank)]
        if quantized := _quantized_source(plain, parts):
            is_down = spec.role == "experts" and spec.is_summed
            sources[spec.name] = dataclasses.replace(quantized, is_down=is_down)
        elif any(matrix for matrix, _ in parts):
            mixed.append(spec.name)
    mixed += keep_experts_alike(sources)
    if mixed and rank.index == 0:
        logger.warning(
            "%d weights, such as %s, are dequantized and take more memory: each joins modules that "
            "the checkpoint quantizes in different ways",
            len(mixed),
            mixed[0],
        )
    return [*sources.values()]


def _pieces(
    spec: WeightSpec, matrix_of: Callable[[WeightSpec, TensorSpec], QuantizedMatrix | None]
) -> Iterator[WeightSpec]:
    def format_of(tensor: TensorSpec) -> QuantizedFormat | None:
        matrix = matrix_of(spec, tensor)
        return matrix.format if matrix else None

    if not spec.divisible:
        yield spec
        return
    for number, (_, tensors) in enumerate(itertools.groupby(spec.tensors, format_of)):
        yield dataclasses.replace(spec, name=piece_name(spec.name, number), tensors=(*tensors,))


def keep_experts_alike(sources: dict[str, AnyWeightSource]) -> list[str]:
    """One op takes both of a layer's projections. Dequantize one if the other is plain."""
    experts = {name: one for name, one in sources.items() if one.role == "experts"}
    plain = {n.rpartition(".")[0] for n, one in experts.items() if isinstance(one, WeightSource)}
    changed = {
        name: one.dequantized()
        for name, one in experts.items()
        if isinstance(one, QuantizedSource) and name.rpartition(".")[0] in plain
    }
    sources |= changed
    return [*changed]


def _plain_source(spec: WeightSpec, checkpoint: Checkpoint, rank: Rank) -> WeightSource:
    formats = {checkpoint.format(f"{tensor.module}.weight") for tensor in spec.tensors}
    common = formats.pop() if len(formats) == 1 else "float32"
    parts = [(tensor.module, part) for tensor in spec.tensors for part in tensor.parts(rank)]

    def chunks() -> Iterator[NDArray[Any]]:
        for module, part in parts:
            for own in _each_head(part, spec.head_rows) if spec.head_rows else [part]:
                for chunk in checkpoint.chunks(f"{module}.weight", own):
                    yield chunk.astype(common, copy=False)

    bias = None
    if spec.bias and not (spec.is_summed and rank.index):  # Of a sum, one rank adds the bias.
        pieces = (
            p for module, part in parts for p in checkpoint.chunks(f"{module}.bias", part[:1])
        )
        bias = np.concatenate([piece.astype(np.float32) for piece in pieces])
        bias = bias.reshape(spec.num_experts, -1) if spec.num_experts else bias
    rows = sum(len(part[0]) for _, part in parts)
    count = rows // spec.head_rows if spec.head_rows else spec.num_experts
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


def _each_head(part: Part, rows: int) -> Iterator[Part]:
    return ((range(first, first + rows), *part[1:]) for first in part[0][::rows])


def _quantized_source(
    plain: WeightSource, candidates: list[tuple[QuantizedMatrix | None, Part]]
) -> QuantizedSource | None:
    """Join the parts of some quantized matrices, or return None if they do not go together."""
    parts = [(matrix, part) for matrix, part in candidates if matrix]
    if any(matrix.format.is_gguf for matrix, _ in parts):
        is_alike = len(parts) == len(candidates) and len({one.format for one, _ in parts}) == 1
        return _gguf_source(plain, parts) if is_alike else None
    formats = {dataclasses.replace(matrix.format, group_size=0) for matrix, _ in parts}
    if len(parts) < len(candidates) or len(formats) > 1:
        return None
    inputs = slice(parts[0][1][1].start, parts[0][1][1].stop)
    plans = plan_columns([matrix.groups()[inputs] for matrix, _ in parts])
    each = len(parts) // (plain.shape[0] if plain.role == "experts" else 1)  # Parts of one product.
    if any(not np.array_equal(p.places, plans[n - n % each].places) for n, p in enumerate(plans)):
        return None

    def chunks() -> Iterator[QuantizedRows]:
        for (matrix, part), plan in zip(parts, plans, strict=True):
            for rows in row_slices(part[0], matrix.shape[1]):
                stored = matrix.read(rows)
                if not np.isfinite(stored.scales).all():
                    raise ModelError(f"the weight {plain.name} holds NaN or infinity")
                yield plan.arrange(stored._replace(codes=stored.codes[:, inputs]))

    places = None
    if not all(plan.is_in_order for plan in plans[::each]):
        places = np.stack([plan.places for plan in plans[::each]])
    role: Any = plain.role
    return QuantizedSource(
        name=plain.name,
        role=role,
        shape=plain.shape,
        format=dataclasses.replace(formats.pop(), group_size=plans[0].group_size),
        num_groups=len(plans[0].groups),
        chunks=chunks,
        places=places if places is None or role == "experts" else places[0],
        bias=plain.bias,
        shard=plain.shard,
    )


def _gguf_source(plain: WeightSource, parts: list[tuple[QuantizedMatrix, Part]]) -> QuantizedSource:
    """GGUF's groups cannot be cut, so a rank takes each that holds any of its inputs."""
    first, (_, inputs) = parts[0]
    format, kind = first.format, GGUF_TYPES[first.format.codes]
    columns = (np.arange(first.shape[1]) if first.columns is None else first.columns)[inputs]
    groups, own_groups = np.unique(columns // kind.size, return_inverse=True)
    places = (own_groups * kind.size + columns % kind.size).astype(np.int32)

    def chunks() -> Iterator[QuantizedRows]:
        for matrix, part in parts:
            for chunk in map(matrix.read, row_slices(part[0], matrix.shape[1])):
                if len(groups) < chunk.scales.shape[1]:
                    stored = kind.groups(chunk.codes).take(groups.astype(np.intp), axis=1)
                    chunk = QuantizedRows.of_gguf(stored.reshape(len(stored), -1), format.codes)
                yield chunk

    role: Any = plain.role
    is_in_order = (places == np.arange(len(places))).all()
    return QuantizedSource(
        name=plain.name,
        role=role,
        shape=plain.shape,
        format=format,
        num_groups=len(groups),
        chunks=chunks,
        places=None if is_in_order else np.tile(places, (*plain.shape[:-2], 1)),
        bias=plain.bias,
        shard=plain.shard,
    )
