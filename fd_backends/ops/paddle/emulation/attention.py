"""The arithmetic of the attention kernels for one sequence, rounded where their sources round."""

from __future__ import annotations

from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from fd_backends.ops.paddle.emulation.tensors import rounded

_SCORES_AT_ONCE: Final = 1 << 22
_THREADS_PER_BLOCK: Final = 256
_THREADS_PER_KEY: Final = 4
_VECTOR: Final = 8  # The 16-bit values in one load of a thread.


def as_flash(
    queries: NDArray[Any], keys: NDArray[Any], values: NDArray[Any], scale: float, offset: int
) -> NDArray[Any]:
    """Attend as FlashAttention 2's `flash_fwd_kernel.h` does, on arrays [rows, heads, dim].

    Query q sees the keys up to q + offset. Scores and sums are float32, but the weights are rounded
    to the inputs' type before they multiply the values.
    """
    (count, heads, dim), kv_heads = queries.shape, keys.shape[1]
    wide: Any = np.float64 if queries.dtype == np.float64 else np.float32
    grouped = queries.astype(wide).reshape(count, kv_heads, -1, dim).transpose(1, 2, 0, 3)
    keys, values = (part.astype(wide, copy=False).swapaxes(0, 1) for part in (keys, values))
    out, run = np.empty_like(grouped), max(1, _SCORES_AT_ONCE // (heads * keys.shape[1]))
    for start in range(0, count, run):
        rows = grouped[:, :, start : start + run]
        seen = min(keys.shape[1], start + run + offset)
        by_all = min(max(0, start + offset), seen)  # Every row sees so many keys.
        hidden = ~np.tri(rows.shape[2], seen - by_all, start + offset - by_all, bool)
        with np.errstate(invalid="ignore"):
            # The heads of a group count as more rows, which makes one large product.
            scores = rows.reshape(kv_heads, -1, dim) @ keys[:, :seen].swapaxes(1, 2)
            scores *= wide(scale)
            by_head = scores.reshape(*rows.shape[:3], seen)
            np.copyto(by_head[..., by_all:], -np.inf, where=hidden)
            scores -= scores.max(2, keepdims=True)
            weights = np.exp(scores, out=scores)
            sums = (
                rounded(weights, queries.dtype) @ values[:, :seen] / weights.sum(2, keepdims=True)
            )
            out[:, :, start : start + run] = sums.reshape(rows.shape)
    return out.transpose(2, 0, 1, 3).reshape(queries.shape)


def as_block_attention(
    query: NDArray[Any], keys: NDArray[Any], values: NDArray[Any]
) -> NDArray[Any]:
    """Attend for one query [heads, dim] as `block_attention_kernel` does, in `block_attn.h`.

    The last key is the row's own. Scores are summed mostly in the inputs' type, and each thread's
    sum of values is rounded to it when the threads' sums are added.
    """
    if (dtype := query.dtype).itemsize > 2:
        return as_flash(query[None], keys, values, query.shape[1] ** -0.5, len(keys))[0]  # type: ignore[no-any-return]
    (length, kv_heads, dim), threads = keys.shape, _THREADS_PER_BLOCK * _VECTOR // keys.shape[2]
    grouped, keys = query.astype(np.float32).reshape(kv_heads, -1, dim), keys.astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        earlier = _earlier_scores(grouped, keys[:-1, :, None], dtype)
        scores = np.concatenate([earlier, _own_score(grouped, keys[-1:, :, None], dtype)])
        weights = np.exp(scores - scores.max(0))
        weights /= weights.sum(0) + np.float32(1e-6)
        # Thread t sums the positions t, t + threads and so on.
        padding = ((0, -length % threads), (0, 0), (0, 0))
        weights, values = (
            np.pad(one, padding).reshape(-1, threads, *one.shape[1:])
            for one in (weights, values.astype(np.float32))
        )
        sums = weights.transpose(1, 2, 3, 0) @ values.transpose(1, 2, 0, 3)
        while len(sums) > 1:
            lower, upper = np.split(sums, 2)
            sums = lower + rounded(upper, dtype)
    return np.asarray(sums.reshape(query.shape))


def _earlier_scores(query: NDArray[Any], keys: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`qk_dot_` of `mmha_util.cu.h`: each lane is a chain of multiply-adds in 16 bits."""
    scale = np.array(query.shape[-1] ** -0.5, np.float32)
    scaled = rounded(query * (scale if dtype == np.float16 else rounded(scale, dtype)), dtype)
    lanes = _THREADS_PER_KEY * _VECTOR
    sums = np.zeros(1, np.float32)
    for first in range(0, query.shape[-1], lanes):
        own = slice(first, first + lanes)
        sums = rounded(scaled[..., own] * keys[..., own] + sums, dtype)
    return _sum_of_vectors(sums, _VECTOR, dtype)


def _own_score(query: NDArray[Any], key: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`dot` of `mmha_util.cu.h`, over vectors of 2 or 4 values. The scale comes last."""
    dim = query.shape[-1]
    score = _sum_of_vectors(rounded(query * key, dtype), max(2, dim // 32), dtype)
    return np.asarray(score * np.float32(dim**-0.5))


def _sum_of_vectors(lanes: NDArray[Any], size: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    """`sum` of `mmha_util.cu.h`. In float16, it adds a vector's pairs before it widens them."""
    if dtype != np.float16:
        return np.asarray(lanes.sum(-1))
    pairs = lanes.reshape(*lanes.shape[:-1], -1, size // 2, 2)
    total = pairs[..., 0, :]
    for pair in range(1, size // 2):
        total = rounded(total + pairs[..., pair, :], dtype)
    return np.asarray(total.sum((-2, -1)))
