"""Which layers share a block table, and which share the memory of a cache.

Layers with different windows need different block tables. So that none of them has memory set aside
that another could use, all tables draw on one range of block ids. The layers are cut into groups
of about equal size, and the n-th layers of all groups share one `LayerCache`, in which they never
hold the same block. With five windowed layers for each full one, that makes six groups.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from fd_backends.contract import CacheGroup, CacheShape, ModelError
from fd_backends.models import CacheSpec

_T = TypeVar("_T")


class PlanSpec(NamedTuple):
    """What one attention plan is made for, in each step."""

    group: int
    shape: CacheShape


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheGrouping:
    """A model's cache groups, and where each layer finds its cache and its attention plan."""

    groups: tuple[CacheGroup, ...]
    caches: tuple[CacheShape, ...]
    """The `LayerCache`s to allocate. Each block id has room in all of them."""
    plans: tuple[PlanSpec, ...]
    cache_of_layer: tuple[int | None, ...]
    plan_of_layer: tuple[int | None, ...]


def by_layer(items: Sequence[_T], index_of_layer: Sequence[int | None]) -> list[_T | None]:
    """Give each layer its cache or its plan, and None to one that keeps nothing."""
    return [None if index is None else items[index] for index in index_of_layer]


def group_layers(
    specs: Sequence[CacheSpec | None],
    *,
    block_size: int,
    max_model_len: int,
    max_groups: int,
    block_bytes: Callable[[CacheShape], int],
) -> CacheGrouping:
    """Choose the grouping that takes least memory, and of equal ones that with fewest groups.

    Groups of unequal size leave room unused, which short sequences pay for, and one group for all
    keeps what windows no longer need, which long ones pay for. Both count alike.
    """
    shapes = {
        layer: CacheShape(
            block_size=block_size, num_kv_heads=spec.num_kv_heads, head_dim=spec.head_dim
        )
        for layer, spec in enumerate(specs)
        if spec
    }
    if not shapes:
        raise ModelError("no layer of this model keeps keys and values")
    sizes = {shape: block_bytes(shape) for shape in dict.fromkeys(shapes.values())}
    by_window: dict[int, list[int]] = {}
    for layer in sorted(shapes, key=lambda layer: sizes[shapes[layer]]):
        spec = specs[layer]
        window = min((spec and spec.sliding_window) or max_model_len, max_model_len)
        by_window.setdefault(window, []).append(layer)

    def grouping(groups: list[tuple[int, list[int]]]) -> CacheGrouping:
        return _place(groups, shapes, len(specs), max_model_len)

    def memory(one: CacheGrouping) -> tuple[int, int]:
        block = sum(sizes[shape] for shape in one.caches)
        longest = block * sum(group.sliding_window or max_model_len for group in one.groups)
        return block * len(one.groups) * longest, len(one.groups)

    candidates = [grouping([(max(by_window), [*shapes])])]
    for size in range(1, len(shapes)) if len(by_window) > 1 else ():
        if len(groups := _cut(by_window, size)) <= max_groups:
            candidates.append(grouping(groups))
    return min(candidates, key=memory)


def _cut(by_window: Mapping[int, list[int]], size: int) -> list[tuple[int, list[int]]]:
    """Deal each window's layers out to groups of at most `size`, the widest window first."""
    groups = []
    for window, layers in sorted(by_window.items(), reverse=True):
        count = -(-len(layers) // size)
        groups += [(window, layers[first::count]) for first in range(count)]
    return groups


def _place(
    groups: list[tuple[int, list[int]]],
    shapes: Mapping[int, CacheShape],
    num_layers: int,
    max_model_len: int,
) -> CacheGrouping:
    """Let the n-th layer with some shape in each group share a cache with those of the others."""
    caches: dict[tuple[CacheShape, int], int] = {}
    plans: dict[PlanSpec, int] = {}
    cache_of: dict[int, int] = {}
    plan_of: dict[int, int] = {}
    for group, (_, layers) in enumerate(groups):
        placed = Counter[CacheShape]()
        for layer in layers:
            shape = shapes[layer]
            cache_of[layer] = caches.setdefault((shape, placed[shape]), len(caches))
            plan_of[layer] = plans.setdefault(PlanSpec(group, shape), len(plans))
            placed[shape] += 1
    return CacheGrouping(
        groups=tuple(
            CacheGroup(sliding_window=window if window < max_model_len else None)
            for window, _ in groups
        ),
        caches=tuple(shape for shape, _ in caches),
        plans=tuple(plans),
        cache_of_layer=tuple(map(cache_of.get, range(num_layers))),
        plan_of_layer=tuple(map(plan_of.get, range(num_layers))),
    )
