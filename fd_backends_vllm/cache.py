"""Describing a runner's cache groups to vLLM's block manager."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from typing_extensions import override
from vllm.v1.core.kv_cache_planning import DefaultKVCacheConfigBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheGroup

from fd_backends.engine.cache.size import CacheSize


def describe_groups(size: CacheSize, block_bytes: int) -> dict[str, Any]:
    """Describe each cache group as one layer, whose blocks take as many bytes as the group's."""
    spec = AttentionSpec(
        block_size=size.block_size,
        num_kv_heads=1,
        head_size=1,
        dtype=torch.uint8,
        state_content_bytes=-(-block_bytes // size.block_size),
    )
    layers = {}
    for number, window in enumerate(size.windows):
        if window is None:
            layer = WrittenBlocksManager.layer_config(spec)
        else:
            # With this window, vLLM keeps exactly the blocks from `CacheSize.first_needed` on.
            kept = size.blocks_for(window) * size.block_size + 1
            layer = SlidingWindowManager.layer_config(
                spec, sliding_window=kept, same_step_hits=False
            )
        layers[f"layers.{number}"] = layer
    return layers


class OneGroupPerLayer(DefaultKVCacheConfigBuilder):
    """Keeps a block table for each described layer, in order. vLLM would merge similar ones."""

    @override
    def get_kv_cache_groups(self, vllm_config: Any, layer_configs: dict[str, Any]) -> list[Any]:
        return [KVCacheGroup.from_layers({name: one}) for name, one in layer_configs.items()]


class WrittenBlocksManager(FullAttentionManager):
    """Makes a request wait a step for a prefix that another is only about to compute.

    vLLM lets them share it at once. The contract promises a runner that no sequence reads a slot
    which another writes in the same step.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._unwritten: set[int] = set()

    @override
    def new_step_starts(self) -> None:
        super().new_step_starts()
        self._unwritten.clear()

    @override
    def cache_blocks(self, request: Any, *args: Any, **kwargs: Any) -> None:
        name = request.request_id
        before = self.num_cached_block.get(name, 0)
        super().cache_blocks(request, *args, **kwargs)
        added = self.req_to_blocks[name][before : self.num_cached_block.get(name, 0)]
        self._unwritten.update(block.block_id for block in added)

    @override
    def defers_hit(self, new_computed_blocks: Sequence[Any]) -> bool:
        return any(block.block_id in self._unwritten for block in new_computed_blocks)
