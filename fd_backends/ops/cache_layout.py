"""How the portable ops lay out one token's keys and values."""

from __future__ import annotations

from fd_backends.contract import AttentionOptions, CacheShape, KvCacheDtype


def slot_shape(shape: CacheShape) -> tuple[int, int]:
    """Return the shape of one slot: the key heads, and then the value heads.

    A latent cache has one row for each head instead, which holds its key and then its value. The
    whole row is what a query is multiplied with.
    """
    if shape.latent_dim:
        return shape.num_kv_heads, shape.head_dim + shape.latent_dim
    return 2 * shape.num_kv_heads, shape.head_dim


def vector_widths(sizes: CacheShape | AttentionOptions) -> list[int]:
    """Return the widths of what one row of a slot holds: a key or a value, or both if latent."""
    return [sizes.head_dim, sizes.latent_dim] if sizes.latent_dim else [sizes.head_dim]


def vector_bytes(width: int, dtype: KvCacheDtype) -> int:
    """Return the memory of one head's key or value in a narrow cache.

    In int8 a scale has four bytes for every 256 codes, of which it uses the first. A head of 512
    then takes just twice the room of one of 256, so that Gemma 4's layers can share their caches.
    """
    return width + 4 * -(-width // 256) if dtype == "int8" else 2 * width


def stored_slot_shape(shape: CacheShape) -> tuple[int, int]:
    """Return `slot_shape` in items of the cache's own type, which in int8 hold the scales too."""
    heads, width = slot_shape(shape)
    if shape.kv_cache_dtype == "int8":
        width = sum(vector_bytes(one, "int8") for one in vector_widths(shape))
    return heads, width
