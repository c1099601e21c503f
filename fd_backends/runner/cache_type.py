"""What `kv_cache_dtype="auto"` chooses. docs/performance.md has the measurements behind it."""

from __future__ import annotations

from collections.abc import Iterable

from fd_backends.contract import KvCacheDtype
from fd_backends.models import CacheSpec


def automatic_cache_type(
    rounded_bits: int | None,
    specs: Iterable[CacheSpec | None],
    *,
    dtype: str,
    overflows_float16: bool,
) -> KvCacheDtype | None:
    """Return the narrowest type whose error is small beside that of the model's products.

    `rounded_bits` is the least width of a weight whose activations are rounded. Without such a
    weight the cache stays exact, for which this returns None.
    """
    if rounded_bits is None:
        return None
    if rounded_bits <= 4 and not any(
        spec.uneven_keys or spec.latent_dim for spec in filter(None, specs)
    ):
        return "int8"
    if dtype != "float32":
        return None
    return "bfloat16" if overflows_float16 else "float16"
