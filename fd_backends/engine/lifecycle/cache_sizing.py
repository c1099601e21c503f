"""Choosing the size of the cache, from the options and the memory that the models leave."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any, Final

from rich.filesize import decimal

from fd_backends.contract import (
    Capabilities,
    ConfigError,
    FreeMemory,
    ModelError,
    ModelInfo,
    ModelRunner,
    RunnerLimits,
    UnsupportedError,
)
from fd_backends.engine.cache.manager import CacheManager
from fd_backends.engine.cache.size import CacheSize
from fd_backends.engine.lifecycle.state_sizing import StateNeeds
from fd_backends.engine.options import EngineOptions

logger = logging.getLogger(__name__)

# The share of free memory that a cache may take. Host memory has other users.
_DEVICE_SHARE: Final = 0.9
_HOST_SHARE: Final = 0.5
_STATIC_HOST_SHARE: Final = 1 / 16  # A compiled program may touch every page of its cache.
_EMULATED_SLOTS: Final = 8192  # An emulator may copy a layer's whole cache for each op.
_PREFIX_SHARE: Final = 0.125  # Of a cache in host memory, for prefixes that nothing is using.
_CACHED_CONTEXTS: Final = 64  # Even if few sequences run at once, this many chats may take turns.
_MIN_SPARE_STATES: Final = 4  # Even if a slot is larger than that share, two chats keep theirs.
_MAX_SLOTS: Final = 2**31 - 1
_MAX_CACHE_GROUPS: Final = 10  # Each costs the host a block table and an attention plan per step.


def max_cache_groups(limits: RunnerLimits, *, has_draft_model: bool) -> int:
    """`ModelSpec.max_cache_groups`.

    A draft model uses the main model's one table. Groups also multiply the number of block ids, so
    that a backend which limits those would hold fewer tokens.
    """
    return 1 if has_draft_model or limits.max_cache_slots else _MAX_CACHE_GROUPS


def size_cache(
    models: list[tuple[ModelRunner[Any], ModelInfo]],
    options: EngineOptions,
    capabilities: Capabilities,
) -> CacheSize:
    """The main model comes first. A draft model has its own copy of each block and state slot."""
    assert options.block_size and options.max_num_batched_tokens
    windows = _windows([info for _, info in models])
    groups = len(windows)
    budget = _Budget(models, groups, options, is_static=capabilities.buckets is not None)
    num_states, spare_states = budget.count_states()
    num_blocks, spare = budget.count_blocks(capabilities.limits, num_states * budget.state_bytes)
    # A cache whose size the user has set may be filled, since it may be sized for one request.
    reserved = 0
    if not (options.num_blocks or options.kv_cache_memory_bytes):
        reserved = min(num_blocks // 8, -(-options.max_num_batched_tokens // options.block_size))
    return CacheSize(
        block_size=options.block_size,
        num_blocks=groups * num_blocks,
        windows=windows,
        reserved_blocks=groups * reserved,
        spare_blocks=spare and groups * spare,
        num_states=num_states,
        spare_states=spare_states,
    )


def with_cache_size(
    options: EngineOptions, size: CacheSize, *, asked_seqs: int | None
) -> EngineOptions:
    """The options with the cache's size filled in, and with no more sequences than have states."""
    options = dataclasses.replace(options, num_blocks=size.num_blocks // len(size.windows))
    if not size.num_states:
        return options
    sequences = StateNeeds(options).max_sequences(size.num_states)
    if sequences != options.max_num_seqs:
        logger.log(
            logging.WARNING if asked_seqs else logging.INFO,
            "max_num_seqs is %d and not %d, since there are only %d slots for recurrent state",
            *(sequences, options.max_num_seqs, size.num_states),
        )
    return dataclasses.replace(options, num_state_slots=size.num_states, max_num_seqs=sequences)


def allocate_cache(
    cache: CacheManager, main: ModelRunner[Any], draft: ModelRunner[Any] | None
) -> None:
    """Give the runners the blocks and state slots that the manager hands out, and warm them up."""
    for runner, states in (main, cache.states), (draft, cache.drafter_states):
        if runner:
            runner.allocate_cache(cache.size.num_blocks)
            if states:
                runner.allocate_states(cache.size.num_states)
            runner.warm_up()


def describe_cache(size: CacheSize, infos: list[ModelInfo]) -> str:
    """The cache's size in words, for the log."""
    tokens = size.num_blocks // len(size.windows) * size.block_size
    num_bytes = size.num_blocks * sum(info.block_bytes for info in infos)
    text = f"a cache of {tokens:,} tokens ({decimal(num_bytes)})"
    if dtype := infos[0].kv_cache_dtype:
        text += f" in {dtype}"
    if size.num_states:
        state_bytes = size.num_states * sum(info.state_bytes for info in infos)
        text = f"{size.num_states:,} slots of recurrent state ({decimal(state_bytes)}) and {text}"
    if not any(size.windows):
        return text
    longest = min(infos[0].max_model_len, size.max_positions(infos[0].max_model_len) + 1)
    return f"{text}, which frees blocks behind the sliding window and fits a context of {longest:,}"


def _windows(infos: list[ModelInfo]) -> tuple[int | None, ...]:
    """Each cache group's window. A block is kept for as long as either model needs it."""
    main, *drafts = [[group.sliding_window for group in info.cache_groups] for info in infos]
    if main != sorted(main, key=bool):
        raise ModelError(f"ModelInfo.cache_groups has the windows {main}; None must come first")
    for [own] in drafts:
        main = [max(window, own) if window and own else None for window in main]
    return tuple(main)


class _Budget:
    """Divides one amount of memory between state slots and blocks, which span all layers here."""

    def __init__(
        self,
        models: list[tuple[ModelRunner[Any], ModelInfo]],
        groups: int,
        options: EngineOptions,
        *,
        is_static: bool,
    ) -> None:
        assert options.block_size and options.max_num_seqs
        self._options, self._block_size, self._groups = options, options.block_size, groups
        self._is_static = is_static
        memories = [runner.free_memory() for runner, _ in models]
        self._free = free = min(memories, key=lambda one: one.num_bytes)
        self.block_bytes = groups * sum(info.block_bytes for _, info in models)
        self.state_bytes = sum(info.state_bytes for _, info in models)
        self._context = -(-models[0][1].max_model_len // options.block_size)
        cached = _CACHED_CONTEXTS if options.enable_prefix_caching else 0
        self._all_contexts = self._context * max(options.max_num_seqs, cached)
        # As in vLLM, a number of blocks overrides a size, and either overrides the utilization.
        if options.num_blocks:
            self._room = free.num_bytes
        elif options.kv_cache_memory_bytes:
            self._room = options.kv_cache_memory_bytes * options.tensor_parallel_size
        else:
            self._room = _room_for_cache(free, [one.used_bytes for one in memories], options)
            self._room = self._steady(self._room)

    def _steady(self, room: int) -> int:
        """With static shapes, cut an amount that follows free memory down to a round one.

        The cache's size is a shape too, so a compiler's store of programs serves the next start
        only if that arrives at the same size.
        """
        if not self._is_static:
            return room
        bits = 4
        if self._free.shared_with_host and self._options.gpu_memory_utilization is None:
            # Rounding may halve it, and states may take half of the rest.
            one_context = 4 * (self._context * self.block_bytes + 8 * self.state_bytes)
            share = int(self._free.num_bytes * _STATIC_HOST_SHARE)
            room, bits = min(room, max(share, one_context)), 1
        dropped = max(0, room.bit_length() - bits)
        return room >> dropped << dropped

    def _spare(self, room: int, unit: int) -> int | None:
        """How many units unused prefixes may take in host memory, whose other pages stay free."""
        is_lazy = self._free.shared_with_host and not self._is_static
        return int(room * _PREFIX_SHARE) // unit if is_lazy else None

    def count_states(self) -> tuple[int, int | None]:
        """The state slots and the spare ones. They leave the blocks a quarter, or up to half."""
        options, room, on_host = self._options, self._room, self._free.shared_with_host
        if options.num_blocks:
            self._check_fits(options.num_blocks, 0)
            limit = room - options.num_blocks * self.block_bytes
            share = room = self._steady(int(limit * (_HOST_SHARE if on_host else _DEVICE_SHARE)))
        else:
            for_blocks = min(room // 2, max(room // 4, self._context * self.block_bytes))
            share = room - min(for_blocks, self._all_contexts * self.block_bytes)
            limit = room - self.block_bytes
        count = StateNeeds(options).count(self.state_bytes, share, limit)
        if not count or options.num_state_slots or options.kv_cache_memory_bytes:
            return count, None
        spare = self._spare(room, self.state_bytes)
        return count, None if spare is None else max(_MIN_SPARE_STATES, spare)

    def count_blocks(self, limits: RunnerLimits, taken: int) -> tuple[int, int | None]:
        """The blocks and the spare ones, once states have taken so many bytes."""
        options, block_bytes, room = self._options, self.block_bytes, self._room - taken
        max_blocks = (limits.max_cache_slots or _MAX_SLOTS) // (self._groups * self._block_size)
        if options.num_blocks or options.kv_cache_memory_bytes:
            if not (num_blocks := options.num_blocks or room // block_bytes):
                size = options.kv_cache_memory_bytes
                raise ConfigError(
                    f"kv_cache_memory_bytes={size}, but one block takes {block_bytes:,}"
                )
            self._check_fits(num_blocks, taken)
            return min(num_blocks, max_blocks), None
        if options.emulate:
            max_blocks = min(max_blocks, _EMULATED_SLOTS // self._block_size)
        if (num_blocks := min(room // block_bytes, max_blocks)) == 0:
            raise ConfigError(
                f"the model leaves {room:,} bytes, too few for a cache; lower "
                "max_num_batched_tokens or max_num_seqs, or raise gpu_memory_utilization"
            )
        if not self._free.shared_with_host:
            return num_blocks, None
        return min(num_blocks, self._all_contexts), self._spare(room, block_bytes)

    def _check_fits(self, num_blocks: int, taken: int) -> None:
        if num_blocks > (fitting := max(0, self._free.num_bytes - taken) // self.block_bytes):
            option = "num_blocks" if self._options.num_blocks else "kv_cache_memory_bytes"
            raise ConfigError(
                f"{option}={getattr(self._options, option)}, but only {fitting} blocks of "
                f"{self.block_bytes:,} bytes ({self._block_size} tokens) fit in free memory"
            )


def _room_for_cache(free: FreeMemory, used: list[int | None], options: EngineOptions) -> int:
    """`used` has the memory that each of the engine's runners takes, if it tells."""
    usual = int(free.num_bytes * (_HOST_SHARE if free.shared_with_host else _DEVICE_SHARE))
    if (utilization := options.gpu_memory_utilization) is None:
        return usual
    if free.total_bytes is None:
        raise UnsupportedError(
            f"gpu_memory_utilization: the backend {options.backend!r} does not tell its total "
            "memory; set num_blocks"
        )
    own = free.total_bytes - free.num_bytes if None in used else sum(filter(None, used))
    room = max(0, int(utilization * free.total_bytes) - own)
    if room > free.num_bytes:
        logger.warning(
            "gpu_memory_utilization=%g allows a cache of %s, but other programs leave only %s, so "
            "the cache takes %s",
            *(utilization, decimal(room), decimal(free.num_bytes), decimal(usual)),
        )
        return usual
    return room
