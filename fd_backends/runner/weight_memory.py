"""Estimates the memory of a model's weights and steps, and refuses weights that cannot fit."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Final

from fd_backends.contract import ModelError, ModelSpec, Ops, QuantizedSource
from fd_backends.kernels.implementations import is_default
from fd_backends.models import Decoder, WeightSpec
from fd_backends.models.checkpoints.sources import AnyWeightSource
from fd_backends.runner.states import slot_bytes

_VALUE_BYTES: Final = {"float32": 4, "float16": 2, "bfloat16": 2}


def weight_bytes(ops: Ops, dtype: str, sources: Iterable[AnyWeightSource]) -> int:
    """Return the least memory that some weights will take, on ops that compute in `dtype`."""
    total = 0
    for source in sources:
        if isinstance(source, QuantizedSource):
            if not is_default(ops, "load_quantized"):
                total += source.num_bytes
                continue
            source = source.dequantized()
        size = ops.weight_value_bytes or min(
            _VALUE_BYTES[source.format], _VALUE_BYTES.get(dtype, 2)
        )
        total += size * math.prod(source.shape)
    return total


def working_bytes(ops: Ops, decoder: Decoder, spec: ModelSpec) -> int:
    """Estimate the largest step's memory: a few float32 copies of its widest tensors and logits.

    A row that goes to K experts counts K times, and the portable ops also gather up to two copies
    of one projection of a layer's experts. With recurrent layers, they make four copies of each
    sequence's state in one layer, and keep two spare slots.
    """
    weights = [weight for weight in decoder.weights() if weight.name.startswith("layers.")]
    hidden, top_k = decoder.embedding.hidden_size, getattr(decoder.expert_layers, "top_k", 1)

    def row_floats(weight: WeightSpec) -> int:
        outputs = sum(tensor.shape[0] for tensor in weight.tensors)
        if weight.role == "experts":
            return 4 * top_k * (outputs // weight.num_experts + hidden)
        return 2 * outputs

    experts = (weight.tensors for weight in weights if weight.role == "experts")
    gathered = 2 * max((sum(math.prod(one.shape) for one in all_) for all_ in experts), default=0)
    states = decoder.state_specs(1)
    copied = 4 * spec.max_num_seqs * max(slot_bytes([one]) for one in states)
    state_bytes = copied + 2 * slot_bytes(states) if ops.weight_value_bytes else 0
    logit_bytes = max(
        4 * spec.max_sampled_rows * decoder.embedding.vocab_size, ops.logits_slice_bytes
    )
    return (
        4 * spec.max_num_batched_tokens * (max(map(row_floats, weights)) + 8 * hidden)
        + gathered * (ops.weight_value_bytes or 0)
        + state_bytes
        + 8 * logit_bytes
    )


def require_room(ops: Ops, needed: int, ranks: int, advice: str) -> None:
    """Raise `ModelError`, with both sizes, unless each rank has room for `needed` more bytes."""
    free = ops.free_memory()
    if free.shared_with_host:  # All ranks draw on the same memory.
        needed, whose = needed * ranks, f" over {ranks} ranks"
    else:
        whose = f" on each of {ranks} ranks"
    if needed > free.num_bytes:
        ops.release_memory()  # A framework may be keeping memory that nothing uses.
        free = ops.free_memory()
    if needed > free.num_bytes:
        raise ModelError(
            f"the weights need {_size(needed)}{whose if ranks > 1 else ''}, but only "
            f"{_size(free.num_bytes)} of the {'host' if free.shared_with_host else 'device'}'s "
            f"memory is free; {advice}"
        )


def _size(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.2f} GiB ({num_bytes:,} bytes)"
