"""Paged attention in torch, as dense products over gathered keys and values."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from fd_backends.contract import AttentionOptions


def split_qkv(qkv: Tensor, options: AttentionOptions) -> list[Tensor]:
    """Return each row's query heads, and its keys and values in the layout of a slot.

    In latent attention, each query head has its latent query behind it.
    """
    heads, kv_heads = options.num_heads, options.num_kv_heads
    if not options.latent_dim:
        return [*qkv.unflatten(1, (-1, options.head_dim)).tensor_split([heads], dim=1)]
    queries, keys, values, latent = qkv.split_with_sizes(options.qkv_widths, dim=1)
    return [
        torch.cat([part.unflatten(1, (count, -1)) for part in parts], dim=2)
        for parts, count in (((queries, latent), heads), ((keys, values), kv_heads))
    ]


def attend_densely(
    queries: Tensor, context: Tensor, positions: Tensor, options: AttentionOptions
) -> Tensor:
    """Attend one group's queries over its gathered keys and values.

    `queries` and the result are [B, Q, heads, width], and `positions` is [B, Q]. `context` holds
    the slots of [B, L] positions.
    """
    keys = context.transpose(1, 2)
    keys, values = (keys, keys[..., options.head_dim :]) if options.latent_dim else keys.chunk(2, 1)
    length = context.shape[1]
    columns = torch.arange(length, device=positions.device, dtype=torch.int32)
    distance = positions[:, None, :, None] - columns
    seen = (distance >= 0) & (distance < (options.sliding_window or length))
    if options.soft_cap is not None or options.sinks is not None or options.latent_dim:
        return _attend_stepwise(queries, keys, values, seen, options)
    attended = functional.scaled_dot_product_attention(
        queries.transpose(1, 2), keys, values, attn_mask=seen, scale=options.scale, enable_gqa=True
    )
    return attended.transpose(1, 2)


def _attend_stepwise(
    queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, options: AttentionOptions
) -> Tensor:
    """torch's fused attention has neither a cap nor sinks, so this works out the scores itself.

    The query heads that share a key head count as more rows, so that no key is copied for them.
    That suits latent attention too, where all heads share one.
    """
    (batch, count, heads, dim), (_, kv_heads, length, _) = queries.shape, keys.shape
    wide = torch.promote_types(queries.dtype, torch.float32)
    grouped = queries.transpose(1, 2).reshape(batch, kv_heads, -1, dim)
    scores = (grouped.to(wide) @ keys.to(wide).mT).view(batch, heads, count, length)
    scores.mul_(options.scale)
    if (cap := options.soft_cap) is not None:
        scores.div_(cap).tanh_().mul_(cap)
    scores.masked_fill_(~seen, -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.values.to(wide).view(heads, 1, 1).expand(batch, -1, count, -1)
        scores = torch.cat([scores, sinks], dim=3)
    weights = scores.softmax(3)[..., :length].reshape(batch, kv_heads, -1, length)
    return (weights @ values.to(wide)).view(batch, heads, count, -1).transpose(1, 2)
