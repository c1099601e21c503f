"""Refuses weights that cannot fit in memory, before any of them is read."""

from __future__ import annotations

import math
from typing import Final

from fd_backends.contract import ModelError, Ops, Rank
from fd_backends.models import Decoder
from fd_backends.models.checkpoints.formats import Checkpoint

_VALUE_BYTES: Final = {"float32": 4, "float16": 2, "bfloat16": 2}


def weight_bytes(
    ops: Ops, dtype: str, decoder: Decoder, checkpoint: Checkpoint | None, rank: Rank
) -> int:
    """Return the least memory that one rank's weights will take, when it computes in `dtype`.

    Without a checkpoint, the weights are taken to be stored in 16 bits.
    """
    total = 0
    for weight in decoder.weights():
        for tensor in weight.tensors:
            stored = checkpoint.format(f"{tensor.module}.weight") if checkpoint else "bfloat16"
            size = ops.weight_value_bytes or min(_VALUE_BYTES[stored], _VALUE_BYTES.get(dtype, 2))
            total += size * sum(math.prod(map(len, part)) for part in tensor.parts(rank))
    return total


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
