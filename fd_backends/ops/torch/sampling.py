"""Sampling in torch, on the logits' device and for all rows at once."""

from __future__ import annotations

from functools import partial
from typing import Any, Final

import torch
from numpy.typing import NDArray
from torch import Tensor

from fd_backends.contract import (
    ALL_BANNED,
    NOT_FINITE,
    DrawSettings,
    LogitEdits,
    LogprobQuery,
    Scores,
)

_CHUNK: Final = 256  # Masses are summed in chunks and then over them, or float32 would drift.


def _upload(logits: Tensor, array: NDArray[Any]) -> Tensor:
    return torch.tensor(array, device=logits.device)


def edit_logits(logits: Tensor, edits: LogitEdits) -> Tensor:
    """Return a copy of the logits with the edits applied, as `Ops.edit_logits` does."""
    out, upload = logits.clone(), partial(_upload, logits)
    if (replaced := edits.replacements) is not None:
        out[upload(replaced.rows)] = upload(replaced.logits)
    if (penalties := edits.penalties) is not None:
        rows = penalties.history.row_indices()
        at = upload(rows), upload(penalties.history.ids)
        counts, repetition = upload(penalties.history.values), upload(penalties.repetition[rows])
        x = out[at]
        x = torch.where(x > 0, x / repetition, x * repetition)
        cost = upload(penalties.frequency[rows]) * counts + upload(penalties.presence[rows])
        out[at] = torch.where(counts > 0, x - cost, x)
    if (bias := edits.bias) is not None:
        out[upload(bias.row_indices()), upload(bias.ids)] += upload(bias.values)
    if (masks := edits.masks) is not None:
        masked, shifts = upload(masks.rows), torch.arange(32, device=out.device, dtype=torch.int32)
        allowed = (upload(masks.words)[:, :, None] >> shifts & 1).flatten(1)[:, : out.shape[1]]
        out[masked] = out[masked].masked_fill(allowed == 0, -torch.inf)
    return out


def _is_top(x: Tensor, top_values: Tensor, counts: Tensor) -> Tensor:
    """Which tokens are the top `counts` [R, 1] of their row. `topk` orders ties as it likes."""
    edge = top_values.gather(1, counts.long() - 1)
    above, tied = x > edge, x == edge
    return above | (
        tied & (tied.cumsum(1, dtype=torch.int32) <= counts - above.sum(1, keepdim=True))
    )


def _running_sum(weights: Tensor) -> Tensor:
    chunks: Tensor = (
        torch.nn.functional.pad(weights, (0, -weights.shape[1] % _CHUNK))
        .unflatten(1, (-1, _CHUNK))
        .cumsum(2)
    )
    before = torch.nn.functional.pad(chunks[:, :-1, -1].cumsum(1), (1, 0))
    return (chunks + before[:, :, None]).flatten(1)[:, : weights.shape[1]]


def _filter(x: Tensor, top: Tensor, settings: DrawSettings) -> Tensor:
    size = x.shape[1]
    if settings.min_p.any():
        x = x.masked_fill((x - top).exp() < _upload(x, settings.min_p)[:, None], -torch.inf)
    top_k = settings.top_k * (settings.top_k < size)
    if top_k.any():
        k = _upload(x, top_k)[:, None]
        kept = _is_top(x, x.topk(int(top_k.max())).values, k.clamp(min=1))
        x = x.masked_fill(~kept & (k > 0), -torch.inf)
    if (settings.top_p < 1).any():
        p, weights = _upload(x, settings.top_p)[:, None], (x - top).exp()
        total = weights.sum(1, keepdim=True)
        # Lighter tokens than this hold less than 1 - p together, so none of them is needed.
        needed = (
            ((weights >= ((1 - p) * total / size).clamp(max=1)) & (p < 1))
            .sum(1, keepdim=True)
            .clamp(min=1)
        )
        values = x.topk(int(needed.max())).values
        counts = (_running_sum((values - top).exp()) < p * total).sum(1, keepdim=True) + 1
        x = x.masked_fill(~_is_top(x, values, counts.minimum(needed)) & (p < 1), -torch.inf)
    return x


def draw(
    logits: Tensor, settings: DrawSettings, keep_processed: bool
) -> tuple[Tensor, Tensor | None]:
    """Filter each row of logits and draw its token, as `Ops.draw` does."""
    temperatures = _upload(logits, settings.temperatures)[:, None]
    greedy = temperatures == 0
    x = logits[:, : settings.vocab_limit] / temperatures.masked_fill(greedy, 1)
    top, ids = x.amax(1, keepdim=True), x.argmax(1, keepdim=True)
    every_id = torch.arange(x.shape[1], device=x.device, dtype=torch.int32)
    if settings.temperatures.any():
        x = _filter(x, top, settings)
        weights = (x - top).exp()
        mass, alive = _running_sum(weights), weights > 0
        passed = alive & (mass > _upload(x, settings.uniforms)[:, None] * mass[:, -1:])
        first = torch.where(passed, every_id, x.shape[1]).amin(1, keepdim=True)
        last_alive = torch.where(alive, every_id, 0).amax(1, keepdim=True)
        ids = torch.where(greedy, ids, first.minimum(last_alive))
    processed = None
    if keep_processed:
        x = x.masked_fill(greedy & (every_id != ids), -torch.inf)
        processed = torch.nn.functional.pad(x, (0, logits.shape[1] - x.shape[1]), value=-torch.inf)
    ids = torch.where(top.isfinite(), ids, torch.where(top == -torch.inf, ALL_BANNED, NOT_FINITE))
    return ids[:, 0].int(), processed


def _top_ids(x: Tensor, k: int) -> Tensor:
    every_id = torch.arange(x.shape[1], device=x.device, dtype=torch.int32)
    kept = _is_top(x, x.topk(k).values, torch.full((len(x), 1), k, device=x.device))
    by_id = torch.where(kept, every_id, x.shape[1] - 1).topk(k, largest=False).values.long()
    return by_id.gather(1, x.gather(1, by_id).argsort(dim=1, descending=True, stable=True))


def logprobs(logits: Tensor, ids: Tensor, query: LogprobQuery) -> Scores[Tensor]:
    """Score one given token in each row of logits, as `Ops.logprobs` does."""
    x = logits / _upload(logits, query.temperatures)[:, None]
    token = ids.clamp(min=0).long()[:, None]
    # torch's own log_softmax keeps a running sum, which drifts by 1e-5 over 152k ids.
    shifted, own = x - x.amax(1, keepdim=True), x.gather(1, token)
    log_softmax = shifted.sub_(shifted.exp().sum(1, keepdim=True).log())
    earlier = torch.arange(x.shape[1], device=x.device) < token
    top_ids = _top_ids(x, query.width) if query.width else token[:, :0]
    columns = torch.cat([token, top_ids], dim=1)
    values = torch.where(
        _upload(x, query.normalize)[:, None], log_softmax.gather(1, columns), x.gather(1, columns)
    )
    return Scores(
        logprobs=values[:, 0],
        ranks=1 + torch.where(earlier, x >= own, x > own).sum(1, dtype=torch.int32),
        top_ids=top_ids.int(),
        top_logprobs=values[:, 1:],
        entropy=torch.special.entr(log_softmax.exp()).sum(1)
        if query.entropy
        else torch.zeros_like(own[:, 0]),
    )
