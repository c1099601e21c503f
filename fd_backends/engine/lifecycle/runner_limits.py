"""Keeping the engine's options and its model within the limits that a backend states."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from fd_backends.contract import Backend, ModelError, ModelInfo, UnsupportedError
from fd_backends.engine.options import EngineOptions

logger = logging.getLogger(__name__)


def _stated(backend: Backend, name: str) -> str:
    value = getattr(backend.capabilities.limits, name)
    return f"the backend {backend.name!r} states the limit {name}={value}"


def check_options(options: EngineOptions, backend: Backend) -> None:
    """Refuse each option that the user has set beyond a limit."""
    limits = backend.capabilities.limits
    for name in ("max_model_len", "max_num_batched_tokens", "max_num_seqs"):
        asked, limit = getattr(options, name), getattr(limits, name)
        if asked and limit and asked > limit:
            raise UnsupportedError(f"{name}={asked}: {_stated(backend, name)}")
    assert options.block_size
    blocks, limit = options.num_blocks or 1, limits.max_cache_slots
    if limit and blocks * options.block_size > limit:
        raise UnsupportedError(
            f"num_blocks={blocks} with block_size={options.block_size}: "
            f"{_stated(backend, 'max_cache_slots')}"
        )


def check_model(config: Mapping[str, Any], backend: Backend) -> None:
    """Refuse a model beyond a limit, before its weights are fetched.

    A size that is missing or malformed is left for the runner to judge.
    """
    limits, sizes = backend.capabilities.limits, _sizes(config)
    if limits.max_vocab_size and sizes.get("vocab_size", 0) > limits.max_vocab_size:
        raise ModelError(
            f"the model has vocab_size={sizes['vocab_size']}; {_stated(backend, 'max_vocab_size')}"
        )
    for size in head_sizes(config):
        if limits.head_dims and size not in limits.head_dims:
            raise ModelError(f"the model has head_dim={size}; {_stated(backend, 'head_dims')}")


def _sizes(config: Mapping[str, Any]) -> dict[str, int]:
    return {name: value for name, value in config.items() if type(value) is int and value > 0}


def head_sizes(config: Mapping[str, Any]) -> list[int]:
    """Every size that a config gives to a query head, in any of its layers."""
    sizes, by_layer = _sizes(config), config.get("per_layer_config")
    if "kv_lora_rank" in sizes:
        usual = sizes.get("qk_nope_head_dim", 0) + sizes.get("qk_rope_head_dim", 0)
    else:
        heads = sizes.get("num_attention_heads")
        usual = sizes.get("head_dim") or (sizes.get("hidden_size", 0) // heads if heads else 0)
    layers = by_layer.values() if isinstance(by_layer, Mapping) else ()
    own = (_sizes(one).get("head_dim") for one in layers if isinstance(one, Mapping))
    return [*filter(None, (usual, sizes.get("global_head_dim"), *own))]


def context_to_ask_for(
    options: EngineOptions, config: Mapping[str, Any], backend: Backend
) -> int | None:
    """`ModelSpec.max_model_len`. Without the option, a longer model is cut to the limit."""
    limit, own = backend.capabilities.limits.max_model_len, config.get("max_position_embeddings")
    if (buckets := backend.capabilities.buckets) and limit in buckets.context[-1:]:
        return options.max_model_len  # The runner keeps within it, and knows the model's own limit.
    if options.max_model_len is None and limit and isinstance(own, int) and own > limit:
        _say_context_is_cut(own, backend)
        return limit
    return options.max_model_len


def with_context_limit(info: ModelInfo, backend: Backend) -> ModelInfo:
    """RoPE scaling may give a model more positions than its config names."""
    limit = backend.capabilities.limits.max_model_len
    if not limit or info.max_model_len <= limit:
        return info
    _say_context_is_cut(info.max_model_len, backend)
    return dataclasses.replace(info, max_model_len=limit)


def _say_context_is_cut(positions: int, backend: Backend) -> None:
    logger.warning(
        "the model has %d positions, but %s, so longer prompts will be refused",
        positions,
        _stated(backend, "max_model_len"),
    )
