"""Finding out whose code stands behind an op, for conformance reports and the workbench."""

from __future__ import annotations

from fd_backends.contract import Ops
from fd_backends.kernels.op_table import OPS
from fd_backends.kernels.table import Declaration, kernels_of


def is_default(ops: Ops, name: str) -> bool:
    """Tell whether a call of the op goes straight to the default in `Ops`."""
    return getattr(getattr(ops, name), "__func__", None) is getattr(Ops, name)


def lacks(ops: Ops, name: str) -> bool:
    """Tell whether the op is one that only some models need, and nobody implements it."""
    return name in OPS and OPS[name].optional and is_default(ops, name)


def views_caches(ops: Ops) -> bool:
    """Tell whether `view_cache` knows the layout of what `allocate_cache` makes."""
    classes = type(ops).__mro__
    viewer, *makers = (
        next(place for place, kind in enumerate(classes) if name in vars(kind))
        for name in ("view_cache", "allocate_cache", "cache_block_bytes")
    )
    return (
        viewer <= min(makers)
        and not is_default(ops, "view_cache")
        and "allocate_cache" not in vars(ops)
    )


def class_behind(ops: Ops, name: str, *, skipping_kernels: bool = False) -> str:
    """Return the full name of the class whose code runs an op, or that declares its kernel in use.

    With `skipping_kernels`, it is the class that takes the calls outside every kernel's limits.
    """
    owners = [one.owner for one in kernels_of(ops).usage(name) if one.in_use]
    if owners and not skipping_kernels:
        return owners[-1]
    op = getattr(ops, name)
    if owners:
        methods = (vars(kind).get(name) for kind in type(ops).__mro__)
        op = next(method for method in methods if method and not isinstance(method, Declaration))
    owner = getattr(op, "__qualname__", type(op).__qualname__).removesuffix(f".{name}")
    return f"{op.__module__}.{owner}"
