"""Which layers share a block table, and which share the memory of a cache.

Layers with different windows need different block tables. So that none of them has memory set aside
that another could use, all tables draw on one range of block ids. The layers are cut into groups
of about equal size, and the n-th layers of all groups share one `LayerCache`, in which they never
hold the same block. With five windowed layers for each full one, that makes six groups.

Layers whose heads differ share memory through `Ops.view_cache`. Gemma 4's full layers keep half as
much of a token as its windowed ones, so two of them fit into the room of one windowed layer.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from fd_backends.contract import (
    BatchLayout,
    CacheGroup,
    CacheShape,
    KvCacheDtype,
    LayerCache,
    ModelError,
    Ops,
)
from fd_backends.models import CacheSpec

_T = TypeVar("_T")


class PlanSpec(NamedTuple):
    """What one attention plan is made for, in each step."""

    group: int
    shape: CacheShape
    parts: int = 1
    """In a view, how many of its blocks lie in each of the group's."""
    part: int = 0
    """Which of those the plan's layers use."""

    def layout(self, layouts: Sequence[BatchLayout]) -> BatchLayout:
        """Return its group's layout, in the block ids of its own caches."""
        layout, size = layouts[self.group], self.shape.block_size
        if self.parts == 1:
            return layout
        blocks, offsets = np.divmod(layout.slot_mapping, size)
        slots = (blocks * self.parts + self.part) * size + offsets
        return dataclasses.replace(
            layout,
            slot_mapping=np.where(layout.slot_mapping < 0, layout.slot_mapping, slots),
            block_tables=layout.block_tables * self.parts + self.part,
        )


class _Room(NamedTuple):
    """The cache in which a layer's blocks lie, and how many such layers fit into it."""

    shape: CacheShape
    parts: int


class _View(NamedTuple):
    """A cache as one shape of layer sees it."""

    cache: int
    shape: CacheShape
    parts: int


@dataclass(frozen=True, kw_only=True, slots=True)
class CacheGrouping:
    """A model's cache groups, and where each layer finds its cache and its attention plan."""

    groups: tuple[CacheGroup, ...]
    caches: tuple[CacheShape, ...]
    """The `LayerCache`s to allocate. Each block id has room in all of them."""
    plans: tuple[PlanSpec, ...]
    view_of_layer: tuple[_View | None, ...]
    plan_of_layer: tuple[int | None, ...]

    def allocate(self, ops: Ops, num_blocks: int) -> list[LayerCache]:
        """Make the caches, and return that of each layer, or None if it keeps nothing."""
        caches = [ops.allocate_cache(shape, num_blocks) for shape in self.caches]
        seen = {
            view: caches[view.cache]
            if view.shape == self.caches[view.cache]
            else ops.view_cache(caches[view.cache], view.shape, num_blocks * view.parts)
            for view in dict.fromkeys(filter(None, self.view_of_layer))
        }
        return [seen[view] if view else None for view in self.view_of_layer]


def by_layer(items: Sequence[_T], index_of_layer: Sequence[int | None]) -> list[_T | None]:
    """Give each layer its plan, and None to one that keeps nothing."""
    return [None if index is None else items[index] for index in index_of_layer]


def group_layers(
    specs: Sequence[CacheSpec | None],
    *,
    block_size: int,
    max_model_len: int,
    max_groups: int,
    block_bytes: Callable[[CacheShape], int],
    has_views: bool = False,
    dtype: KvCacheDtype | None = None,
) -> CacheGrouping:
    """Choose the grouping that takes least memory, and of equal ones that with fewest plans.

    Groups of unequal size leave room unused, which short sequences pay for, and one group for all
    keeps what windows no longer need, which long ones pay for. Both count alike.
    """
    owners = [specs.index(spec) if spec and spec.shared_as else n for n, spec in enumerate(specs)]
    own = {layer: spec for layer, spec in enumerate(specs) if spec and owners[layer] == layer}
    if not own:
        raise ModelError("no layer of this model keeps keys and values")
    shapes = {layer: spec.shape(block_size, dtype) for layer, spec in own.items()}
    sizes = {shape: block_bytes(shape) for shape in dict.fromkeys(shapes.values())}
    by_window: dict[int, list[int]] = {}
    for layer in sorted(shapes, key=lambda layer: sizes[shapes[layer]]):
        window = min(own[layer].sliding_window or max_model_len, max_model_len)
        by_window.setdefault(window, []).append(layer)

    def memory(one: CacheGrouping) -> tuple[int, int]:
        block = sum(sizes[shape] for shape in one.caches)
        longest = block * sum(group.sliding_window or max_model_len for group in one.groups)
        return block * len(one.groups) * longest, len(one.plans)

    apart = {layer: _Room(shape, 1) for layer, shape in shapes.items()}
    cuts = [([(max(by_window), [*shapes])], apart)]
    for rooms in [apart, _shared_rooms(shapes, sizes)] if has_views else [apart]:
        for size in range(1, len(shapes)) if len(by_window) > 1 else ():
            if len(groups := _cut(by_window, size, rooms)) <= max_groups:
                cuts.append((groups, rooms))
    return min((_place(*cut, shapes, owners, max_model_len) for cut in cuts), key=memory)


def _shared_rooms(
    shapes: Mapping[int, CacheShape], sizes: Mapping[CacheShape, int]
) -> dict[int, _Room]:
    """Put each layer into a cache of the largest shape, if its blocks fill that one's evenly."""
    largest, rooms = max(sizes, key=sizes.__getitem__), {}
    for layer, shape in shapes.items():
        parts, rest = divmod(sizes[largest], sizes[shape])
        fits = not (rest or shape.latent_dim or largest.latent_dim)
        rooms[layer] = _Room(largest, parts) if fits else _Room(shape, 1)
    return rooms


def _cut(
    by_window: Mapping[int, list[int]], size: int, rooms: Mapping[int, _Room]
) -> list[tuple[int, list[int]]]:
    """Deal each window's layers out to groups of about `size` caches, the widest window first."""
    groups = []
    for window, layers in sorted(by_window.items(), reverse=True):
        count = math.ceil(sum(Fraction(1, rooms[layer].parts) for layer in layers) / size)
        groups += [(window, layers[first::count]) for first in range(count)]
    return groups


def _place(
    groups: list[tuple[int, list[int]]],
    rooms: Mapping[int, _Room],
    shapes: Mapping[int, CacheShape],
    owners: Sequence[int],
    max_model_len: int,
) -> CacheGrouping:
    """Let the n-th cache of some shape that each group fills be the same one."""
    caches: dict[tuple[CacheShape, int], int] = {}
    plans: dict[PlanSpec, int] = {}
    view_of: dict[int, _View] = {}
    plan_of: dict[int, int] = {}
    for group, (_, layers) in enumerate(groups):
        taken, placed = Counter[CacheShape](), Counter[CacheShape]()
        filling: dict[CacheShape, int] = {}
        for layer in layers:
            shape, room = shapes[layer], rooms[layer]
            if (part := placed[shape] % room.parts) == 0:
                filling[shape] = caches.setdefault((room.shape, taken[room.shape]), len(caches))
                taken[room.shape] += 1
            placed[shape] += 1
            view_of[layer] = _View(filling[shape], shape, room.parts)
            plan_of[layer] = plans.setdefault(PlanSpec(group, shape, room.parts, part), len(plans))
    return CacheGrouping(
        groups=tuple(
            CacheGroup(sliding_window=window if window < max_model_len else None)
            for window, _ in groups
        ),
        caches=tuple(shape for shape, _ in caches),
        plans=tuple(plans),
        view_of_layer=tuple(map(view_of.get, owners)),
        plan_of_layer=tuple(map(plan_of.get, owners)),
    )
