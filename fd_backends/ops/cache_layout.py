"""How the portable ops lay out one token's keys and values."""

from __future__ import annotations

from fd_backends.contract import CacheShape


def slot_shape(shape: CacheShape) -> tuple[int, int]:
    """Return the shape of one slot: the key heads, and then the value heads.

    A latent cache has one row for each head instead, which holds its key and then its value. The
    whole row is what a query is multiplied with.
    """
    if shape.latent_dim:
        return shape.num_kv_heads, shape.head_dim + shape.latent_dim
    return 2 * shape.num_kv_heads, shape.head_dim
