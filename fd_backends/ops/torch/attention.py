"""Paged attention in torch, as dense products over gathered keys and values."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from fd_backends.contract import AttentionOptions


def attend_densely(
    queries: Tensor, context: Tensor, positions: Tensor, options: AttentionOptions
) -> Tensor:
    """Attend one group's queries over its gathered keys and values.

    `queries` and the result are [B, Q, heads, head_dim], and `positions` is [B, Q]. `context` is
    [B, L, 2 * kv_heads, head_dim], with the key heads first.
    """
    keys, values = context.transpose(1, 2).chunk(2, dim=1)
    length = context.shape[1]
    columns = torch.arange(length, device=positions.device, dtype=torch.int32)
    distance = positions[:, None, :, None] - columns
    seen = (distance >= 0) & (distance < (options.sliding_window or length))
    attended = functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, attn_mask=seen, scale=options.scale, enable_gqa=True
    )
    return attended.transpose(1, 2)
