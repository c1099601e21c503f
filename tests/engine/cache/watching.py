"""Watches an engine's cache at every step, and fills the blocks that nobody may read with NaN."""

from collections import Counter

import numpy as np

from conformance_tests.kit.scripts.script import Blocks, Seq
from fd_backends.contract import AttentionOptions


class Watch:
    def __init__(self, engine):
        self.scheduler, self.runner = engine._scheduler, engine.runner
        self.cache = self.scheduler.cache
        self.max_held = 0
        self._fresh = set()
        allocate, forward = self.cache.pool.allocate, self.runner.forward

        def allocating():
            self._fresh.add(block := allocate())
            return block

        def checking(batch):
            self.check_owners()
            self._check_writes(batch)
            self._poison(self._fresh | set(self.cache.pool._empty))
            self._fresh.clear()
            return forward(batch)

        self.cache.pool.allocate, self.runner.forward = allocating, checking

    def check_owners(self):
        """Each block is held, cached or empty, and only equal prefixes of one group share one."""
        pool, size = self.cache.pool, self.cache.size
        holders, meanings = Counter(), {}
        for sequence in self.scheduler.running:
            allocation = sequence.allocation
            for group, table in enumerate(allocation.tables):
                first = allocation.firsts[group]
                assert set(table[:first]) <= {table[first]}
                for index in range(first, len(table)):
                    holders[table[index]] += 1
                    tokens = sequence.tokens(0, (index + 1) * size.block_size)
                    is_full = len(tokens) == (index + 1) * size.block_size
                    meaning = group, index, tokens if is_full else sequence
                    assert meanings.setdefault(table[index], meaning) == meaning
        assert holders == pool._holders
        assert sorted([*holders, *pool._evictable, *pool._empty]) == [*range(pool._touched)]
        self.max_held = max(self.max_held, len(holders))

    def _check_writes(self, batch):
        slots = np.concatenate([one.slot_mapping for one in (batch.layout, *batch.other_layouts)])
        slots = slots[slots >= 0].tolist()
        assert len(set(slots)) == len(slots)
        assert all(self.cache.pool._holders[s // self.cache.size.block_size] == 1 for s in slots)

    def _poison(self, blocks):
        if not blocks:
            return
        ops, size = self.runner.ops, self.cache.size
        parts = [Seq("NaN", size.block_size, blocks=[block])[:] for block in blocks]
        layout = Blocks(size.block_size, size.num_blocks).layout(parts)
        grouping = self.runner._grouping
        for view, cache in dict(
            zip(grouping.view_of_layer, self.runner._caches, strict=True)
        ).items():
            if view is None or view.parts > 1:  # The whole cache covers what such a view sees.
                continue
            shape = view.shape
            heads = {"num_heads": shape.num_kv_heads, "num_kv_heads": shape.num_kv_heads}
            options = AttentionOptions(
                **heads,
                head_dim=shape.head_dim,
                latent_dim=shape.latent_dim,
                kv_cache_dtype=shape.kv_cache_dtype,
                scale=1,
            )
            [qkv] = ops.upload(
                [np.full((len(layout.positions), sum(options.qkv_widths)), np.nan, "f")]
            )
            ops.attention(qkv, cache, ops.plan_attention(layout, shape), options)
