"""Running the reference: whole, on a few rows of a long sequence, or with 16-bit roundings."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Final

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor

_OWN_ATTENTION: Final = "fd_backends_conformance"


def reference_logits(
    model: Any, tokens: Sequence[int], rows: Sequence[int], rounded_to: str | None
) -> NDArray[np.float64]:
    """The logits of some rows, or without any of all, from a transformers model in float64.

    In a model of one layer, no row depends on another row's attention. Only the wanted rows then
    attend, so the cost does not grow as the square of the length.
    """
    wanted = torch.tensor(rows or range(len(tokens)))
    sparse = bool(rows) and model.config.num_hidden_layers == 1
    extra: dict[str, Any] = {}

    def rounded(x: Any) -> Any:
        if rounded_to is None or not isinstance(x, Tensor):
            return x
        return x.to(getattr(torch, rounded_to)).to(x.dtype)

    with contextlib.ExitStack() as stack, torch.no_grad():
        if sparse or rounded_to:
            stack.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation(_OWN_ATTENTION)
            extra = {
                "attending": wanted if sparse else torch.arange(len(tokens)),
                "rounded": rounded,
            }
        for module in model.modules() if rounded_to else ():
            stack.enter_context(module.register_forward_hook(lambda _, __, out: rounded(out)))
        out = model(torch.tensor([tokens]), use_cache=False, logits_to_keep=wanted, **extra)
    return np.asarray(out.logits[0].numpy())


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    attending: Tensor,
    rounded: Callable[[Tensor], Tensor],
    scaling: float,
    sliding_window: int | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """transformers' eager attention, for the rows `attending`. Inputs are [1, heads, rows, dim]."""
    heads, length, dim = query.shape[1:]
    queries = rounded(query[0, :, attending]).reshape(key.shape[1], -1, dim)
    scores = rounded(queries @ rounded(key[0]).mT * scaling).view(heads, -1, length)
    back = attending[:, None] - torch.arange(length)
    scores.masked_fill_((back < 0) | (back >= (sliding_window or length)), -torch.inf)
    top = scores.amax(2, keepdim=True)
    weights = torch.exp(scores - top)
    total = weights.sum(2, keepdim=True)
    if s_aux is not None:  # The heads' sinks.
        total = total + torch.exp(s_aux[:, None, None] - top)
    mixed = rounded(weights).view(key.shape[1], -1, length) @ value[0]
    out = query.new_zeros(1, length, heads, dim := value.shape[3])
    out[0, attending] = (mixed.view(heads, -1, dim) / total).transpose(0, 1)
    return rounded(out), None


transformers.AttentionInterface.register(_OWN_ATTENTION, _attention)
