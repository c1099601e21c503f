"""Choosing the size of the cache, from the options and the memory that the models leave."""

from __future__ import annotations

import logging
from typing import Any, Final

from rich.filesize import decimal

from fd_backends.contract import (
    ConfigError,
    FreeMemory,
    ModelError,
    ModelInfo,
    ModelRunner,
    RunnerLimits,
    UnsupportedError,
)
from fd_backends.engine.cache.size import CacheSize
from fd_backends.engine.options import EngineOptions

logger = logging.getLogger(__name__)

# The share of free memory that a cache may take. Host memory has other users.
_DEVICE_SHARE: Final = 0.9
_HOST_SHARE: Final = 0.5
_EMULATED_SLOTS: Final = 8192  # An emulator may copy a layer's whole cache for each op.
_PREFIX_SHARE: Final = 0.125  # Of a cache in host memory, for prefixes that nothing is using.
_CACHED_CONTEXTS: Final = 64  # Even if few sequences run at once, this many chats may take turns.
_MAX_SLOTS: Final = 2**31 - 1
_MAX_CACHE_GROUPS: Final = 8  # Each costs the host a block table and an attention plan per step.


def max_cache_groups(limits: RunnerLimits, *, has_draft_model: bool) -> int:
    """`ModelSpec.max_cache_groups`.

    A draft model uses the main model's one table. Groups also multiply the number of block ids, so
    that a backend which limits those would hold fewer tokens.
    """
    return 1 if has_draft_model or limits.max_cache_slots else _MAX_CACHE_GROUPS


def size_cache(
    models: list[tuple[ModelRunner[Any], ModelInfo]], options: EngineOptions, limits: RunnerLimits
) -> CacheSize:
    """The main model comes first. A draft model has a block of its own for each of its blocks."""
    assert options.block_size and options.max_num_batched_tokens
    windows = _windows([info for _, info in models])
    groups = len(windows)
    num_blocks, spare = _count_blocks(models, groups, options, limits)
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
    )


def describe_cache(size: CacheSize, infos: list[ModelInfo]) -> str:
    """The cache's size in words, for the log."""
    tokens = size.num_blocks // len(size.windows) * size.block_size
    num_bytes = size.num_blocks * sum(info.block_bytes for info in infos)
    text = f"a cache of {tokens:,} tokens ({decimal(num_bytes)})"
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


def _count_blocks(
    models: list[tuple[ModelRunner[Any], ModelInfo]],
    groups: int,
    options: EngineOptions,
    limits: RunnerLimits,
) -> tuple[int, int | None]:
    """The cache's blocks and its spare blocks, in the unit of the option: over all layers."""
    assert options.block_size and options.max_num_seqs
    memories = [runner.free_memory() for runner, _ in models]
    free = min(memories, key=lambda one: one.num_bytes)
    block_bytes = groups * sum(info.block_bytes for _, info in models)
    max_blocks = (limits.max_cache_slots or _MAX_SLOTS) // (groups * options.block_size)
    if num_blocks := _asked_blocks(options, block_bytes):
        if num_blocks > (fitting := free.num_bytes // block_bytes):
            option = "num_blocks" if options.num_blocks else "kv_cache_memory_bytes"
            raise ConfigError(
                f"{option}={getattr(options, option)}, but only {fitting} blocks of "
                f"{block_bytes:,} bytes ({options.block_size} tokens) fit in free memory"
            )
        return min(num_blocks, max_blocks), None
    room = _room_for_cache(free, [one.used_bytes for one in memories], options)
    if options.emulate:
        max_blocks = min(max_blocks, _EMULATED_SLOTS // options.block_size)
    if (num_blocks := min(room // block_bytes, max_blocks)) == 0:
        raise ConfigError(
            f"the model leaves {room:,} bytes, too few for a cache; lower max_num_batched_tokens "
            "or max_num_seqs, or raise gpu_memory_utilization"
        )
    if not free.shared_with_host:
        return num_blocks, None
    spare = int(room * _PREFIX_SHARE) // block_bytes
    contexts = max(options.max_num_seqs, _CACHED_CONTEXTS if options.enable_prefix_caching else 0)
    return min(num_blocks, contexts * -(-models[0][1].max_model_len // options.block_size)), spare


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


def _asked_blocks(options: EngineOptions, block_bytes: int) -> int | None:
    """As in vLLM, a number of blocks overrides a size, and either overrides the utilization."""
    if options.num_blocks or not (size := options.kv_cache_memory_bytes):
        return options.num_blocks
    if not (num_blocks := size * options.tensor_parallel_size // block_bytes):
        raise ConfigError(f"kv_cache_memory_bytes={size}, but one block takes {block_bytes:,}")
    return num_blocks
