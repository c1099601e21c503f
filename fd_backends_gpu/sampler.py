"""Launching the sampling kernels.

Each op packs its inputs into one copy to the device, and never waits for it. Grammar masks that
already lie in pinned memory get a copy of their own, straight from there.
"""

from __future__ import annotations

from typing import Any, Final

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from fd_backends.contract import DrawSettings, LogitEdits, LogprobQuery, Scores
from fd_backends_gpu.device import TritonDevice
from fd_backends_gpu.kernels import edits as edit_kernels
from fd_backends_gpu.kernels import sampling, selection

_BLOCK: Final = 4096
_WARPS: Final = 16
_SPARSE_BLOCK: Final = 256


def _block(size: int) -> int:
    return _BLOCK if size > 1024 else 256


def _grid(rows: int, size: int) -> tuple[int, int]:
    return rows, -(-size // _block(size))


def _scratch(logits: Tensor, *, needed: bool) -> tuple[Tensor, int]:
    """Room for the keys of whole rows, though few are written unless the logits are flat."""
    rows, blocks = _grid(*logits.shape)
    width = blocks * _block(logits.shape[1])
    return logits.new_empty((rows, width) if needed else 1, dtype=torch.int64), width * needed


def _row_options(size: int) -> dict[str, int]:
    return {"BLOCK": _block(size), "num_warps": _WARPS if size > 1024 else 2}


def edit_logits(device: TritonDevice, logits: Tensor, edits: LogitEdits) -> Tensor:
    """Launch the kernels that edit the logits, for `Ops.edit_logits`."""
    (rows, size), masks = logits.shape, edits.masks
    groups: dict[str, list[NDArray[Any]]] = {}
    if replaced := edits.replacements:
        groups["replacements"] = [replaced.rows, replaced.logits]
    if penalties := edits.penalties:
        settings = np.stack([penalties.repetition, penalties.presence, penalties.frequency], 1)
        history = penalties.history
        groups["penalties"] = [history.offsets, history.ids, history.values, settings]
    if bias := edits.bias:
        groups["bias"] = [bias.offsets, bias.ids, bias.values]
    out = logits.clone() if groups or not masks else logits
    words = device.upload_directly(masks.words) if masks else None
    if masks:
        places = np.full(rows, -1, np.int32)
        places[masks.rows] = np.arange(len(masks.rows))
        groups["masks"] = [places, masks.words] if words is None else [places]
    uploaded = iter(device.upload([array for group in groups.values() for array in group]))
    for name, group in groups.items():
        tensors = [next(uploaded) for _ in group]
        if name == "replacements":
            out[tensors[0]] = tensors[1]
        elif name == "masks":
            source, out = out, torch.empty_like(out) if out is logits else out
            arguments = [source, *[*tensors, words][:2], out, size, _block(size)]
            device.launch(edit_kernels.apply_masks, _grid(rows, size), *arguments)
        else:
            entries = [*tensors, None][:4]
            device.launch(edit_kernels.edit_sparse, (rows,), out, *entries, size, _SPARSE_BLOCK)
    return out


def compile_sparse_edits(device: TritonDevice, size: int) -> None:
    """Compile the edits for a bias and for penalties, over a vocabulary of this size."""
    ints, floats = device.upload([np.zeros(1, np.int32), np.zeros(1, np.float32)])
    for penalties in (None, floats):
        arguments = floats, ints, ints, floats, penalties, size, _SPARSE_BLOCK
        device.compile(edit_kernels.edit_sparse, *arguments)


def draw(
    device: TritonDevice, logits: Tensor, settings: DrawSettings, keep_processed: bool
) -> tuple[Tensor, Tensor | None]:
    """Launch the kernels that draw each row's token, for `Ops.draw`."""
    (rows, size), limit = logits.shape, min(settings.vocab_limit, logits.shape[1])
    top_k = settings.top_k * (settings.top_k < limit)
    columns = [settings.temperatures, settings.min_p, settings.top_p, settings.uniforms]
    floats, top_ks = device.upload([np.stack(columns, 1), top_k])
    scratch, width = _scratch(logits, needed=bool(top_k.any() or (settings.top_p < 1).any()))
    drawn = logits.new_empty(rows, dtype=torch.int32)
    floors = logits.new_empty((rows, 2), dtype=torch.int64)
    device.launch(
        sampling.draw,
        (rows,),
        *(logits, floats, top_ks, scratch, drawn, floors, size, limit, width),
        CHUNKS=max(32, triton.next_power_of_2(_grid(rows, size)[1])),
        **_row_options(size),
    )
    if not keep_processed:
        return drawn, None
    out = torch.empty_like(logits)
    arguments = logits, floats, floors, out, size, limit
    device.launch(sampling.processed, _grid(rows, size), *arguments, BLOCK=_block(size))
    return drawn, out


def logprobs(
    device: TritonDevice, logits: Tensor, ids: Tensor, query: LogprobQuery
) -> Scores[Tensor]:
    """Launch the kernels that score one given token in each row, for `Ops.logprobs`."""
    (rows, size), width = logits.shape, query.width
    asked = device.upload([query.temperatures, query.normalize.astype(np.int32), query.top_k])
    scratch, scratch_width = _scratch(logits, needed=width > 0)
    scores = Scores(
        logprobs=logits.new_zeros(rows),
        ranks=ids.new_zeros(rows),
        top_ids=ids.new_empty((rows, width)),
        top_logprobs=logits.new_empty((rows, width)),
        entropy=logits.new_zeros(rows),
    )
    shifts = logits.new_empty((rows, 2))
    keys = scratch.new_full((rows, max(width, 1)), selection.LOWEST_KEY.value)
    device.launch(
        sampling.score,
        (rows,),
        *(logits, ids, *asked, scratch, scores.logprobs, scores.ranks, scores.entropy),
        *(shifts, keys, size, scratch_width, width),
        **_row_options(size),
    )
    if width:
        del scratch
        arguments = keys.sort(descending=True).values, shifts, scores.top_ids, scores.top_logprobs
        device.launch(sampling.split_keys, (rows, -(-width // 256)), *arguments, width, 256)
    return scores
