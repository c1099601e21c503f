"""The definition of a narrow cache: how keys and values are rounded, stored and read back."""

from __future__ import annotations

from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import NDArray

from fd_backends.contract import AttentionOptions, Floats
from fd_backends.ops.cache_layout import vector_bytes, vector_widths


def narrowed(slots: Floats, options: AttentionOptions) -> NDArray[Any]:
    """Return some slots' keys and values as the cache stores them."""
    if options.kv_cache_dtype is None:
        return slots
    with np.errstate(over="ignore", invalid="ignore"):
        if options.kv_cache_dtype == "int8":
            vectors = np.split(slots, np.cumsum(vector_widths(options))[:-1], axis=-1)
            return np.concatenate([*map(_codes_and_scale, vectors)], axis=-1)
        rounded = slots.astype(options.kv_cache_dtype)
        rounded[np.isinf(rounded)] = np.nan
        return rounded


def widened(stored: NDArray[Any], options: AttentionOptions) -> Floats:
    """Return the numbers that some stored slots stand for."""
    if options.kv_cache_dtype != "int8":
        return stored.astype(np.float32, copy=False)
    vectors, start = [], 0
    for width in vector_widths(options):
        codes, scale = stored[..., start : start + width], stored[..., start + width :][..., :4]
        vectors.append(codes * scale.copy().view(np.float32))
        start += vector_bytes(width, "int8")
    return np.concatenate(vectors, axis=-1)


def _codes_and_scale(vectors: Floats) -> NDArray[np.int8]:
    """Each vector's codes, followed by the four bytes of its scale, and any padding."""
    width = vectors.shape[-1]
    peak = np.maximum(np.abs(vectors).max(axis=-1, keepdims=True), np.float32(1e-30))
    scale = np.where(np.isfinite(peak), peak / np.float32(127), np.float32(np.nan))
    stored = np.zeros((*vectors.shape[:-1], vector_bytes(width, "int8")), np.int8)
    stored[..., :width] = np.rint(vectors / scale)
    stored[..., width : width + 4] = np.ascontiguousarray(scale).view(np.int8)
    return stored
