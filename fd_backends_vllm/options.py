"""From vLLM's config to `EngineOptions`, and the refusal of what a runner cannot honour."""

from __future__ import annotations

import dataclasses
import logging
import os
from operator import attrgetter
from pathlib import Path
from typing import Any, Final, get_args

from fd_backends.contract import Backend, ConfigError, QuantizationMode, UnsupportedError
from fd_backends.engine import EngineOptions
from fd_backends.plugins import discover
from fd_backends.plugins.selection import choose_block_size, probe
from fd_backends_vllm import backend_name

logger = logging.getLogger("vllm.fd_backends")  # vLLM shows only the loggers under its own.

ROUNDING_MODES: Final = get_args(QuantizationMode)
_WORKER: Final = "fd_backends_vllm.worker.BackendWorker"
_SCHEDULER: Final = "fd_backends_vllm.scheduler.BackendScheduler"

_UNSET: Final[tuple[Any, ...]] = (None, False, [], {})
_ACCEPTED: Final[dict[str, tuple[Any, ...]]] = {
    "aux_output_config.enable_return_routed_experts": _UNSET,
    "cache_config.cache_dtype": ("auto",),
    "cache_config.kv_offloading_size": _UNSET,
    "cache_config.kv_sharing_fast_prefill": _UNSET,
    "cache_config.mamba_block_size": _UNSET,
    "cache_config.mamba_cache_dtype": ("auto", "float32"),
    "cache_config.mamba_ssm_cache_dtype": ("auto", "float32"),
    "cache_config.prefix_match_unit": _UNSET,
    "diffusion_config": _UNSET,
    "ec_transfer_config": _UNSET,
    "kv_transfer_config": _UNSET,
    "load_config.download_dir": _UNSET,
    "load_config.load_format": ("auto", "safetensors", "dummy"),
    "load_config.model_loader_extra_config": _UNSET,
    "lora_config": _UNSET,
    "model_config.checkpoint_prepare_on_startup": _UNSET,
    "model_config.enable_prompt_embeds": _UNSET,
    "model_config.enable_trace_replay": _UNSET,
    "model_config.hf_config_path": _UNSET,
    "model_config.logits_processors": _UNSET,
    "model_config.masked_token_ids": _UNSET,
    "model_config.model_class_overrides": _UNSET,
    "model_config.model_impl": ("auto", "vllm"),
    "model_config.quantization_config": _UNSET,
    "model_config.runner_type": ("generate",),
    "model_config.sleep_preserve_parameter_names": _UNSET,
    "model_config.use_fp64_gumbel": _UNSET,
    "offload_config.prefetch.offload_group_size": _UNSET,
    "offload_config.uva.cpu_offload_gb": _UNSET,
    "parallel_config.data_parallel_size": (1,),
    "parallel_config.enable_expert_parallel": _UNSET,
    "parallel_config.pipeline_parallel_size": (1,),
    "parallel_config.prefill_context_parallel_size": (1,),
    "parallel_config.tensor_parallel_size": (1,),
    "parallel_config.distributed_executor_backend": ("uni", "external_launcher"),
    "parallel_config.worker_cls": ("auto", _WORKER),
    "profiler_config.profiler": _UNSET,
    "scheduler_config.scheduler_cls": (None, _SCHEDULER),
    "speculative_config.enable_adaptive_verification": _UNSET,
    "speculative_config.method": ("ngram",),
    "speculative_config.rejection_sample_method": ("standard",),
    "watermark_config": _UNSET,
    "weight_transfer_config.backend": ("inproc",),
}
"""The settings that a worker would have to act on, each with the values that this one can."""
_ADVICE: Final = {
    "cache_dtype": 'choose one of our types with additional_config={"kv_cache_dtype": "int8"}',
    "lora_config": 'merge one adapter with additional_config={"lora_adapter": FOLDER}',
    "tensor_parallel_size": 'the runner shards with additional_config={"tensor_parallel_size": N}',
}
_OWN_OPTIONS: Final = (
    "deterministic", "device", "emulate", "kv_cache_dtype", "lora_adapter", "num_state_slots",
    "num_threads", "quantization", "tensor_parallel_size",
)  # fmt: skip
"""The `EngineOptions` that vLLM's `additional_config` may hold."""


def named_backend() -> Backend:
    """The backend that `FD_BACKEND` names. It is not probed, since vLLM may still fork."""
    plugins, name = discover(), backend_name()
    if name in plugins.backends:
        return plugins.backends[name]
    raise ConfigError(
        f"FD_BACKEND={name!r} names no backend; installed are: {', '.join(plugins.backends)}"
        + "".join(f"; {failure}" for failure in plugins.failures)
    )


def fit_config(config: Any) -> None:
    """Check vLLM's config, and change it to suit the backend. vLLM may call this repeatedly."""
    _refuse_unsupported(config)
    backend, parallel, cache = named_backend(), config.parallel_config, config.cache_config
    if parallel.distributed_executor_backend == "external_launcher":
        # Each of a trainer's processes has a whole model, so they need no process group.
        parallel.distributed_executor_backend = "uni"
        rank, devices = int(os.environ.get("LOCAL_RANK", 0)), probe(backend).devices
        own_device = {"device": rank if len(devices) > 1 else 0}
        config.additional_config = own_device | config.additional_config
    parallel.worker_cls = _WORKER
    config.scheduler_config.scheduler_cls = _SCHEDULER
    if config.scheduler_config.async_scheduling:
        logger.info("async_scheduling is off, since the plugin runs one step at a time")
        config.scheduler_config.async_scheduling = False
    if not cache.user_specified_block_size:
        cache.block_size = choose_block_size(backend, None)
    _keep_within_limits(config, backend)
    engine_options(config)  # A bad value fails here, and not in the engine's process.


def _refuse_unsupported(config: Any) -> None:
    for path, accepted in _ACCEPTED.items():
        part, name = path.split(".")[0], path.split(".")[-1]
        if getattr(config, part) is None or (value := attrgetter(path)(config)) in accepted:
            continue
        advice = _ADVICE.get(name, "leave it out")
        if accepted is not _UNSET and name not in _ADVICE:
            advice = f"use {' or '.join(map(repr, accepted))}"
        raise UnsupportedError(f"{path}={value!r:.60} is not supported with FD_BACKEND; {advice}")
    if callable(config.model_config.hf_overrides):
        raise UnsupportedError("hf_overrides must be a dict with FD_BACKEND, and no function")
    if unknown := sorted(config.additional_config.keys() - _OWN_OPTIONS):
        raise ConfigError(
            f"additional_config has {unknown[0]!r}; with FD_BACKEND it takes "
            + ", ".join(_OWN_OPTIONS)
        )


def _keep_within_limits(config: Any, backend: Backend) -> None:
    """vLLM's defaults suit a large GPU, and by now they look like the user's own choices."""
    limits, scheduler = backend.capabilities.limits, config.scheduler_config
    for owner, name, limit in (
        (config.model_config, "max_model_len", limits.max_model_len),
        (scheduler, "max_num_batched_tokens", limits.max_num_batched_tokens),
        (scheduler, "max_num_scheduled_tokens", limits.max_num_batched_tokens),
        (scheduler, "max_num_seqs", limits.max_num_batched_tokens),
        (scheduler, "max_num_seqs", limits.max_num_seqs),
    ):
        if limit and (getattr(owner, name) or 0) > limit:
            logger.warning("%s is lowered to %d, the limit of %r", name, limit, backend.name)
            setattr(owner, name, limit)
    model = config.model_config
    if limits.max_logprobs and not 0 <= model.max_logprobs <= limits.max_logprobs:
        logger.warning(
            "max_logprobs is lowered to %d, the limit of %r", limits.max_logprobs, backend.name
        )
        model.max_logprobs = limits.max_logprobs


def engine_options(config: Any) -> EngineOptions:
    """The options with which the core loads the model and sizes its cache."""
    model, cache, scheduler = config.model_config, config.cache_config, config.scheduler_config
    own_tokenizer, reasoning = model.tokenizer != model.model, config.reasoning_config
    options = EngineOptions(
        backend=backend_name(),
        dtype=model.dtype,
        revision=_revision(model.model, model.revision),
        tokenizer=model.tokenizer if own_tokenizer else None,
        tokenizer_revision=_revision(model.tokenizer, model.tokenizer_revision),
        load_format=config.load_config.load_format,
        hf_overrides=model.hf_overrides or None,
        quantization=_quantization(model),
        max_model_len=model.max_model_len,
        max_num_seqs=scheduler.max_num_seqs,
        max_num_batched_tokens=scheduler.max_num_batched_tokens,
        block_size=cache.block_size,
        num_blocks=cache.num_gpu_blocks_override,
        gpu_memory_utilization=cache.gpu_memory_utilization,
        kv_cache_memory_bytes=cache.kv_cache_memory_bytes,
        enable_prefix_caching=False,  # The prefix cache is vLLM's.
        deterministic=os.environ.get("VLLM_BATCH_INVARIANT", "0") != "0",
        enforce_eager=model.enforce_eager,
        seed=model.seed,
        logprobs_mode=model.logprobs_mode,
        reasoning_start=(reasoning and reasoning.reasoning_start_str) or None,
        reasoning_end=(reasoning and reasoning.reasoning_end_str) or None,
        speculative_config=_speculation(config.speculative_config),
    )
    return dataclasses.replace(options, **config.additional_config)


def _revision(name: str, revision: str | None) -> str | None:
    """Offline, vLLM replaces a hub name by its folder, and keeps the revision."""
    return None if revision is None or Path(name).is_dir() else str(revision)


def _quantization(model: Any) -> Any:
    """vLLM also fills the option in from a quantized checkpoint, which needs none."""
    return None if model.model_arch_config.quantization_config else model.quantization


def _speculation(asked: Any) -> dict[str, Any] | None:
    return asked and {
        "method": "ngram",
        "num_speculative_tokens": asked.num_speculative_tokens,
        "min_ngram_size": asked.prompt_lookup_min,
        "max_ngram_size": asked.prompt_lookup_max,
        "adaptive": False,
    }
